"""Causal attention over token slots. attention_plan.py says what tiles, pieces and parts are.

The query heads that share a KV head are rows of one product, so keys and values are read once.
Scores are kept in base 2.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from fleetwing.kernels.cuda import attention_hopper
from fleetwing.kernels.cuda.attention_plan import sections
from fleetwing.kernels.cuda.card import Card, is_last_to_arrive, power_of_two, wait_for_inputs
from fleetwing.kernels.cuda.tiles import piece_tile, prompt_tile
from fleetwing.ops.attention import CacheView

LOWEST = tl.constexpr(-1e30)  # Unlike -inf, it can be subtracted from itself.


@triton.jit
def _load_heads(starts: tl.tensor, DIM: tl.constexpr, PADDED_DIM: tl.constexpr) -> tl.tensor:
    d = tl.arange(0, PADDED_DIM)[None, :]
    places = starts[:, None] + d
    return tl.load(places) if DIM == PADDED_DIM else tl.load(places, d < DIM, 0.0)


@triton.jit
def _sweep(
    state: "tuple[tl.tensor, tl.tensor, tl.tensor]",
    q: tl.tensor,
    kv: tl.tensor,
    slots: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    newest: tl.tensor | None,
    SCALE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    WINDOW: tl.constexpr,
    SLOT_SIZE: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Fold keys [first, end) into each row's (weighted values, best score, sum of weights).

    `newest` is the last key that each row may see; None means all, in whole blocks.
    """
    total, best, weight = state
    for start in range(first, end, BLOCK):
        keys = start + tl.arange(0, BLOCK)
        # Beyond the end the last key is read again: other slots may hold NaN.
        entries = kv + tl.load(slots + tl.minimum(keys, end - 1)).to(tl.int64) * SLOT_SIZE
        k = _load_heads(entries, DIM, q.shape[1])
        scores = tl.dot(q, k.T, input_precision="ieee") * SCALE
        if SOFTCAP > 0:
            scores = SOFTCAP * (2 * tl.sigmoid(scores * (2 / SOFTCAP)) - 1)
        if newest is not None:
            visible = keys[None, :] <= newest[:, None]
            if WINDOW:
                visible &= keys[None, :] > newest[:, None] - WINDOW
            scores = tl.where(visible, scores, float("-inf"))
        new_best = tl.maximum(best, tl.max(scores, 1))
        shares, fade = tl.exp2(scores - new_best[:, None]), tl.exp2(best - new_best)
        v = _load_heads(entries + DIM, DIM, q.shape[1])
        total = tl.dot(shares.to(v.dtype), v, total * fade[:, None], input_precision="ieee")
        best, weight = new_best, weight * fade + tl.sum(shares, 1)
    return total, best, weight


