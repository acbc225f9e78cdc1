"""Shifting positions and tokens, for models that take images."""

import triton
import triton.language as tl
from torch import Tensor

from fleetwing.kernels.cuda.card import Card, ceil_div, wait_for_inputs

BLOCK = tl.constexpr(1024)


@triton.jit(do_not_specialize=["count", "last"])
def _shifted(
    values: tl.tensor,
    keys: tl.tensor,
    shifts: tl.tensor,
    out: tl.tensor,
    count: int,
    last: int,
    PDL: tl.constexpr,
) -> None:
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    wait_for_inputs(PDL)
    shift = tl.load(shifts + tl.minimum(tl.load(keys + i, i < count), last), i < count)
    tl.store(out + i, tl.load(values + i, i < count) + shift, i < count)


def shifted(card: Card, values: Tensor, keys: Tensor, shifts: Tensor) -> Tensor:
    count = len(values)
    out = card.indices(count)
    grid = (ceil_div(count, BLOCK.value),)
    card.launch(_shifted, grid, values, keys, shifts, out, count, len(shifts) - 1)
    return out
