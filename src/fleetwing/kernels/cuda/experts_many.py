"""Several tokens' experts. A pair is a token's choice of an expert: token * top_k + choice.

Pairs are listed by expert, and each list is cut into tiles. The order within a list is a matter of
chance, and changes no result.
"""

import triton
import triton.language as tl

from fleetwing.kernels.cuda import mxfp4
from fleetwing.kernels.cuda.activation import gate_pairs
from fleetwing.kernels.cuda.card import is_last_to_arrive, wait_for_inputs
from fleetwing.kernels.cuda.products import tile_product, weight_rows

SORTED = tl.constexpr(256)  # Pairs that one program lists.
APART = tl.constexpr(32)  # Each expert's counter has a line of the cache to itself.


@triton.jit
def _cut_tiles(
    counters: tl.tensor,
    tiles: tl.tensor,
    most_tiles: tl.tensor,
    EXPERTS: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """Note each tile's expert, its start in that list and the list's length. Reset `counters`."""
    e = tl.arange(0, triton.next_power_of_2(EXPERTS))
    counts = tl.load(counters + e * APART, e < EXPERTS, 0, cache_modifier=".cg")
    needed = tl.cdiv(counts, TOKENS)
    places = tiles + 3 * (tl.cumsum(needed, 0) - needed)
    for turn in range(tl.max(needed)):
        tl.store(places + 3 * turn, e, turn < needed)
        tl.store(places + 3 * turn + 1, turn * TOKENS, turn < needed)
        tl.store(places + 3 * turn + 2, counts, turn < needed)
    for first in range(tl.sum(needed), most_tiles, SORTED):
        spare = first + tl.arange(0, SORTED)
        tl.store(tiles + 3 * spare + 2, 0, spare < most_tiles)
    tl.debug_barrier()
    tl.store(counters + e * APART, 0, e < EXPERTS)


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
    """The first programs list pairs. Meanwhile, each of the others normalizes a token."""
    sorters = tl.cdiv(pairs, SORTED)
    wait_for_inputs(PDL)
    if tl.program_id(0) < sorters:
        ours = tl.program_id(0) * SORTED + tl.arange(0, SORTED)
        experts = tl.load(ids + ours, ours < pairs, -1)
        real = (experts >= 0) & (experts < EXPERTS)
        places = tl.atomic_add(counters + experts * APART, 1, real, sem="relaxed")
        tl.store(lists + experts.to(tl.int64) * pairs + places, ours, real)
        if is_last_to_arrive(counters + EXPERTS * APART, sorters):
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
def grouped_product(
    x: tl.tensor,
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
    SPREAD: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    WARPS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """out[pair] = its expert's weight, times x[pair // PAIRS_PER_ROW]."""
    SIDES: tl.constexpr = 1 if GATE is None else 2
    BLOCKS: tl.constexpr = (SIDES * PADDED_OUTPUTS + ROWS - 1) // ROWS
    tile, block = tiles + 3 * (tl.program_id(0) // BLOCKS), tl.program_id(0) % BLOCKS
    wait_for_inputs(PDL)
    expert, start, count = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    if count > 0:
        i = start + tl.arange(0, TOKENS)
        ours = tl.load(lists + expert.to(tl.int64) * pairs + tl.minimum(i, count - 1)).to(tl.int64)
        rows, outputs = weight_rows(block, OUTPUTS, ROWS, GATE)
        if SPREAD:  # Taking the rows in that order spreads the result, at no cost.
            j = block * ROWS + tl.arange(0, ROWS)
            rows = tl.minimum(mxfp4.before_spread(j // 2), OUTPUTS - 1) + j % 2 * OUTPUTS
        rows += expert * (SIDES * OUTPUTS)
        tokens, real = x + ours // PAIRS_PER_ROW * PADDED_INPUTS, i < count
        if MXFP4:
            y = mxfp4.tile_product(tokens, real, weight, scales, rows, INPUTS, BLOCK, WARPS)
        else:
            y = tile_product(
                tokens, real, weight, scales, zeros, GROUP, rows, 0, INPUTS, INPUTS, BLOCK
            )
        if bias is not None:
            y += tl.load(bias + rows)[None, :]
        if GATE is not None:
            y = gate_pairs(y, GATE)
        mask = real[:, None] & (outputs < PADDED_OUTPUTS)[None, :]
        tl.store(out + ours[:, None] * PADDED_OUTPUTS + outputs[None, :], y, mask)


@triton.jit
def combine_pairs(
    results: tl.tensor,
    shares: tl.tensor,
    residual: tl.tensor | None,
    out: tl.tensor,
    HIDDEN: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    i = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    wait_for_inputs(PDL)
    y = tl.zeros((BLOCK,), tl.float32)
    for choice in tl.static_range(TOP_K):
        pair = token * TOP_K + choice
        share = tl.load(shares + pair).to(tl.float32)
        y += share * tl.load(results + pair * HIDDEN + i, i < HIDDEN).to(tl.float32)
    if residual is not None:
        y += tl.load(residual + token * HIDDEN + i, i < HIDDEN).to(tl.float32)
    tl.store(out + token * HIDDEN + i, y, i < HIDDEN)
