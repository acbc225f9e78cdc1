"""Attention for pieces: one decoding token against a stretch of its keys."""

import triton
import triton.language as tl

from fleetwing.kernels.cuda.attention_sweep import damped, load_heads, no_keys, sweep
from fleetwing.kernels.cuda.card import is_last_to_arrive, wait_for_inputs


@triton.jit
def prefetch_keys(keys: tl.tensor, DIM: tl.constexpr) -> None:
    """Start these keys and their values on their way to the L2 cache, while RoPE still runs."""
    size: tl.constexpr = DIM * keys.dtype.element_ty.primitive_bitwidth // 4
    asm: tl.constexpr = "cp.async.bulk.prefetch.L2.global [$1], $2; mov.u32 $0, 0;"
    tl.inline_asm_elementwise(asm, "=r,l,r", [keys, size], tl.int32, is_pure=False, pack=1)


@triton.jit
def _merge(
    parts: tl.tensor,
    part_weights: tl.tensor,
    count: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_GROUP: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """One part from `count` parts of a KV head's query heads, BLOCK parts at a time."""
    heads, d = tl.arange(0, PADDED_GROUP), tl.arange(0, PADDED_DIM)
    total, best, weight = no_keys(PADDED_GROUP, PADDED_DIM)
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
    return total / weight[:, None], best + tl.log2(weight)


@triton.jit
def attend_pieces(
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
    counters: tl.tensor,
    SOFTCAP: tl.constexpr,
    PADDED_GROUP: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    MERGED: tl.constexpr,
    PREFETCH: tl.constexpr,
    AHEAD: tl.constexpr,
    sinks: tl.tensor | None,
    gate: tl.tensor | None,
    GATE_STRIDES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    HEADS: tl.constexpr = KV_HEADS * GROUP
    piece, kv_head = plan + tl.program_id(0) // KV_HEADS * 8, tl.program_id(0) % KV_HEADS
    token, row = tl.load(piece), tl.load(piece + 1)
    first, end = tl.load(piece + 2), tl.load(piece + 3)
    part, first_part = tl.load(piece + 4), tl.load(piece + 5)
    part_count, piece_count = tl.load(piece + 6), tl.load(piece + 7)
    head_entry, slots = 2 * kv_head, table + row.to(tl.int64) * table_width
    if PDL and PREFETCH > 0 and end > 0:
        keys = tl.minimum(first + tl.arange(0, PREFETCH), end - 1)
        prefetch_keys(
            cache + (tl.load(slots + keys).to(tl.int64) * (2 * KV_HEADS) + head_entry) * DIM, DIM
        )
    # Idle programs leave at once, but one must wait, or this kernel could end before the last.
    if (end > 0) | (tl.program_id(0) == 0):
        wait_for_inputs(PDL)
    if end > 0:
        r, d = tl.arange(0, ROWS), tl.arange(0, PADDED_DIM)[None, :]
        ours = (token.to(tl.int64) * HEADS + kv_head * GROUP) * DIM
        queries = load_heads(q + ours + r * DIM, r < GROUP, DIM, PADDED_DIM)
        state, newest = no_keys(ROWS, PADDED_DIM), tl.full((ROWS,), -1, tl.int32) + end
        total, best, weight = sweep(
            state, queries, cache, scales, head_entry, slots, first, end, newest,
            SCALE, SOFTCAP, 0, KV_HEADS, DIM, BLOCK, AHEAD,
        )  # fmt: skip
        result, mask = total / weight[:, None], (r < GROUP)[:, None] & (d < DIM)
        if part_count == 1:
            heads, score = kv_head * GROUP + tl.minimum(r, GROUP - 1), best + tl.log2(weight)
            final = damped(result, score, sinks, gate, token, heads, GATE_STRIDES, DIM)
            tl.store(out + ours + r[:, None] * DIM + d, final, mask)
        else:
            places = part * HEADS + kv_head * GROUP + r
            tl.store(parts + places[:, None] * DIM + d, result, mask)
            tl.store(part_weights + places, best + tl.log2(weight), r < GROUP)
            last = piece_count == 1
            if last:
                tl.debug_barrier()
            else:
                last = is_last_to_arrive(counters + first_part * KV_HEADS + kv_head, piece_count)
            if last:
                start = first_part * HEADS + kv_head * GROUP
                whole, scores = _merge(
                    parts + start * DIM, part_weights + start, part_count,
                    HEADS, GROUP, DIM, PADDED_GROUP, PADDED_DIM, MERGED,
                )  # fmt: skip
                g = tl.arange(0, PADDED_GROUP)
                own = kv_head * GROUP + tl.minimum(g, GROUP - 1)
                whole = damped(whole, scores, sinks, gate, token, own, GATE_STRIDES, DIM)
                tl.store(out + ours + g[:, None] * DIM + d, whole, (g < GROUP)[:, None] & (d < DIM))
