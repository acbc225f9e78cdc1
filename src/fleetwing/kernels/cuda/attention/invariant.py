"""Batch-invariant attention in Triton: one kernel for prompts and decodes.

A token's result depends on its position alone. Keys are cut at fixed positions into *segments*, and
those into blocks. Each segment gets an online softmax of its own, and the segments' states are
*folded* together from first to last. So it changes nothing whether one program takes all of a
token's segments or several share them. Nor does a key that the token does not see, which adds
exactly zero.

Launch it with `enable_fp_fusion=False`, or the compiler would fuse some copies of a formula into
FMAs and not others.
"""

import triton
import triton.language as tl

from fleetwing.kernels.cuda.attention.online_softmax import (
    LOWEST,
    apply_sink_and_gate,
    initial_state,
    load_heads,
    online_softmax,
)
from fleetwing.kernels.cuda.device_info import is_last_to_arrive, wait_for_inputs

State = tuple[tl.tensor, tl.tensor, tl.tensor]  # As `online_softmax` has it.
FIELDS = tl.constexpr(9)  # Of a record in invariant_plan.py.


@triton.jit
def _fold(total: "State", part: "State") -> "State":
    """Merge two states. If one has seen no keys, the result is exactly the other."""
    row_max = tl.maximum(total[1], part[1])
    old, new = tl.exp2(total[1] - row_max), tl.exp2(part[1] - row_max)
    return total[0] * old[:, None] + part[0] * new[:, None], row_max, total[2] * old + part[2] * new


@triton.jit
def _fold_partials(
    partials: tl.tensor,
    partial_stats: tl.tensor,
    offsets: tl.tensor,
    count: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    UNROLL: tl.constexpr,
) -> "State":
    """Fold `count` stored states, whose first has the rows `offsets`. UNROLL are loaded at once."""
    total, d = initial_state(offsets.shape[0], PADDED_DIM), tl.arange(0, PADDED_DIM)[None, :]
    for start in range(0, count, UNROLL):
        for i in tl.static_range(UNROLL):
            own, exists = offsets + (start + i) * HEADS, start + i < count
            values = partials + own[:, None] * DIM + d
            part = (
                tl.load(values, exists & (d < DIM), 0.0, cache_modifier=".cg"),
                tl.load(partial_stats + 2 * own, exists, LOWEST, cache_modifier=".cg"),
                tl.load(partial_stats + 2 * own + 1, exists, 0.0, cache_modifier=".cg"),
            )
            total = _fold(total, part)
    return total


@triton.jit
def _finish(
    state: "State",
    out: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    valid: tl.tensor,
    sinks: tl.tensor | None,
    gate: tl.tensor | None,
    GATE_STRIDES: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    """Normalize the rows of `state`, and store those that are `valid`."""
    acc, row_max, row_sum = state
    result, lse = acc * (1 / row_sum)[:, None], row_max + tl.log2(row_sum)
    result = apply_sink_and_gate(result, lse, sinks, gate, tokens, heads, GATE_STRIDES, DIM)
    d, starts = tl.arange(0, acc.shape[1])[None, :], (tokens.to(tl.int64) * HEADS + heads) * DIM
    tl.store(out + starts[:, None] + d, result, valid[:, None] & (d < DIM))


@triton.jit(do_not_specialize=["records_at"])
def invariant_attention(
    q: tl.tensor,
    cache: tl.tensor,
    scales: tl.tensor | None,
    table: tl.tensor,
    plan: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    partial_stats: tl.tensor,
    counters: tl.tensor,
    table_width: int,
    records_at: int,
    SCALE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    WINDOW: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_GROUP: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    DECODE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    SEGMENT: tl.constexpr,
    UNROLL: tl.constexpr,
    sinks: tl.tensor | None,
    gate: tl.tensor | None,
    GATE_STRIDES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A persistent kernel. A job is a record and a KV head, and counters[0] hands them out.

    Tensors are as in `prefill_attention`, but `partials` are not normalized, and `partial_stats`
    holds their maxima and sums. With DECODE, each record has one token, and may have only some of
    its segments. Of such a token's jobs, the last to finish folds their partials.
    """
    HEADS: tl.constexpr = KV_HEADS * GROUP
    job, jobs = tl.program_id(0), tl.load(plan + records_at - 1) * KV_HEADS
    # Idle programs exit at once, but one must wait, as device_info.py explains.
    if (job < jobs) | (job == 0):
        wait_for_inputs(PDL)
    while job < jobs:
        record, kv_head = plan + records_at + job // KV_HEADS * FIELDS, job % KV_HEADS
        token, count, row = tl.load(record), tl.load(record + 1), tl.load(record + 2)
        position, slots = tl.load(record + 3), table + row.to(tl.int64) * table_width
        r = tl.arange(0, ROWS)
        index, heads = tl.minimum(r // GROUP, count - 1), kv_head * GROUP + r % GROUP
        tokens, last_key, valid = token + index, position + index, r < count * GROUP
        starts = (tokens.to(tl.int64) * HEADS + heads) * DIM
        queries = load_heads(q + starts, valid, DIM, PADDED_DIM)
        oldest = tl.maximum(position - WINDOW + 1, 0) if WINDOW else None

        total = initial_state(ROWS, PADDED_DIM)
        for segment in range(tl.load(record + 4), tl.load(record + 5)):
            first, state = segment * SEGMENT, initial_state(ROWS, PADDED_DIM)
            end = tl.minimum(first + SEGMENT, position + count)
            if WINDOW:
                first = tl.maximum(first, oldest // BLOCK * BLOCK)
            elif not DECODE:  # Keys that all rows see need no mask.
                edge = tl.maximum(tl.minimum(position + 1, end) // BLOCK * BLOCK, first)
                state = online_softmax(
                    state, queries, cache, scales, 2 * kv_head, slots, first, edge, None,
                    SCALE, SOFTCAP, 0, KV_HEADS, DIM, BLOCK,
                )  # fmt: skip
                first = edge
            state = online_softmax(
                state, queries, cache, scales, 2 * kv_head, slots, first, end, last_key,
                SCALE, SOFTCAP, WINDOW, KV_HEADS, DIM, BLOCK, oldest=oldest,
            )  # fmt: skip
            total = _fold(total, state)

        drawn = tl.atomic_add(counters, 1, sem="relaxed")
        tl.store(counters, 0, mask=drawn == jobs - 1)
        partial_count = tl.load(record + 8) if DECODE else 1
        if partial_count == 1:
            _finish(total, out, tokens, heads, valid, sinks, gate, GATE_STRIDES, HEADS, DIM)
        else:
            own, first_partial = tl.load(record + 6) * HEADS + heads, tl.load(record + 7)
            d = tl.arange(0, PADDED_DIM)[None, :]
            tl.store(partials + own[:, None] * DIM + d, total[0], valid[:, None] & (d < DIM))
            tl.store(partial_stats + 2 * own, total[1], valid)
            tl.store(partial_stats + 2 * own + 1, total[2], valid)
            if is_last_to_arrive(counters + 1 + first_partial * KV_HEADS + kv_head, partial_count):
                g = tl.arange(0, PADDED_GROUP)
                group = kv_head * GROUP + tl.minimum(g, GROUP - 1)
                merged = _fold_partials(
                    partials, partial_stats, first_partial * HEADS + group, partial_count,
                    HEADS, DIM, PADDED_DIM, UNROLL,
                )  # fmt: skip
                _finish(merged, out, token, group, g < GROUP, sinks, gate, GATE_STRIDES, HEADS, DIM)
        job = tl.num_programs(0) + drawn
