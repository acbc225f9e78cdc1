"""`attend_qkv` for a step of one token on Hopper, where latency and not memory is the bound.

Every key but the token's own was stored by an earlier step. So the first kernel, in Gluon, has a KV
split's keys and values on the chip before the PDL wait, and it rotates the queries itself. The
second stores the token's key and value, and merges them with the partials. Its launch costs less
than the fence and the atomic after which the last program could merge.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2
from triton.language.extra.cuda import gdc_launch_dependents

from fleetwing.kernels.cuda.attention.online_softmax import LOG2_E, LOWEST
from fleetwing.kernels.cuda.attention.plan import plan_sizes
from fleetwing.kernels.cuda.device_info import DeviceInfo, power_of_two, wait_for_inputs
from fleetwing.ops.attention import CacheView
from fleetwing.ops.qkv_attention import AttentionParams

WARPS = 4
BLOCK = gl.constexpr(16 * WARPS)  # Keys in one iteration.
MERGED = tl.constexpr(8)  # Partials in one iteration.
# As in decode_hopper.py, keys are the MMA's rows and query heads its columns. The warps divide the
# keys for the scores, and a head's elements for the result.
MMA = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [WARPS, 1], [16, 8]))
# With 8 adjacent elements for each thread, keys go from memory straight to the operand's registers.
KEYS = gl.constexpr(gl.DotOperandLayout(0, MMA.value, 8))
QUERIES = gl.constexpr(gl.DotOperandLayout(1, MMA.value, 8))
VALUES = gl.constexpr(gl.DotOperandLayout(0, MMA.value, 2))
PROBS = gl.constexpr(gl.DotOperandLayout(1, MMA.value, 2))


@triton.jit
def _rotation(
    d: tl.tensor,
    rope: tl.tensor | None,
    position: tl.tensor,
    weight: tl.tensor | None,
    OFFSET: tl.constexpr,
    PAIRS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A norm's gain and RoPE, as x[d] * own + x[partner] * other -> (partner, own, other)."""
    partner = tl.where(d < PAIRS, d + PAIRS, tl.where(d < 2 * PAIRS, d - PAIRS, d))
    other = d.to(tl.float32) * 0
    own = other + 1
    if rope is not None:
        angles = rope + tl.load(position).to(tl.int64) * (2 * PAIRS) + d % PAIRS
        cos, sin = tl.load(angles), tl.load(angles + PAIRS)
        own = tl.where(d < 2 * PAIRS, cos, own)
        other = tl.where(d < PAIRS, -sin, tl.where(d < 2 * PAIRS, sin, other))
    if weight is not None:
        own *= tl.load(weight + d).to(tl.float32) + OFFSET
        other *= tl.load(weight + partner).to(tl.float32) + OFFSET
    return partner, own, other


@triton.jit
def _load_rotated(heads: tl.tensor, d: tl.tensor, rotation: "Any", EPS: tl.constexpr) -> tl.tensor:
    """Load the heads at these pointers, normalize them unless EPS is None, and rotate them."""
    partner, own, other = rotation
    x = tl.load(heads + d).to(tl.float32)
    y = x * own + tl.load(heads + partner).to(tl.float32) * other
    if EPS is not None:
        y *= tl.rsqrt(tl.sum(x * x, 1) / d.shape[1] + EPS)[:, None]
    return y.to(heads.dtype.element_ty)


@triton.jit
def _cap(scores: tl.tensor, SOFTCAP: tl.constexpr) -> tl.tensor:
    return SOFTCAP * (2 * tl.sigmoid(scores * (2 / SOFTCAP)) - 1) if SOFTCAP > 0 else scores


@gluon.jit
def _load_slots(
    slots: gl.tensor, first: gl.tensor, end: gl.tensor, layout: gl.constexpr
) -> gl.tensor:
    """The slots of BLOCK keys from `first` on, for the rows of `layout`. Beyond `end` it is -1."""
    keys = first + gl.arange(0, BLOCK, gl.SliceLayout(1, layout))
    return gl.load(slots + keys, keys < end, -1)


