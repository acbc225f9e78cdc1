"""Split-KV decode attention for Hopper, in Gluon: as decode.py, for 16-bit queries and no softcap.

A program is one warp. It double-buffers keys and values in shared memory, so that a copy is always
in flight. It computes K @ Q.T, since the right operand of an MMA may be as narrow as 8 query heads,
where the left would be padded to 16. The loop for an 8-bit cache is in decode_8bit_hopper.py.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from fleetwing.kernels.cuda.attention.decode import finish_decode, prefetch_keys, start_decode
from fleetwing.kernels.cuda.attention.decode_8bit_hopper import (
    LEFT,
    MMA,
    RIGHT,
    online_softmax_8bit,
)
from fleetwing.kernels.cuda.attention.online_softmax import LOG2_E, LOWEST
from fleetwing.kernels.cuda.device_info import is_last_to_arrive
from fleetwing.kernels.cuda.gluon_names import thread_barrier

COPYING = gl.constexpr(gl.BlockedLayout([1, 8], [2, 16], [1, 1], [1, 0]))
MERGING = gl.constexpr(gl.BlockedLayout([1, 1, 4], [1, 1, 32], [1, 1, 1], [2, 1, 0]))


@gluon.jit
def _fetch(
    buffer: "Any", head: gl.tensor, slots: gl.tensor, valid: gl.tensor, SLOT: gl.constexpr
) -> None:
    """Start copying a key and its value into each row of `buffer`. Masked rows get zeros."""
    across = gl.arange(0, buffer.shape[1], gl.SliceLayout(0, COPYING))[None, :]
    ptrs = head + slots.to(gl.int64)[:, None] * SLOT + across
    async_copy.async_copy_global_to_shared(buffer, ptrs, valid[:, None], cache_modifier=".cg")
    async_copy.commit_group()


@gluon.jit
def _online_softmax(
    queries: gl.tensor,
    head: gl.tensor,
    slots: gl.tensor,
    first: gl.tensor,
    end: gl.tensor,
    SCALE: gl.constexpr,
    SLOT: gl.constexpr,
    BLOCK: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """Attend over keys [first, end) with [dim, rows] queries -> ([dim, rows], base-2 LSE)."""
    DIM: gl.constexpr = queries.shape[0]
    ROWS: gl.constexpr = queries.shape[1]
    layout: gl.constexpr = gl.NVMMASharedLayout(128, 16)
    buffers = gl.allocate_shared_memory(queries.dtype, [2, BLOCK, 2 * DIM], layout)
    keys = first + gl.arange(0, BLOCK, gl.SliceLayout(1, COPYING))
    own = gl.load(slots + keys, keys < end, 0)
    prefetched = gl.load(slots + keys + BLOCK, keys + BLOCK < end, 0)
    _fetch(buffers.index(0), head, own, keys < end, SLOT)

    acc = gl.zeros([DIM, ROWS], gl.float32, MMA)
    row_max = gl.full([ROWS], LOWEST, gl.float32, gl.SliceLayout(0, MMA))
    row_sums = gl.zeros([BLOCK, ROWS], gl.float32, MMA)
    for step in range(gl.cdiv(end - first, BLOCK)):
        keys += BLOCK
        _fetch(buffers.index((step + 1) % 2), head, prefetched, keys < end, SLOT)
        prefetched = gl.load(slots + keys + BLOCK, keys + BLOCK < end, 0)
        async_copy.wait_group(1)
        thread_barrier()
        block = buffers.index(step % 2)
        k = block.slice(0, DIM, dim=1).load(LEFT)
        scores = mma_v2(k, queries, gl.zeros([BLOCK, ROWS], gl.float32, MMA)) * SCALE
        valid = first + step * BLOCK + gl.arange(0, BLOCK, gl.SliceLayout(1, MMA)) < end
        scores = gl.where(valid[:, None], scores, float("-inf"))
        new_max = gl.maximum(row_max, gl.max(scores, 0))
        probs, rescale = gl.exp2(scores - new_max[None, :]), gl.exp2(row_max - new_max)[None, :]
        row_max, row_sums = new_max, row_sums * rescale + probs
        v = block.slice(DIM, DIM, dim=1).permute((1, 0)).load(LEFT)
        acc = mma_v2(v, gl.convert_layout(probs.to(v.dtype), RIGHT), acc * rescale)
        thread_barrier()
    async_copy.wait_group(0)
    row_sum = gl.sum(row_sums, 0)
    return acc / row_sum[None, :], row_max + gl.log2(row_sum)


@gluon.jit
def _merge(
    partials: gl.tensor,
    partial_lse: gl.tensor,
    count: gl.tensor,
    HEADS: gl.constexpr,
    GROUP: gl.constexpr,
    DIM: gl.constexpr,
    PADDED_GROUP: gl.constexpr,
    BLOCK: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """Merge `count` partials of one KV head, BLOCK at a time -> ([dim, group] result, its LSE)."""
    whole: gl.constexpr = gl.SliceLayout(0, MERGING)
    heads = gl.arange(0, PADDED_GROUP, gl.SliceLayout(1, whole))[:, None]
    d = gl.arange(0, DIM, gl.SliceLayout(0, whole))[None, :]
    acc = gl.zeros([PADDED_GROUP, DIM], gl.float32, whole)
    row_max = gl.full([PADDED_GROUP, 1], LOWEST, gl.float32, whole)
    row_sum = gl.zeros_like(row_max)
    for start in range(0, count, BLOCK):
        i = start + gl.arange(0, BLOCK, gl.SliceLayout(1, gl.SliceLayout(2, MERGING)))
        i = i[:, None][:, :, None]
        offsets = i * HEADS + gl.minimum(heads, GROUP - 1)[None, :, :]
        lse = gl.load(partial_lse + offsets, i < count, float("-inf"), cache_modifier=".cg")
        values = gl.load(
            partials + offsets * DIM + d[None, :, :], i < count, 0.0, cache_modifier=".cg"
        )
        new_max = gl.maximum(row_max, gl.max(lse, 0))
        probs, rescale = gl.exp2(lse - new_max[None, :, :]), gl.exp2(row_max - new_max)
        acc = acc * rescale + gl.sum(values * probs, 0)
        row_max, row_sum = new_max, row_sum * rescale + gl.sum(probs, 0)
    return (acc / row_sum).permute(1, 0), (row_max + gl.log2(row_sum)).reshape(PADDED_GROUP)


@gluon.jit
def _finish(
    result: gl.tensor,
    lse: gl.tensor,
    out: gl.tensor,
    sinks: gl.tensor | None,
    gate: gl.tensor | None,
    token: gl.tensor,
    first_head: gl.tensor,
    GROUP: gl.constexpr,
    GATE_STRIDES: gl.constexpr,
) -> None:
    """Apply the sink and the gate to one KV head's [dim, rows] result, and store it at `out`."""
    DIM: gl.constexpr = result.shape[0]
    r = gl.arange(0, result.shape[1], gl.SliceLayout(0, result.type.layout))
    d = gl.arange(0, DIM, gl.SliceLayout(1, result.type.layout))[:, None]
    heads = first_head + gl.minimum(r, GROUP - 1)
    if sinks is not None:
        sink = gl.load(sinks + heads).to(gl.float32) * LOG2_E
        result *= (1 / (1 + gl.exp2(sink - gl.convert_layout(lse, r.type.layout))))[None, :]
    if gate is not None:
        ptrs = gate + token.to(gl.int64) * GATE_STRIDES[0] + heads[None, :] * GATE_STRIDES[1] + d
        result /= 1 + gl.exp2(gl.load(ptrs).to(gl.float32) * -LOG2_E)
    gl.store(out + r[None, :] * DIM + d, result.to(out.dtype.element_ty), (r < GROUP)[None, :])


