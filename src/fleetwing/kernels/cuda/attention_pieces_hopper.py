"""`attend_pieces`, in Gluon, for a 16-bit cache and nothing but the softmax.

A program is one warp. It copies the next block of keys and values to shared memory while it works
on the last, so the memory never waits for it. Keys go on the left of the products: the right side
may be as narrow as 8 query heads, where the left would pad them to 16.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from fleetwing.kernels.cuda.attention_pieces import prefetch_keys
from fleetwing.kernels.cuda.attention_sweep import LOWEST
from fleetwing.kernels.cuda.card import is_last_to_arrive, wait_for_inputs

COPYING = gl.constexpr(gl.BlockedLayout([1, 8], [2, 16], [1, 1], [1, 0]))
PRODUCT = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [1, 1], [16, 8]))
LEFT = gl.constexpr(gl.DotOperandLayout(0, PRODUCT.value, 2))
RIGHT = gl.constexpr(gl.DotOperandLayout(1, PRODUCT.value, 2))
MERGING = gl.constexpr(gl.BlockedLayout([1, 1, 4], [1, 1, 32], [1, 1, 1], [2, 1, 0]))


@gluon.jit
def _fetch(
    buffer: "Any", head: gl.tensor, slots: gl.tensor, real: gl.tensor, SLOT: gl.constexpr
) -> None:
    """Each row gets a key and its value, or zeros."""
    across = gl.arange(0, buffer.shape[1], gl.SliceLayout(0, COPYING))[None, :]
    places = head + slots.to(gl.int64)[:, None] * SLOT + across
    async_copy.async_copy_global_to_shared(buffer, places, real[:, None], cache_modifier=".cg")
    async_copy.commit_group()


@gluon.jit
def _sweep(
    queries: gl.tensor,
    head: gl.tensor,
    slots: gl.tensor,
    first: gl.tensor,
    end: gl.tensor,
    SCALE: gl.constexpr,
    SLOT: gl.constexpr,
    BLOCK: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """For [dim, rows] queries: the results over keys [first, end), and their log2 weights."""
    DIM: gl.constexpr = queries.shape[0]
    ROWS: gl.constexpr = queries.shape[1]
    layout: gl.constexpr = gl.NVMMASharedLayout(128, 16)
    buffers = gl.allocate_shared_memory(queries.dtype, [2, BLOCK, 2 * DIM], layout)
    keys = first + gl.arange(0, BLOCK, gl.SliceLayout(1, COPYING))
    own = gl.load(slots + keys, keys < end, 0)
    ahead = gl.load(slots + keys + BLOCK, keys + BLOCK < end, 0)
    _fetch(buffers.index(0), head, own, keys < end, SLOT)

    total = gl.zeros([DIM, ROWS], gl.float32, PRODUCT)
    best = gl.full([ROWS], LOWEST, gl.float32, gl.SliceLayout(0, PRODUCT))
    weights = gl.zeros([BLOCK, ROWS], gl.float32, PRODUCT)
    for turn in range(gl.cdiv(end - first, BLOCK)):
        keys += BLOCK
        _fetch(buffers.index((turn + 1) % 2), head, ahead, keys < end, SLOT)
        ahead = gl.load(slots + keys + BLOCK, keys + BLOCK < end, 0)
        async_copy.wait_group(1)
        gl.thread_barrier()
        block = buffers.index(turn % 2)
        k = block.slice(0, DIM, dim=1).load(LEFT)
        scores = mma_v2(k, queries, gl.zeros([BLOCK, ROWS], gl.float32, PRODUCT)) * SCALE
        real = first + turn * BLOCK + gl.arange(0, BLOCK, gl.SliceLayout(1, PRODUCT)) < end
        scores = gl.where(real[:, None], scores, float("-inf"))
        new_best = gl.maximum(best, gl.max(scores, 0))
        shares, fade = gl.exp2(scores - new_best[None, :]), gl.exp2(best - new_best)[None, :]
        best, weights = new_best, weights * fade + shares
        v = block.slice(DIM, DIM, dim=1).permute((1, 0)).load(LEFT)
        total = mma_v2(v, gl.convert_layout(shares.to(v.dtype), RIGHT), total * fade)
        gl.thread_barrier()
    async_copy.wait_group(0)
    weight = gl.sum(weights, 0)
    return total / weight[None, :], best + gl.log2(weight)


@gluon.jit
def _merge(
    out: gl.tensor,
    parts: gl.tensor,
    part_weights: gl.tensor,
    count: gl.tensor,
    HEADS: gl.constexpr,
    GROUP: gl.constexpr,
    DIM: gl.constexpr,
    PADDED_GROUP: gl.constexpr,
    BLOCK: gl.constexpr,
) -> None:
    """The results of a KV head's query heads from `count` parts, BLOCK parts at a time."""
    whole: gl.constexpr = gl.SliceLayout(0, MERGING)
    heads = gl.arange(0, PADDED_GROUP, gl.SliceLayout(1, whole))[:, None]
    d = gl.arange(0, DIM, gl.SliceLayout(0, whole))[None, :]
    total = gl.zeros([PADDED_GROUP, DIM], gl.float32, whole)
    best = gl.full([PADDED_GROUP, 1], LOWEST, gl.float32, whole)
    weight = gl.zeros_like(best)
    for start in range(0, count, BLOCK):
        i = start + gl.arange(0, BLOCK, gl.SliceLayout(1, gl.SliceLayout(2, MERGING)))
        i = i[:, None][:, :, None]
        places = i * HEADS + gl.minimum(heads, GROUP - 1)[None, :, :]
        scores = gl.load(part_weights + places, i < count, float("-inf"), cache_modifier=".cg")
        values = gl.load(parts + places * DIM + d[None, :, :], i < count, 0.0, cache_modifier=".cg")
        new_best = gl.maximum(best, gl.max(scores, 0))
        shares, fade = gl.exp2(scores - new_best[None, :, :]), gl.exp2(best - new_best)
        total = total * fade + gl.sum(values * shares, 0)
        best, weight = new_best, weight * fade + gl.sum(shares, 0)
    gl.store(out + heads * DIM + d, (total / weight).to(out.dtype.element_ty), heads < GROUP)


