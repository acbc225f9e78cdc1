"""Activations."""

import triton
import triton.language as tl
from torch import Tensor

from fleetwing.kernels.cuda.card import Card, ceil_div, wait_for_inputs
from fleetwing.ops import activation as reference

BLOCK = tl.constexpr(1024)
CLAMP, CLAMPED_SLOPE = tl.constexpr(reference.CLAMP), tl.constexpr(reference.CLAMPED_SLOPE)


@triton.jit
def activate(x: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    if KIND == "silu":
        y = x * tl.sigmoid(x)
    elif KIND == "gelu_tanh":
        y = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    else:
        tl.static_assert(KIND == "gelu")
        y = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    return y


@triton.jit
def gate_pairs(y: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """[rows, 2 * width], in which each gate is followed by what it gates -> [rows, width]."""
    gate, up = tl.split(tl.reshape(y, (y.shape[0], y.shape[1] // 2, 2)))
    if KIND == "clamped":
        # Unlike a minimum, these keep NaN.
        gate = tl.where(gate > CLAMP, CLAMP, gate)
        up = tl.where(up > CLAMP, CLAMP, tl.where(up < -CLAMP, -CLAMP, up))
        y = gate * tl.sigmoid(CLAMPED_SLOPE * gate) * (up + 1)
    else:
        y = activate(gate, KIND) * up
    return y


@triton.jit
def _gated(
    x: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, KIND: tl.constexpr, PDL: tl.constexpr
) -> None:
    # The last rows first: the product that wrote them has just left those in the cache.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    row = (program // blocks).to(tl.int64)
    i = program % blocks * BLOCK + tl.arange(0, BLOCK)
    wait_for_inputs(PDL)
    gate = tl.load(x + 2 * row * WIDTH + i, i < WIDTH).to(tl.float32)
    up = tl.load(x + (2 * row + 1) * WIDTH + i, i < WIDTH).to(tl.float32)
    tl.store(out + row * WIDTH + i, activate(gate, KIND) * up, i < WIDTH)


def gated(card: Card, x: Tensor, activation: str) -> Tensor:
    width = x.shape[-1] // 2
    out = x.new_empty(*x.shape[:-1], width)
    grid = (out.numel() // width * ceil_div(width, BLOCK.value),)
    card.launch(_gated, grid, x.contiguous(), out, width, activation)
    return out