@gluon.jit(do_not_specialize=["beside"])
def decode_attention_hopper(
    q: gl.tensor,
    cache: gl.tensor,
    scales: gl.tensor | None,
    table: gl.tensor,
    plan: gl.tensor,
    out: gl.tensor,
    partials: gl.tensor,
    partial_lse: gl.tensor,
    table_width: int,
    SCALE: gl.constexpr,
    KV_HEADS: gl.constexpr,
    GROUP: gl.constexpr,
    DIM: gl.constexpr,
    counters: gl.tensor,
    beside: int,
    PADDED_GROUP: gl.constexpr,
    BLOCK: gl.constexpr,
    STAGES: gl.constexpr,
    MERGED: gl.constexpr,
    sinks: gl.tensor | None,
    gate: gl.tensor | None,
    GATE_STRIDES: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    """As `decode_attention`: one program for each KV split and KV head. STAGES is for 8 bits."""
    HEADS: gl.constexpr = KV_HEADS * GROUP
    ROWS: gl.constexpr = max(PADDED_GROUP, 8)
    SLOT: gl.constexpr = 2 * KV_HEADS * DIM
    kv_split, kv_head = plan + gl.program_id(0) // KV_HEADS * 8, gl.program_id(0) % KV_HEADS
    token, row = gl.load(kv_split), gl.load(kv_split + 1)
    first, end = gl.load(kv_split + 2), gl.load(kv_split + 3)
    partial, first_partial = gl.load(kv_split + 4), gl.load(kv_split + 5)
    partial_count, split_count = gl.load(kv_split + 6), gl.load(kv_split + 7)
    head, slots = cache + kv_head * (2 * DIM), table + row.to(gl.int64) * table_width
    if (end > 0) & (beside == 0):  # With no wait to fill, a prefetch only delays the first copy.
        keys = first + gl.arange(0, BLOCK, gl.BlockedLayout([1], [32], [1], [0]))
        prefetch_keys(head + gl.load(slots + gl.minimum(keys, end - 1)).to(gl.int64) * SLOT, DIM)
    start_decode(end, beside, PDL)
    if end > 0:
        q_offset = (token.to(gl.int64) * HEADS + kv_head * GROUP) * DIM
        if scales is None:
            wanted = gl.arange(0, ROWS, gl.SliceLayout(0, RIGHT))[None, :]
            along = gl.arange(0, DIM, gl.SliceLayout(1, RIGHT))[:, None]
            queries = gl.load(q + q_offset + wanted * DIM + along, wanted < GROUP, 0.0)
            result, lse = _online_softmax(queries, head, slots, first, end, SCALE, SLOT, BLOCK)
        else:
            result, lse = online_softmax_8bit(
                q + q_offset, cache, scales, kv_head, slots, first, end,
                SCALE, KV_HEADS, GROUP, ROWS, DIM, BLOCK, STAGES,
            )  # fmt: skip

        first_head = kv_head * GROUP
        if partial_count == 1:
            _finish(
                result, lse, out + q_offset, sinks, gate, token, first_head, GROUP, GATE_STRIDES
            )
        else:
            r = gl.arange(0, ROWS, gl.SliceLayout(0, result.type.layout))
            within = (
                r[None, :] * DIM + gl.arange(0, DIM, gl.SliceLayout(1, result.type.layout))[:, None]
            )
            place = partial * HEADS + kv_head * GROUP
            gl.store(partials + place * DIM + within, result, (r < GROUP)[None, :])
            gl.store(partial_lse + place + r, gl.convert_layout(lse, r.type.layout), r < GROUP)
            last = split_count > 0
            if last:
                last = is_last_to_arrive(counters + first_partial * KV_HEADS + kv_head, split_count)
            if last:
                start = first_partial * HEADS + kv_head * GROUP
                merged, merged_lse = _merge(
                    partials + start * DIM, partial_lse + start, partial_count,
                    HEADS, GROUP, DIM, PADDED_GROUP, MERGED,
                )  # fmt: skip
                _finish(
                    merged, merged_lse, out + q_offset, sinks, gate, token, first_head,
                    GROUP, GATE_STRIDES,
                )  # fmt: skip
    finish_decode(PDL)
