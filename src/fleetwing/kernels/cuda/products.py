"""The inner loops that linears and experts share. Both read each weight once, along its row."""

import triton
import triton.language as tl

from fleetwing.kernels.cuda.card import wait_for_inputs
from fleetwing.kernels.cuda.quantized import decode, fetch, scale_rows


@triton.jit
def weight_rows(
    block: tl.tensor, OUTPUTS: tl.constexpr, ROWS: tl.constexpr, GATE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The weight rows of a block, and the outputs that they make.

    With a gate, each gate row is followed by its partner. Rows beyond the end repeat the last.
    """
    if GATE is None:
        outputs = block * ROWS + tl.arange(0, ROWS)
        rows = tl.minimum(outputs, OUTPUTS - 1)
    else:
        outputs = block * (ROWS // 2) + tl.arange(0, ROWS // 2)
        i = tl.arange(0, ROWS)
        rows = tl.minimum(block * (ROWS // 2) + i // 2, OUTPUTS - 1) + i % 2 * OUTPUTS
    return rows, outputs


@triton.jit
def _load(start: tl.tensor, i: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    return tl.load(start + i) if SIZE % BLOCK == 0 else tl.load(start + i, i < SIZE, 0.0)


@triton.jit
def _eights(x: tl.tensor) -> tl.tensor:
    """A thread loads 8 neighbours, so it can add those up without talking to another."""
    return tl.sum(tl.reshape(x, (x.shape[0], x.shape[1] // 8, 8)), 2)


@triton.jit
def _nibble_products(fetched: "tuple[tl.tensor, tl.tensor, tl.tensor]", x: tl.tensor) -> tl.tensor:
    """`_eights(decode(fetched) * x)`, in a third of the instructions.

    A nibble that is masked where it lies reads as a subnormal float, its code times a power of 2.
    """
    codes, steps, origins = fetched
    pairs = codes.to(tl.int32)
    tiny = tl.interleave(pairs & 0xF, pairs & 0xF0).to(tl.float32, bitcast=True)
    lift = tl.where(tl.arange(0, x.shape[1])[None, :] % 2 == 0, 2.0**90, 2.0**86)
    return (_eights(tiny * (x * lift)) * 2.0**59 - origins.to(tl.float32) * _eights(x)) * steps


@triton.jit
def vector_product(
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor | None,
    zeros: tl.tensor | None,
    GROUP: tl.constexpr,
    rows: tl.tensor,
    norm_weight: tl.tensor | None,
    EPS: tl.constexpr,
    OFFSET: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> tl.tensor:
    """These rows of the weight, times norm(x). No EPS means no norm.

    It waits for `x` only once the first weights are on their way.
    """
    i = tl.arange(0, BLOCK)[None, :]
    rows = rows.to(tl.int64)
    ahead = fetch(weight, scales, zeros, GROUP, rows, 0, INPUTS, BLOCK, True)
    wait_for_inputs(PDL)
    total = tl.zeros((rows.shape[0], BLOCK // 8), tl.float32)
    squares = tl.zeros((1, BLOCK // 8), tl.float32)
    for first in tl.static_range(0, INPUTS, BLOCK):
        block = ahead
        if first + BLOCK < INPUTS:
            ahead = fetch(weight, scales, zeros, GROUP, rows, first + BLOCK, INPUTS, BLOCK, True)
        values = _load(x, first + i, INPUTS, BLOCK).to(tl.float32)
        if EPS is not None:
            squares += _eights(values * values)
            if norm_weight is not None:
                values *= _load(norm_weight, first + i, INPUTS, BLOCK).to(tl.float32) + OFFSET
        if zeros is not None:
            total += _nibble_products(block, values)
        else:
            total += _eights(decode(block, GROUP, tl.float32) * values)
    y = scale_rows(tl.sum(total, 1), scales, GROUP, rows)
    if EPS is not None:
        y *= tl.rsqrt(tl.sum(squares, 1) / INPUTS + EPS)
    return y


@triton.jit
def tile_product(
    x: tl.tensor,
    real: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor | None,
    zeros: tl.tensor | None,
    GROUP: tl.constexpr,
    rows: tl.tensor,
    first: tl.tensor,
    SPAN: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """[tokens] pointers, times rows of the weight -> [tokens, rows], over SPAN inputs.

    Tokens that are not `real` are masked: repeating a real one would crowd one line of the cache.
    """
    TOKENS: tl.constexpr = x.shape[0]
    ROWS: tl.constexpr = rows.shape[0]
    # Hopper's products want 64 rows on the left, and only that side can come from registers.
    SWAP: tl.constexpr = TOKENS < 64 or scales is not None
    total = tl.zeros((ROWS, TOKENS) if SWAP else (TOKENS, ROWS), tl.float32)
    rows = rows.to(tl.int64)
    for done in range(0, SPAN, BLOCK):
        i = first + done + tl.arange(0, BLOCK)[None, :]
        mask = real[:, None] if INPUTS % BLOCK == 0 else real[:, None] & (i < INPUTS)
        values = tl.load(x[:, None] + i, mask, 0.0)
        fetched = fetch(weight, scales, zeros, GROUP, rows, first + done, INPUTS, BLOCK, False)
        block = decode(fetched, GROUP, values.dtype)
        if SWAP:
            total = tl.dot(block, values.T, total, input_precision="ieee")
        else:
            total = tl.dot(values, block.T, total, input_precision="ieee")
    return scale_rows(total.T if SWAP else total, scales, GROUP, rows[None, :])
