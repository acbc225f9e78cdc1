"""Small steps between the fused ops."""

import triton
import triton.language as tl
from torch import Tensor

from fleetwing.kernels.cuda.card import Card, ceil_div, wait_for_inputs
from fleetwing.ops.op import REFERENCES

BLOCK = tl.constexpr(1024)


@triton.jit
def _scale(
    x: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    FACTOR: tl.constexpr,
    CAP: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    i = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    places = tl.program_id(0).to(tl.int64) * WIDTH + i
    wait_for_inputs(PDL)
    y = tl.load(x + places, i < WIDTH, 0.0).to(tl.float32) * FACTOR
    if CAP != 0:
        y = CAP * (2 * tl.sigmoid(y * (2 / CAP)) - 1)
    tl.store(out + places, y, i < WIDTH)


def scaled(card: Card, x: Tensor, factor: float) -> Tensor:
    out = x.new_empty(x.shape)
    _launch(card, x.contiguous(), out, factor, 0.0)
    return out


def cap_logits(card: Card, logits: Tensor, scale: float, cap: float) -> None:
    if logits.is_contiguous():
        _launch(card, logits, logits, scale, cap)
    else:
        REFERENCES["cap_logits"](logits, scale, cap)


def _launch(card: Card, x: Tensor, out: Tensor, factor: float, cap: float) -> None:
    width = x.shape[-1]
    grid = (x.numel() // width, ceil_div(width, BLOCK.value))
    card.launch(_scale, grid, x, out, width, float(factor), float(cap))
