"""Experts for several tokens: sort by expert, run two grouped GEMMs, and combine.

A *pair* is one token's choice of an expert, numbered token * top_k + choice. Pairs are listed by
expert, and each list is cut into tiles of TOKENS pairs. Atomics decide the order within a list,
which affects no result.
"""

import triton
import triton.language as tl

from fleetwing.kernels.cuda.activation import gate_pairs, square_positive
from fleetwing.kernels.cuda.device_info import is_last_to_arrive, wait_for_inputs
from fleetwing.kernels.cuda.gemm.inner_loops import gemm_block_fp8_loop, gemm_loop, weight_rows
from fleetwing.kernels.cuda.quant import mxfp4

PAIRS_PER_PROGRAM = tl.constexpr(256)  # In `sort_pairs`.
COUNTER_STRIDE = tl.constexpr(32)  # Gives each expert's counter its own cache line.


@triton.jit
def _cut_tiles(
    counters: tl.tensor,
    tiles: tl.tensor,
    most_tiles: tl.tensor,
    EXPERTS: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """Write each tile's (expert, start in its list, length of the list, 0), and reset `counters`.

    Unused tiles, up to `most_tiles`, get a length of 0. One more entry holds (the tiles in use, 0).
    The zeros are counters for the kernel in grouped_hopper.py.
    """
    e = tl.arange(0, triton.next_power_of_2(EXPERTS))
    counts = tl.load(counters + e * COUNTER_STRIDE, e < EXPERTS, 0, cache_modifier=".cg")
    needed = tl.cdiv(counts, TOKENS)
    ptrs, used = tiles + 4 * (tl.cumsum(needed, 0) - needed), tl.sum(needed)
    for step in range(tl.max(needed)):
        tl.store(ptrs + 4 * step, e, step < needed)
        tl.store(ptrs + 4 * step + 1, step * TOKENS, step < needed)
        tl.store(ptrs + 4 * step + 2, counts, step < needed)
        tl.store(ptrs + 4 * step + 3, 0, step < needed)
    for first in range(used, most_tiles, PAIRS_PER_PROGRAM):
        spare = first + tl.arange(0, PAIRS_PER_PROGRAM)
        tl.store(tiles + 4 * spare + 2, 0, spare < most_tiles)
    tl.store(tiles + 4 * most_tiles, used)
    tl.store(tiles + 4 * most_tiles + 1, 0)
    tl.debug_barrier()
    tl.store(counters + e * COUNTER_STRIDE, 0, e < EXPERTS)


@triton.jit(do_not_specialize=["pairs", "most_tiles"])
def sort_pairs(
    ids: tl.tensor,
    lists: tl.tensor,
    tiles: tl.tensor,
    counters: tl.tensor,
    pairs: int,
    most_tiles: int,
    x: tl.tensor,
    out: tl.tensor,
    norm_weight: tl.tensor | None,
    EPS: tl.constexpr,
    OFFSET: tl.constexpr,
    HIDDEN: tl.constexpr,
    PADDED: tl.constexpr,
    SPREAD: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOKENS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """List the pairs by expert, and normalize the tokens, in one launch.

    The first programs append pairs to `lists`, [EXPERTS, pairs], and the last of them to finish
    fills `tiles`, [most_tiles + 1, 4]. Each other program writes the RMSNorm of one token of `x`
    to `out`, [tokens, PADDED], permuted for MXFP4 weights if SPREAD.
    """
    sorters = tl.cdiv(pairs, PAIRS_PER_PROGRAM)
    wait_for_inputs(PDL)
    if tl.program_id(0) < sorters:
        ours = tl.program_id(0) * PAIRS_PER_PROGRAM + tl.arange(0, PAIRS_PER_PROGRAM)
        experts = tl.load(ids + ours, ours < pairs, -1)
        valid = (experts >= 0) & (experts < EXPERTS)
        positions = tl.atomic_add(counters + experts * COUNTER_STRIDE, 1, valid, sem="relaxed")
        tl.store(lists + experts.to(tl.int64) * pairs + positions, ours, valid)
        if is_last_to_arrive(counters + EXPERTS * COUNTER_STRIDE, sorters):
            _cut_tiles(counters, tiles, most_tiles, EXPERTS, TOKENS)
    else:
        token = (tl.program_id(0) - sorters).to(tl.int64)
        i = tl.arange(0, triton.next_power_of_2(PADDED))
        values = tl.load(x + token * HIDDEN + i, i < HIDDEN, 0.0).to(tl.float32)
        if EPS is not None:
            values *= tl.rsqrt(tl.sum(values * values) / HIDDEN + EPS)
        if norm_weight is not None:
            values *= tl.load(norm_weight + i, i < HIDDEN, 0.0).to(tl.float32) + OFFSET
        if SPREAD:
            values = mxfp4.spread(values)
        tl.store(out + token * PADDED + i, values, i < PADDED)


@triton.jit(do_not_specialize=["pairs"])
def grouped_gemm(
    x: tl.tensor,
    x_scales: tl.tensor | None,
    input_weights: tl.tensor | None,
    weight: tl.tensor,
    scales: tl.tensor | None,
    zeros: tl.tensor | None,
    GROUP: tl.constexpr,
    MXFP4: tl.constexpr,
    bias: tl.tensor | None,
    out: tl.tensor,
    lists: tl.tensor,
    tiles: tl.tensor,
    pairs: int,
    PAIRS_PER_ROW: tl.constexpr,
    INPUTS: tl.constexpr,
    PADDED_INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PADDED_OUTPUTS: tl.constexpr,
    GATE: tl.constexpr,
    SQUARED: tl.constexpr,
    SPREAD: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    WARPS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """out[pair] = weight[the pair's expert] @ x[pair // PAIRS_PER_ROW], with bias and gate.

    One program multiplies one tile of an expert's pairs by ROWS rows of its weight. The grid is
    sized for the most tiles possible, and programs of unused tiles exit. SPREAD writes the output
    in the order that a following MXFP4 GEMM reads. With `x_scales`, `x` is in block fp8.
    `input_weights`, [pairs], scale `x`. SQUARED applies squared ReLU.
    """
    SIDES: tl.constexpr = 1 if GATE is None else 2
    BLOCKS: tl.constexpr = (SIDES * PADDED_OUTPUTS + ROWS - 1) // ROWS
    tile, block = tiles + 4 * (tl.program_id(0) // BLOCKS), tl.program_id(0) % BLOCKS
    wait_for_inputs(PDL)
    expert, start, count = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    if count > 0:
        i = start + tl.arange(0, TOKENS)
        ours = tl.load(lists + expert.to(tl.int64) * pairs + tl.minimum(i, count - 1)).to(tl.int64)
        rows, outputs = weight_rows(block, OUTPUTS, ROWS, GATE)
        if SPREAD:  # Reading the rows in this order permutes the output at no cost.
            j = block * ROWS + tl.arange(0, ROWS)
            rows = tl.minimum(mxfp4.before_spread(j // 2), OUTPUTS - 1) + j % 2 * OUTPUTS
        rows += expert * (SIDES * OUTPUTS)
        tokens, valid = x + ours // PAIRS_PER_ROW * PADDED_INPUTS, i < count
        if MXFP4:
            y = mxfp4.gemm_loop(tokens, valid, weight, scales, rows, INPUTS, BLOCK, WARPS)
        elif x_scales is not None:
            own = x_scales + ours // PAIRS_PER_ROW * (INPUTS // GROUP)
            y = gemm_block_fp8_loop(tokens, own, valid, weight, scales, rows, INPUTS, GROUP)
        else:
            y = gemm_loop(
                tokens, valid, weight, scales, zeros, GROUP, rows, 0, INPUTS, INPUTS, BLOCK
            )
        if input_weights is not None:
            y *= tl.load(input_weights + ours).to(tl.float32)[:, None]
        if bias is not None:
            y += tl.load(bias + rows)[None, :]
        if GATE is not None:
            y = gate_pairs(y, GATE)
        if SQUARED:
            y = square_positive(y)
        mask = valid[:, None] & (outputs < PADDED_OUTPUTS)[None, :]
        tl.store(out + ours[:, None] * PADDED_OUTPUTS + outputs[None, :], y, mask)


@triton.jit
def combine_pairs(
    results: tl.tensor,
    weights: tl.tensor | None,
    residual: tl.tensor | None,
    out: tl.tensor,
    HIDDEN: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The weighted sum of one token's TOP_K expert outputs, plus the residual, in BLOCK columns."""
    token = tl.program_id(0).to(tl.int64)
    i = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    wait_for_inputs(PDL)
    y = tl.zeros((BLOCK,), tl.float32)
    for choice in tl.static_range(TOP_K):
        pair = token * TOP_K + choice
        routing_weight = 1.0 if weights is None else tl.load(weights + pair).to(tl.float32)
        y += routing_weight * tl.load(results + pair * HIDDEN + i, i < HIDDEN).to(tl.float32)
    if residual is not None:
        y += tl.load(residual + token * HIDDEN + i, i < HIDDEN).to(tl.float32)
    tl.store(out + token * HIDDEN + i, y, i < HIDDEN)


@triton.jit
def combine_local_pairs(
    results: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor | None,
    residual: tl.tensor | None,
    out: tl.tensor,
    EXPERTS: tl.constexpr,
    HIDDEN: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`combine_pairs` over the pairs that `sort_pairs` listed. The others have no result."""
    token = tl.program_id(0).to(tl.int64)
    i = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    wait_for_inputs(PDL)
    y = tl.zeros((BLOCK,), tl.float32)
    for choice in tl.static_range(TOP_K):
        pair = token * TOP_K + choice
        expert = tl.load(ids + pair)
        mask = (i < HIDDEN) & (expert >= 0) & (expert < EXPERTS)
        routing_weight = 1.0 if weights is None else tl.load(weights + pair).to(tl.float32)
        y += routing_weight * tl.load(results + pair * HIDDEN + i, mask, 0.0).to(tl.float32)
    if residual is not None:
        y += tl.load(residual + token * HIDDEN + i, i < HIDDEN).to(tl.float32)
    tl.store(out + token * HIDDEN + i, y, i < HIDDEN)
