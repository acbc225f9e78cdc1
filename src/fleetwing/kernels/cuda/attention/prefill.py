"""Prefill attention in Triton, for prompt chunks and for decoding tokens that share a prefix."""

import triton
import triton.language as tl

from fleetwing.kernels.cuda.attention.online_softmax import (
    apply_sink_and_gate,
    initial_state,
    load_heads,
    online_softmax,
)
from fleetwing.kernels.cuda.device_info import wait_for_inputs


@triton.jit(do_not_specialize=["members_at", "q_blocks_at"])
def prefill_attention(
    q: tl.tensor,
    cache: tl.tensor,
    scales: tl.tensor | None,
    table: tl.tensor,
    plan: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    partial_lse: tl.tensor,
    table_width: int,
    SCALE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    members_at: int,
    q_blocks_at: int,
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
    """A persistent kernel, with one program for each SM. A job is a query block and a KV head.

    A job's ROWS rows are (token, query head) pairs, GROUP for each token. It runs over the keys
    that all rows see without a mask, and then over the rest with the causal and window masks.

    `q` and `out` are [tokens, heads, DIM], `cache` is [slots, KV_HEADS, 2, DIM], and `table` maps
    (row, position) to a slot. A prompt's block writes `out`. A shared prefix's block writes
    `partials`, [partials, heads, DIM], and `partial_lse`, which merge.py merges.
    """
    wait_for_inputs(PDL)
    jobs, programs = tl.load(plan + q_blocks_at - 1) * KV_HEADS, tl.num_programs(0)
    for wave in range(tl.cdiv(jobs, programs)):
        # Jobs are sorted by length, so assigning them in snake order balances the programs.
        rank = tl.where(wave % 2 == 0, tl.program_id(0), programs - 1 - tl.program_id(0))
        job = wave * programs + rank
        if job < jobs:
            q_block, kv_head = plan + q_blocks_at + job // KV_HEADS * 8, job % KV_HEADS
            offset, count, row = tl.load(q_block), tl.load(q_block + 1), tl.load(q_block + 2)
            first, end = tl.load(q_block + 3), tl.load(q_block + 4)
            position, split = tl.load(q_block + 5), tl.load(q_block + 6)
            r = tl.arange(0, ROWS)
            index, heads = tl.minimum(r // GROUP, count - 1), kv_head * GROUP + r % GROUP
            member = plan + members_at + 2 * (offset + index)
            tokens = tl.where(split < 0, offset + index, tl.load(member, split >= 0, 0))
            offsets = (tokens.to(tl.int64) * (KV_HEADS * GROUP) + heads) * DIM
            queries = load_heads(q + offsets, r < count * GROUP, DIM, PADDED_DIM)

            head_entry = 2 * kv_head
            slots = table + row.to(tl.int64) * table_width
            state, edge = initial_state(ROWS, PADDED_DIM), first
            if not WINDOW:
                edge = first + (tl.minimum(position + 1, end) - first) // BLOCK * BLOCK
                state = online_softmax(
                    state, queries, cache, scales, head_entry, slots, first, edge, None,
                    SCALE, SOFTCAP, 0, KV_HEADS, DIM, BLOCK,
                )  # fmt: skip
            last_key = tl.minimum(position + index, end - 1)
            acc, row_max, row_sum = online_softmax(
                state, queries, cache, scales, head_entry, slots, edge, end, last_key,
                SCALE, SOFTCAP, WINDOW, KV_HEADS, DIM, BLOCK,
            )  # fmt: skip

            d, valid = tl.arange(0, PADDED_DIM)[None, :], r < count * GROUP
            result, mask = acc / row_sum[:, None], valid[:, None] & (d < DIM)
            if split < 0:
                lse = row_max + tl.log2(row_sum)
                final = apply_sink_and_gate(
                    result, lse, sinks, gate, tokens, heads, GATE_STRIDES, DIM
                )
                tl.store(out + offsets[:, None] + d, final, mask)
            else:
                partial = (tl.load(member + 1) + split) * (KV_HEADS * GROUP) + heads
                tl.store(partials + partial[:, None] * DIM + d, result, mask)
                tl.store(partial_lse + partial, row_max + tl.log2(row_sum), valid)
