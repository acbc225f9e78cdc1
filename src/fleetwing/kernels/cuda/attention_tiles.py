"""Attention for tiles: several tokens that read the same keys."""

import triton
import triton.language as tl

from fleetwing.kernels.cuda.attention_sweep import damped, load_heads, no_keys, sweep
from fleetwing.kernels.cuda.card import wait_for_inputs


@triton.jit(do_not_specialize=["members_at", "tiles_at"])
def attend_tiles(
    q: tl.tensor,
    cache: tl.tensor,
    scales: tl.tensor | None,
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
    sinks: tl.tensor | None,
    gate: tl.tensor | None,
    GATE_STRIDES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_inputs(PDL)
    jobs, programs = tl.load(plan + tiles_at - 1) * KV_HEADS, tl.num_programs(0)
    for turn in range(tl.cdiv(jobs, programs)):
        # Jobs are sorted by length, so dealing them back and forth evens the programs out.
        seat = tl.where(turn % 2 == 0, tl.program_id(0), programs - 1 - tl.program_id(0))
        job = turn * programs + seat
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
            queries = load_heads(q + places, r < count * GROUP, DIM, PADDED_DIM)

            head_entry = 2 * kv_head
            slots = table + row.to(tl.int64) * table_width
            state, edge = no_keys(ROWS, PADDED_DIM), first
            if not WINDOW:
                edge = first + (tl.minimum(position + 1, end) - first) // BLOCK * BLOCK
                state = sweep(
                    state, queries, cache, scales, head_entry, slots, first, edge, None,
                    SCALE, SOFTCAP, 0, KV_HEADS, DIM, BLOCK,
                )  # fmt: skip
            newest = tl.minimum(position + index, end - 1)
            total, best, weight = sweep(
                state, queries, cache, scales, head_entry, slots, edge, end, newest,
                SCALE, SOFTCAP, WINDOW, KV_HEADS, DIM, BLOCK,
            )  # fmt: skip

            d, real = tl.arange(0, PADDED_DIM)[None, :], r < count * GROUP
            result, mask = total / weight[:, None], real[:, None] & (d < DIM)
            if split < 0:
                score = best + tl.log2(weight)
                final = damped(result, score, sinks, gate, tokens, heads, GATE_STRIDES, DIM)
                tl.store(out + places[:, None] + d, final, mask)
            else:
                part = (tl.load(member + 1) + split) * (KV_HEADS * GROUP) + heads
                tl.store(parts + part[:, None] * DIM + d, result, mask)
                tl.store(part_weights + part, best + tl.log2(weight), real)