@triton.jit
def _no_keys(ROWS: tl.constexpr, DIM: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    lowest = tl.full((ROWS,), LOWEST, tl.float32)
    return tl.zeros((ROWS, DIM), tl.float32), lowest, tl.zeros((ROWS,), tl.float32)


@triton.jit(do_not_specialize=["members_at", "tiles_at"])
def _tiles(
    q: tl.tensor,
    cache: tl.tensor,
    table: tl.tensor,
    plan: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    part_weights: tl.tensor,
    table_width: int,
    SCALE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    members_at: int,
    tiles_at: int,
    SOFTCAP: tl.constexpr,
    WINDOW: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_inputs(PDL)
    jobs, programs = tl.load(plan + tiles_at - 1) * KV_HEADS, tl.num_programs(0)
    for turn in range(tl.cdiv(jobs, programs)):
        # Jobs are sorted by length, so dealing them back and forth evens the programs out.
        job = turn * programs + tl.where(
            turn % 2 == 0, tl.program_id(0), programs - 1 - tl.program_id(0)
        )
        if job < jobs:
            tile, kv_head = plan + tiles_at + job // KV_HEADS * 8, job % KV_HEADS
            offset, count, row = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
            first, end = tl.load(tile + 3), tl.load(tile + 4)
            position, split = tl.load(tile + 5), tl.load(tile + 6)
            r = tl.arange(0, ROWS)
            index, heads = tl.minimum(r // GROUP, count - 1), kv_head * GROUP + r % GROUP
            member = plan + members_at + 2 * (offset + index)
            tokens = tl.where(split < 0, offset + index, tl.load(member, split >= 0, 0))
            places = (tokens.to(tl.int64) * (KV_HEADS * GROUP) + heads) * DIM
            queries = _load_heads(q + places, DIM, PADDED_DIM)

            kv, slots = cache + kv_head * (2 * DIM), table + row.to(tl.int64) * table_width
            SLOT: tl.constexpr = KV_HEADS * 2 * DIM
            state, edge = _no_keys(ROWS, PADDED_DIM), first
            if not WINDOW:
                edge = first + (tl.minimum(position + 1, end) - first) // BLOCK * BLOCK
                state = _sweep(
                    state,
                    queries,
                    kv,
                    slots,
                    first,
                    edge,
                    None,
                    SCALE,
                    SOFTCAP,
                    0,
                    SLOT,
                    DIM,
                    BLOCK,
                )
            newest = tl.minimum(position + index, end - 1)
            total, best, weight = _sweep(
                state,
                queries,
                kv,
                slots,
                edge,
                end,
                newest,
                SCALE,
                SOFTCAP,
                WINDOW,
                SLOT,
                DIM,
                BLOCK,
            )

            d, real = tl.arange(0, PADDED_DIM)[None, :], r < count * GROUP
            result, mask = total / weight[:, None], real[:, None] & (d < DIM)
            if split < 0:
                tl.store(out + places[:, None] + d, result, mask)
            else:
                part = (tl.load(member + 1) + split) * (KV_HEADS * GROUP) + heads
                tl.store(parts + part[:, None] * DIM + d, result, mask)
                tl.store(part_weights + part, best + tl.log2(weight), real)


@triton.jit
def _merge(
    parts: tl.tensor,
    part_weights: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_GROUP: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Merge `count` parts of one KV head's query heads, BLOCK parts at a time."""
    heads, d = tl.arange(0, PADDED_GROUP), tl.arange(0, PADDED_DIM)
    total, best, weight = _no_keys(PADDED_GROUP, PADDED_DIM)
    for start in range(0, count, BLOCK):
        i = start + tl.arange(0, BLOCK)[:, None]
        places, mask = i * HEADS + tl.minimum(heads, GROUP - 1)[None, :], i < count
        scores = tl.load(part_weights + places, mask, float("-inf"), cache_modifier=".cg")
        wanted = mask[:, :, None] & (d < DIM)[None, None, :]
        values = tl.load(parts + places[:, :, None] * DIM + d, wanted, 0.0, cache_modifier=".cg")
        new_best = tl.maximum(best, tl.max(scores, 0))
        shares, fade = tl.exp2(scores - new_best[None, :]), tl.exp2(best - new_best)
        total = total * fade[:, None] + tl.sum(values * shares[:, :, None], 0)
        best, weight = new_best, weight * fade + tl.sum(shares, 0)
    real = (heads < GROUP)[:, None] & (d < DIM)[None, :]
    tl.store(out + heads[:, None] * DIM + d[None, :], total / weight[:, None], real)


@triton.jit
def _pieces(
    q: tl.tensor,
    cache: tl.tensor,
    table: tl.tensor,
    plan: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    part_weights: tl.tensor,
    table_width: int,
    SCALE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    counters: tl.tensor,
    SOFTCAP: tl.constexpr,
    PADDED_GROUP: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    MERGED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    HEADS: tl.constexpr = KV_HEADS * GROUP
    piece, kv_head = plan + tl.program_id(0) // KV_HEADS * 8, tl.program_id(0) % KV_HEADS
    token, row, first, end = (
        tl.load(piece),
        tl.load(piece + 1),
        tl.load(piece + 2),
        tl.load(piece + 3),
    )
    part, first_part = tl.load(piece + 4), tl.load(piece + 5)
    part_count, piece_count = tl.load(piece + 6), tl.load(piece + 7)
    # Idle programs leave at once, but one must wait, or this kernel could end before the last.
    if (end > 0) | (tl.program_id(0) == 0):
        wait_for_inputs(PDL)
    if end > 0:
        r, d = tl.arange(0, ROWS), tl.arange(0, PADDED_DIM)[None, :]
        ours = (token.to(tl.int64) * HEADS + kv_head * GROUP) * DIM
        queries = _load_heads(q + ours + tl.minimum(r, GROUP - 1) * DIM, DIM, PADDED_DIM)
        kv, slots = cache + kv_head * (2 * DIM), table + row.to(tl.int64) * table_width
        state, newest = _no_keys(ROWS, PADDED_DIM), tl.full((ROWS,), -1, tl.int32) + end
        total, best, weight = _sweep(
            state,
            queries,
            kv,
            slots,
            first,
            end,
            newest,
            SCALE,
            SOFTCAP,
            0,
            KV_HEADS * 2 * DIM,
            DIM,
            BLOCK,
        )
        result, mask = total / weight[:, None], (r < GROUP)[:, None] & (d < DIM)
        if part_count == 1:
            tl.store(out + ours + r[:, None] * DIM + d, result, mask)
        else:
            places = part * HEADS + kv_head * GROUP + r
            tl.store(parts + places[:, None] * DIM + d, result, mask)
            tl.store(part_weights + places, best + tl.log2(weight), r < GROUP)
            if is_last_to_arrive(counters + first_part * KV_HEADS + kv_head, piece_count):
                start = first_part * HEADS + kv_head * GROUP
                _merge(
                    parts + start * DIM, part_weights + start, out + ours, part_count,
                    HEADS, GROUP, DIM, PADDED_GROUP, PADDED_DIM, MERGED,
                )  # fmt: skip


def attend(
    card: Card, q: Tensor, cache: Tensor, view: CacheView, scale: float, softcap: float = 0.0
) -> Tensor:
    spec, q = view.spec, q.contiguous()
    sizes = sections(card, spec, len(q), view.max_entries, view.plain)
    group, dim, padded_dim = (
        spec.heads // spec.kv_heads,
        spec.head_dim,
        max(power_of_two(spec.head_dim), 16),
    )
    out = torch.empty_like(q)
    parts = q.new_empty(sizes.parts, spec.heads, dim, dtype=torch.float32)
    part_weights = q.new_empty(sizes.parts, spec.heads, dtype=torch.float32)
    scale, softcap = scale / math.log(2), softcap / math.log(2)
    common = (q, cache, view.table, view.plan, out, parts, part_weights, view.table.stride(0))
    common += (scale, spec.kv_heads, group, dim)

    if not view.plain:
        where = (sizes.members_at, sizes.tiles_at)
        if attention_hopper.suits(card, spec, sizes.tile_rows, scale, softcap):
            attention_hopper.run_tiles(card, *common, *where)
        else:
            tile = prompt_tile(card, sizes.tile_rows, padded_dim, q.itemsize)
            card.launch(
                _tiles,
                (card.multiprocessors,),
                *(*common, *where, softcap, spec.window or 0, padded_dim, tile.rows, tile.block),
                **tile.options,
            )
    tile = piece_tile(card, max(power_of_two(group), 16), padded_dim, q.itemsize)
    merged = max(1024 * tile.warps // (power_of_two(group) * padded_dim), 1)
    card.launch(
        _pieces,
        (sizes.pieces * spec.kv_heads,),
        *(*common, card.counters(sizes.parts * spec.kv_heads), softcap),
        *(power_of_two(group), padded_dim, tile.rows, tile.block, merged),
        **tile.options,
    )
    return out
