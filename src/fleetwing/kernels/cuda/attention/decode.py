"""Split-KV decode attention in Triton, with the merge of the splits fused in."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents

from fleetwing.kernels.cuda.attention.merge import merge_partials
from fleetwing.kernels.cuda.attention.online_softmax import (
    apply_sink_and_gate,
    initial_state,
    load_heads,
    online_softmax,
)
from fleetwing.kernels.cuda.device_info import is_last_to_arrive, wait_for_inputs


@triton.jit
def prefetch_keys(keys: tl.tensor, DIM: tl.constexpr) -> None:
    """Prefetch the keys at these pointers, and their values, into L2 while RoPE still runs."""
    size: tl.constexpr = DIM * keys.dtype.element_ty.primitive_bitwidth // 4
    asm: tl.constexpr = "cp.async.bulk.prefetch.L2.global [$1], $2; mov.u32 $0, 0;"
    tl.inline_asm_elementwise(asm, "=r,l,r", [keys, size], tl.int32, is_pure=False, pack=1)


@triton.jit
def start_decode(end: tl.tensor, beside: tl.tensor, PDL: tl.constexpr) -> None:
    """Wait for the previous kernel, unless that is prefill attention and this one runs `beside` it.

    Prefill attention has then waited for the inputs of both. Idle programs, whose `end` is 0, exit
    at once, but one program must wait, as device_info.py explains.
    """
    if PDL:
        if beside:
            gdc_launch_dependents()
        elif (end > 0) | (tl.program_id(0) == 0):
            wait_for_inputs(PDL)


@triton.jit
def finish_decode(PDL: tl.constexpr) -> None:
    """Keep the kernel from finishing before one that it ran beside."""
    if tl.program_id(0) == 0:
        wait_for_inputs(PDL)


@triton.jit(do_not_specialize=["beside"])
def decode_attention(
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
    counters: tl.tensor,
    beside: int,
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
    """One program attends with one token's GROUP query heads over one KV split of one KV head.

    Tensors are as in `prefill_attention`. A token with a single partial is written straight to
    `out`. Otherwise each program stores its partial, and the last to arrive merges them, MERGED at
    a time, which saves a second launch. PREFETCH is the number of keys to prefetch before the wait.
    The grid is fixed for CUDA graphs, and unused splits have an end key of 0.
    """
    HEADS: tl.constexpr = KV_HEADS * GROUP
    kv_split, kv_head = plan + tl.program_id(0) // KV_HEADS * 8, tl.program_id(0) % KV_HEADS
    token, row = tl.load(kv_split), tl.load(kv_split + 1)
    first, end = tl.load(kv_split + 2), tl.load(kv_split + 3)
    partial, first_partial = tl.load(kv_split + 4), tl.load(kv_split + 5)
    partial_count, split_count = tl.load(kv_split + 6), tl.load(kv_split + 7)
    head_entry, slots = 2 * kv_head, table + row.to(tl.int64) * table_width
    if PDL and PREFETCH > 0 and end > 0:
        keys = tl.minimum(first + tl.arange(0, PREFETCH), end - 1)
        prefetch_keys(
            cache + (tl.load(slots + keys).to(tl.int64) * (2 * KV_HEADS) + head_entry) * DIM, DIM
        )
    start_decode(end, beside, PDL)
    if end > 0:
        r, d = tl.arange(0, ROWS), tl.arange(0, PADDED_DIM)[None, :]
        q_offset = (token.to(tl.int64) * HEADS + kv_head * GROUP) * DIM
        queries = load_heads(q + q_offset + r * DIM, r < GROUP, DIM, PADDED_DIM)
        state, last_key = initial_state(ROWS, PADDED_DIM), tl.full((ROWS,), -1, tl.int32) + end
        acc, row_max, row_sum = online_softmax(
            state, queries, cache, scales, head_entry, slots, first, end, last_key,
            SCALE, SOFTCAP, 0, KV_HEADS, DIM, BLOCK, AHEAD,
        )  # fmt: skip
        result, mask = acc / row_sum[:, None], (r < GROUP)[:, None] & (d < DIM)
        if partial_count == 1:
            heads, lse = kv_head * GROUP + tl.minimum(r, GROUP - 1), row_max + tl.log2(row_sum)
            final = apply_sink_and_gate(result, lse, sinks, gate, token, heads, GATE_STRIDES, DIM)
            tl.store(out + q_offset + r[:, None] * DIM + d, final, mask)
        else:
            offsets = partial * HEADS + kv_head * GROUP + r
            tl.store(partials + offsets[:, None] * DIM + d, result, mask)
            tl.store(partial_lse + offsets, row_max + tl.log2(row_sum), r < GROUP)
            last = split_count > 0
            if last:
                last = is_last_to_arrive(counters + first_partial * KV_HEADS + kv_head, split_count)
            if last:
                merge_partials(
                    partials, partial_lse, out, token, kv_head, first_partial, partial_count,
                    sinks, gate, GATE_STRIDES, HEADS, GROUP, DIM, PADDED_GROUP, PADDED_DIM, MERGED,
                )  # fmt: skip
    finish_decode(PDL)