@gluon.jit
def _load_heads(
    head: gl.tensor, slots: gl.tensor, SLOT: gl.constexpr, DIM: gl.constexpr
) -> gl.tensor:
    """[BLOCK, DIM]: one head of each slot, and zeros for a slot of -1."""
    d = gl.arange(0, DIM, gl.SliceLayout(0, slots.type.layout.parent))[None, :]
    starts = (head + slots.to(gl.int64) * SLOT)[:, None]
    return gl.load(starts + d, (slots >= 0)[:, None], 0.0, eviction_policy="evict_first")


@gluon.jit
def _fold_block(
    state: "Any",
    queries: gl.tensor,
    k: gl.tensor,
    values: "Any",
    count: gl.tensor,
    SCALE: gl.constexpr,
    SOFTCAP: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """Fold the first `count` keys of a block into `state`: (acc [dim, heads], maxima, sums).

    The sums come from an MMA with ones, which saves a reduction across warps. Their rows are equal.
    """
    acc, old_max, sums = state
    scores = _cap(mma_v2(k, queries, gl.zeros_like(sums)) * SCALE, SOFTCAP)
    valid = gl.arange(0, BLOCK, gl.SliceLayout(1, MMA))[:, None] < count
    scores = gl.where(valid, scores, float("-inf"))
    new_max = gl.maximum(old_max, gl.max(scores, 0))
    probs = gl.convert_layout(gl.exp2(scores - new_max[None, :]).to(k.dtype), PROBS)
    rescale = gl.exp2(old_max - new_max)[None, :]
    acc = mma_v2(values.permute((1, 0)).load(VALUES), probs, acc * rescale)
    return acc, new_max, mma_v2(gl.full([BLOCK, BLOCK], 1, k.dtype, VALUES), probs, sums * rescale)


@gluon.jit
def attend_earlier_keys_hopper(
    qkv: gl.tensor,
    cache: gl.tensor,
    rope: gl.tensor | None,
    position: gl.tensor,
    q_weight: gl.tensor | None,
    plan: gl.tensor,
    partials: gl.tensor,
    stats: gl.tensor,
    EPS: gl.constexpr,
    OFFSET: gl.constexpr,
    PAIRS: gl.constexpr,
    SCALE: gl.constexpr,
    SOFTCAP: gl.constexpr,
    KV_HEADS: gl.constexpr,
    GROUP: gl.constexpr,
    DIM: gl.constexpr,
    GATED: gl.constexpr,
    table: gl.tensor,
    table_width: int,
    ROWS: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    """One program attends over one KV split of one KV head, without the token's own key.

    `partials` is [splits, heads, DIM], not yet divided by the softmax's sum. `stats` is
    [splits, heads, 2]: the largest score and that sum. ROWS is GROUP, padded for the MMA.
    """
    SLOT: gl.constexpr = 2 * KV_HEADS * DIM
    LOADING: gl.constexpr = gl.BlockedLayout(
        [1, 8], [256 // DIM, DIM // 8], [gl.num_warps(), 1], [1, 0]
    )
    gdc_launch_dependents()  # As EARLY, but without waiting for the loads below.
    kv_split, kv_head = plan + gl.program_id(0) // KV_HEADS * 8, gl.program_id(0) % KV_HEADS
    row, first, end = gl.load(kv_split + 1), gl.load(kv_split + 2), gl.load(kv_split + 3)
    partial, partial_count = gl.load(kv_split + 4), gl.load(kv_split + 6)
    if end > 0:
        end -= (partial + 1 == partial_count).to(gl.int32)
        slots, head = table + row.to(gl.int64) * table_width, cache + kv_head * (2 * DIM)
        k_slots = _load_slots(slots, first, end, KEYS)
        v_slots = _load_slots(slots, first, end, LOADING)
        d = gl.arange(0, DIM, gl.SliceLayout(0, LOADING))[None, :]
        rotation = _rotation(d, rope, position, q_weight, OFFSET, PAIRS)
        k, v = _load_heads(head, k_slots, SLOT, DIM), _load_heads(head + DIM, v_slots, SLOT, DIM)
        k_slots = _load_slots(slots, first + BLOCK, end, KEYS)
        v_slots = _load_slots(slots, first + BLOCK, end, LOADING)
        values = gl.allocate_shared_memory(v.dtype, [BLOCK, DIM], gl.NVMMASharedLayout(128, 16), v)
        wait_for_inputs(PDL)

        own = gl.minimum(gl.arange(0, ROWS, gl.SliceLayout(1, LOADING)), GROUP - 1)[:, None]
        q = _load_rotated(qkv + (kv_head * GROUP + own) * ((1 + GATED) * DIM), d, rotation, EPS)
        queries = gl.convert_layout(gl.permute(q, (1, 0)), QUERIES)
        state = (
            gl.zeros([DIM, ROWS], gl.float32, MMA),
            gl.full([ROWS], LOWEST, gl.float32, gl.SliceLayout(0, MMA)),
            gl.zeros([BLOCK, ROWS], gl.float32, MMA),
        )
        state = _fold_block(state, queries, k, values, end - first, SCALE, SOFTCAP)
        if DIM > 64:
            for start in range(first + BLOCK, end, BLOCK):
                k = _load_heads(head, k_slots, SLOT, DIM)
                v = _load_heads(head + DIM, v_slots, SLOT, DIM)
                k_slots = _load_slots(slots, start + BLOCK, end, KEYS)
                v_slots = _load_slots(slots, start + BLOCK, end, LOADING)
                values.store(v)
                state = _fold_block(state, queries, k, values, end - start, SCALE, SOFTCAP)
        elif first + BLOCK < end:
            # Blocks of small heads keep memory busy only if each is loaded during the last. For
            # larger heads, the registers that this takes would slow short contexts down.
            k = _load_heads(head, k_slots, SLOT, DIM)
            v = _load_heads(head + DIM, v_slots, SLOT, DIM)
            k_slots = _load_slots(slots, first + 2 * BLOCK, end, KEYS)
            v_slots = _load_slots(slots, first + 2 * BLOCK, end, LOADING)
            for start in range(first + BLOCK, end, BLOCK):
                values.store(v)
                current = k
                k = _load_heads(head, k_slots, SLOT, DIM)
                v = _load_heads(head + DIM, v_slots, SLOT, DIM)
                k_slots = _load_slots(slots, start + 2 * BLOCK, end, KEYS)
                v_slots = _load_slots(slots, start + 2 * BLOCK, end, LOADING)
                state = _fold_block(state, queries, current, values, end - start, SCALE, SOFTCAP)

        acc, maxima, sums = state
        r = gl.arange(0, ROWS, gl.SliceLayout(0, MMA))[None, :]
        places = (partial * KV_HEADS + kv_head) * GROUP + r
        along = gl.arange(0, DIM, gl.SliceLayout(1, MMA))[:, None]
        gl.store(partials + places * DIM + along, acc, r < GROUP)
        i = gl.arange(0, BLOCK, gl.SliceLayout(1, MMA))[:, None]
        both = gl.where(i == 0, maxima[None, :], sums)
        gl.store(stats + 2 * places + i, both, (r < GROUP) & (i < 2))
    elif gl.program_id(0) == 0:
        wait_for_inputs(PDL)


@triton.jit
def _load_partials(
    partials: tl.tensor, stats: tl.tensor, first: tl.tensor, count: tl.tensor, HEADS: tl.constexpr
) -> "Any":
    """MERGED partials of one head, each as (acc, maximum, sum). A tensor would need shuffles."""
    loaded: "Any" = ()  # noqa: UP037
    for i in tl.static_range(MERGED):
        at, valid = (first + i) * HEADS, first + i < count
        acc = tl.load(partials + at * partials.shape[1], valid, 0.0)
        maximum = tl.load(stats + 2 * at, valid, LOWEST)
        loaded += ((acc, maximum, tl.load(stats + 2 * at + 1, valid, 0.0)),)
    return loaded


@triton.jit
def _merge(state: "Any", loaded: "Any") -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Merge the partials `loaded` into `state`, which has the form of one."""
    acc, old_max, total = state
    new_max = old_max
    for i in tl.static_range(MERGED):
        new_max = tl.maximum(new_max, loaded[i][1])
    share = tl.exp2(old_max - new_max)
    acc, total = acc * share, total * share
    for i in tl.static_range(MERGED):
        share = tl.exp2(loaded[i][1] - new_max)
        acc, total = acc + loaded[i][0] * share, total + loaded[i][2] * share
    return acc, new_max, total


@triton.jit
def store_and_merge_hopper(
    qkv: tl.tensor,
    cache: tl.tensor,
    rope: tl.tensor | None,
    position: tl.tensor,
    q_weight: tl.tensor | None,
    plan: tl.tensor,
    partials: tl.tensor,
    stats: tl.tensor,
    EPS: tl.constexpr,
    OFFSET: tl.constexpr,
    PAIRS: tl.constexpr,
    SCALE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    GATED: tl.constexpr,
    k_weight: tl.tensor | None,
    slot: tl.tensor,
    sinks: tl.tensor | None,
    out: tl.tensor,
    PDL: tl.constexpr,
) -> None:
    """One warp finishes one query head. The first of each group stores the key and the value."""
    HEADS: tl.constexpr = KV_HEADS * GROUP
    head, kv_head, d = tl.program_id(0), tl.program_id(0) // GROUP, tl.arange(0, DIM)[None, :]
    count = tl.load(plan + 6)
    entry = cache + (tl.load(slot).to(tl.int64) * KV_HEADS + kv_head) * (2 * DIM)
    q_rotation = _rotation(d, rope, position, q_weight, OFFSET, PAIRS)
    k_rotation = _rotation(d, rope, position, k_weight, OFFSET, PAIRS)
    if sinks is not None:
        sink = tl.load(sinks + head).to(tl.float32) * LOG2_E
    wait_for_inputs(PDL, EARLY=True)

    partials, stats = partials + head * DIM + d, stats + 2 * head
    loaded = _load_partials(partials, stats, 0, count, HEADS)
    tl.debug_barrier()  # Or the assembler would put those loads off until the heads have arrived.
    query, key = qkv + head * ((1 + GATED) * DIM), qkv + ((1 + GATED) * HEADS + kv_head) * DIM
    if GATED:
        gate = tl.load(query + DIM + d).to(tl.float32)
    v = tl.load(key + KV_HEADS * DIM + d)
    q, k = _load_rotated(query, d, q_rotation, EPS), _load_rotated(key, d, k_rotation, EPS)
    score = _cap(tl.sum(q.to(tl.float32) * k.to(tl.float32)) * SCALE, SOFTCAP)
    tl.store(entry + d, k, head % GROUP == 0)
    tl.store(entry + DIM + d, v, head % GROUP == 0)
    state = _merge((v.to(tl.float32), score, 1.0), loaded)
    for first in range(MERGED, count, MERGED):
        state = _merge(state, _load_partials(partials, stats, first, count, HEADS))
    acc, maximum, total = state
    if sinks is not None:
        total += tl.exp2(sink - maximum)
    if GATED:
        acc *= tl.sigmoid(gate)
    tl.store(out + head * DIM + d, acc * (1 / total))


def attend_one_token(
    gpu: DeviceInfo,
    qkv: Tensor,
    cache: Tensor,
    view: CacheView,
    positions: Tensor,
    params: AttentionParams,
) -> Tensor:
    """Launch both kernels. qkv_attention.py says which layers they can run."""
    rope, q_norm, k_norm, kind, scale, softcap, sinks = params
    spec, splits = view.spec, plan_sizes(gpu, view.spec, 1, 1, True).kv_splits
    heads, dim, group = spec.heads, spec.head_dim, spec.heads // spec.kv_heads
    partials, stats = (qkv.new_empty(splits, heads, n, dtype=torch.float32) for n in (dim, 2))
    q_weight, k_weight, eps, offset = (q_norm.weight, *k_norm) if q_norm and k_norm else (None,) * 4
    common = (
        *(qkv.contiguous(), cache, rope, positions, q_weight, view.plan, partials, stats),
        *(eps, offset, 0 if rope is None else rope.shape[1] // 2),
        *(scale / math.log(2), softcap / math.log(2), spec.kv_heads, group, dim, int(kind.gated)),
    )
    grid, out = (splits * spec.kv_heads,), qkv.new_empty(1, heads, dim)
    own = view.table, view.table.stride(0), max(power_of_two(group), 8)
    # Without a limit, the assembler aims for 128 registers and spills.
    gpu.launch(attend_earlier_keys_hopper, grid, *common, *own, num_warps=WARPS, maxnreg=255)
    sinks = None if sinks is None else sinks.contiguous()
    gpu.launch(
        store_and_merge_hopper, (heads,), *common, k_weight, view.slots, sinks, out, num_warps=1
    )
    return out