@gluon.jit
def attend_pieces_on_hopper(
    q: gl.tensor,
    cache: gl.tensor,
    table: gl.tensor,
    plan: gl.tensor,
    out: gl.tensor,
    parts: gl.tensor,
    part_weights: gl.tensor,
    table_width: int,
    SCALE: gl.constexpr,
    KV_HEADS: gl.constexpr,
    GROUP: gl.constexpr,
    DIM: gl.constexpr,
    counters: gl.tensor,
    PADDED_GROUP: gl.constexpr,
    BLOCK: gl.constexpr,
    MERGED: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    HEADS: gl.constexpr = KV_HEADS * GROUP
    ROWS: gl.constexpr = max(PADDED_GROUP, 8)
    SLOT: gl.constexpr = 2 * KV_HEADS * DIM
    piece, kv_head = plan + gl.program_id(0) // KV_HEADS * 8, gl.program_id(0) % KV_HEADS
    token, row = gl.load(piece), gl.load(piece + 1)
    first, end = gl.load(piece + 2), gl.load(piece + 3)
    part, first_part = gl.load(piece + 4), gl.load(piece + 5)
    part_count, piece_count = gl.load(piece + 6), gl.load(piece + 7)
    head, slots = cache + kv_head * (2 * DIM), table + row.to(gl.int64) * table_width
    if end > 0:
        keys = first + gl.arange(0, BLOCK, gl.BlockedLayout([1], [32], [1], [0]))
        prefetch_keys(head + gl.load(slots + gl.minimum(keys, end - 1)).to(gl.int64) * SLOT, DIM)
    # Idle programs leave at once, but one must wait, or this kernel could end before the last.
    if (end > 0) | (gl.program_id(0) == 0):
        wait_for_inputs(PDL)
    if end > 0:
        ours = (token.to(gl.int64) * HEADS + kv_head * GROUP) * DIM
        wanted = gl.arange(0, ROWS, gl.SliceLayout(0, RIGHT))[None, :]
        along = gl.arange(0, DIM, gl.SliceLayout(1, RIGHT))[:, None]
        queries = gl.load(q + ours + wanted * DIM + along, wanted < GROUP, 0.0)
        result, score = _sweep(queries, head, slots, first, end, SCALE, SLOT, BLOCK)

        r = gl.arange(0, ROWS, gl.SliceLayout(0, PRODUCT))
        within = r[None, :] * DIM + gl.arange(0, DIM, gl.SliceLayout(1, PRODUCT))[:, None]
        if part_count == 1:
            gl.store(out + ours + within, result.to(out.dtype.element_ty), (r < GROUP)[None, :])
        else:
            place = part * HEADS + kv_head * GROUP
            gl.store(parts + place * DIM + within, result, (r < GROUP)[None, :])
            gl.store(part_weights + place + r, score, r < GROUP)
            last = piece_count == 1
            if last:
                gl.thread_barrier()
            else:
                last = is_last_to_arrive(counters + first_part * KV_HEADS + kv_head, piece_count)
            if last:
                start = first_part * HEADS + kv_head * GROUP
                _merge(
                    out + ours, parts + start * DIM, part_weights + start, part_count,
                    HEADS, GROUP, DIM, PADDED_GROUP, MERGED,
                )  # fmt: skip
