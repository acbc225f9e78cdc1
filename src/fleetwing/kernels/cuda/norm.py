"""Normalization."""

import triton
import triton.language as tl
from torch import Tensor

from fleetwing.kernels.cuda.card import Card, ceil_div, power_of_two, wait_for_inputs
from fleetwing.ops.norm import Norm


@triton.jit(do_not_specialize=["count"])
def _rms_norm(
    x: tl.tensor,
    weight: tl.tensor | None,
    out: tl.tensor,
    count: int,
    EPS: tl.constexpr,
    OFFSET: tl.constexpr,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    i = tl.arange(0, BLOCK)[None, :]
    mask = (rows < count) & (i < WIDTH)
    scale = 1.0
    if weight is not None:
        scale = tl.load(weight + i, i < WIDTH).to(tl.float32) + OFFSET
    wait_for_inputs(PDL)
    values = tl.load(x + rows * STRIDE + i, mask, 0.0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / WIDTH + EPS)
    tl.store(out + rows * WIDTH + i, values * scale, mask)


def rms_norm(card: Card, x: Tensor, norm: Norm) -> Tensor:
    out, width = x.new_empty(x.shape), x.shape[-1]
    x = x.reshape(-1, width)
    x = x if x.stride(1) == 1 else x.contiguous()
    block = power_of_two(width)
    rows = max(1024 // block, 1)
    stride = x.stride(0) if len(x) > 1 else width
    card.launch(
        _rms_norm,
        (ceil_div(len(x), rows),),
        *(x, norm.weight, out, len(x), norm.eps, norm.offset, stride, width, rows, block),
        num_warps=4 if block <= 2048 else 8,
    )
    return out
