"""The inner loops that linears and experts share. Both read each weight once, along its row."""

import triton
import triton.language as tl

from fleetwing.kernels.cuda.card import wait_for_inputs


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
def _load_once(start: tl.tensor, i: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return tl.load(start + i, i < SIZE, 0.0, eviction_policy="evict_first")


@triton.jit
def vector_product(
    x: tl.tensor,
    weights: tl.tensor,
    norm_weight: tl.tensor | None,
    EPS: tl.constexpr,
    OFFSET: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> tl.tensor:
    """The rows that `weights` [rows, 1] points at, times norm(x). No EPS means no norm.

    It waits for `x` only once the first weights are on their way.
    """
    i = tl.arange(0, BLOCK)[None, :]
    ahead = _load_once(weights, i, INPUTS)
    wait_for_inputs(PDL)
    # A thread loads 8 neighbours, so it can add those up without talking to another.
    total = tl.zeros((weights.shape[0], BLOCK // 8), tl.float32)
    squares = tl.zeros((1, BLOCK // 8), tl.float32)
    for first in tl.static_range(0, INPUTS, BLOCK):
        block = ahead
        if first + BLOCK < INPUTS:
            ahead = _load_once(weights, first + BLOCK + i, INPUTS)
        values = _load(x, first + i, INPUTS, BLOCK).to(tl.float32)
        if EPS is not None:
            squares += tl.sum(tl.reshape(values * values, (1, BLOCK // 8, 8)), 2)
            if norm_weight is not None:
                values *= _load(norm_weight, first + i, INPUTS, BLOCK).to(tl.float32) + OFFSET
        total += tl.sum(
            tl.reshape(block.to(tl.float32) * values, (total.shape[0], BLOCK // 8, 8)), 2
        )
    y = tl.sum(total, 1)
    if EPS is not None:
        y *= tl.rsqrt(tl.sum(squares, 1) / INPUTS + EPS)
    return y


@triton.jit
def prefetch(
    weights: tl.tensor, first: tl.tensor, INPUTS: tl.constexpr, SPAN: tl.constexpr
) -> None:
    """Start SPAN values of each row on their way to the L2 cache."""
    lines = (
        weights[:, None] + tl.minimum(first + tl.arange(0, SPAN // 64) * 64, INPUTS - 1)[None, :]
    )
    asm: tl.constexpr = "prefetch.global.L2 [$1]; mov.u32 $0, 0;"
    tl.inline_asm_elementwise(asm, "=r,l", [lines], tl.int32, is_pure=False, pack=1)


@triton.jit
def tile_product(
    x: tl.tensor,
    weights: tl.tensor,
    first: tl.tensor,
    SPAN: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """[tokens] and [rows] of row pointers -> [tokens, rows], over SPAN inputs from `first` on."""
    TOKENS: tl.constexpr = x.shape[0]
    ROWS: tl.constexpr = weights.shape[0]
    # Hopper's products want 64 rows on the left. With few tokens, the weights go there.
    SWAP: tl.constexpr = TOKENS < 64
    total = tl.zeros((ROWS, TOKENS) if SWAP else (TOKENS, ROWS), tl.float32)
    for done in range(0, SPAN, BLOCK):
        i = first + done + tl.arange(0, BLOCK)[None, :]
        values = _load(x[:, None], i, INPUTS, SPAN if SPAN % BLOCK == 0 else BLOCK)
        block = _load(weights[:, None], i, INPUTS, SPAN if SPAN % BLOCK == 0 else BLOCK)
        if SWAP:
            total = tl.dot(block, values.T, total, input_precision="ieee")
        else:
            total = tl.dot(values, block.T, total, input_precision="ieee")
    return total.T if SWAP else total
