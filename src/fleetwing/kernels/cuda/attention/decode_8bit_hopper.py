"""The inner loop of Hopper's decode attention for an int8 or FP8 cache, in Gluon.

Codes become float16 in registers whatever the model's dtype, since that takes a third of the
instructions that bfloat16 does. They stay unscaled, and so exact: a key's scale multiplies its
score, and a value's scale its probability. Queries and probabilities are brought into float16's
range by powers of two.

Codes are loaded in pairs, because `ldmatrix` transposes 16-bit elements only. A head's even and odd
elements therefore go through separate MMAs.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from fleetwing.kernels.cuda.attention.online_softmax import LOWEST
from fleetwing.kernels.cuda.gluon_names import thread_barrier

MMA = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [1, 1], [16, 8]))
LEFT = gl.constexpr(gl.DotOperandLayout(0, MMA.value, 2))
RIGHT = gl.constexpr(gl.DotOperandLayout(1, MMA.value, 2))
BY_LANE = gl.constexpr(gl.BlockedLayout([1], [32], [1], [0]))
HEADROOM = gl.constexpr(14)  # The largest query or probability is near 2 ** HEADROOM.


@gluon.constexpr_function
def _widen_ptx(int8: bool) -> str:
    """PTX that converts the four codes in $2 to float16: the even ones to $0, the odd to $1."""
    if int8:  # 0x6400 is 1,024, where the lowest bit is worth 1. 0x6480 is 1,024 + 128.
        return """{ .reg .b32 a, b; xor.b32 a, $2, 0x80808080; mov.b32 b, 0x64806480;
            prmt.b32 $0, a, 0x64, 0x4240; prmt.b32 $1, a, 0x64, 0x4341;
            sub.rn.f16x2 $0, $0, b; sub.rn.f16x2 $1, $1, b; }"""
    return """{ .reg .b32 a; .reg .b16 even, odd; prmt.b32 a, $2, 0, 0x3120; mov.b32 {even, odd}, a;
        cvt.rn.f16x2.e4m3x2 $0, even; cvt.rn.f16x2.e4m3x2 $1, odd; }"""


@gluon.jit
def _load_codes(pairs: "Any", INT8: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """Pairs of codes in shared memory -> their first and their second codes, as left operands."""
    return gl.inline_asm_elementwise(
        _widen_ptx(INT8), "=r,=r,r", [pairs.load(LEFT)], (gl.float16, gl.float16), True, pack=2
    )


@gluon.jit
def _load_queries(
    q: gl.tensor, GROUP: gl.constexpr, ROWS: gl.constexpr, DIM: gl.constexpr
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """-> (even elements, odd elements) as [DIM / 2, ROWS] in float16, and each row's factor."""
    rows = gl.arange(0, ROWS, gl.SliceLayout(0, RIGHT))[None, :]
    ptrs = q + rows * DIM + 2 * gl.arange(0, DIM // 2, gl.SliceLayout(1, RIGHT))[:, None]
    even = gl.load(ptrs, rows < GROUP, 0.0).to(gl.float32)
    odd = gl.load(ptrs + 1, rows < GROUP, 0.0).to(gl.float32)
    largest = gl.max(gl.maximum(gl.abs(even), gl.abs(odd)), 0)
    exponent = gl.maximum((largest.to(gl.int32, bitcast=True) >> 23) - HEADROOM, 1)
    factor = (exponent << 23).to(gl.float32, bitcast=True)
    inverse = ((254 - exponent) << 23).to(gl.float32, bitcast=True)[None, :]
    factor = gl.convert_layout(factor, gl.SliceLayout(0, MMA))
    return (even * inverse).to(gl.float16), (odd * inverse).to(gl.float16), factor


@gluon.jit
def _load_slots(
    slots: gl.tensor, start: gl.tensor, end: gl.tensor, BLOCK: gl.constexpr, LAYOUT: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """A block's slots, or -1 past the end: as the copies of codes need them, and of scales."""
    for_codes = start + gl.arange(0, BLOCK, gl.SliceLayout(1, LAYOUT))
    for_scales = start + gl.arange(0, BLOCK, BY_LANE)
    return (
        gl.load(slots + for_codes, for_codes < end, -1),
        gl.load(slots + for_scales, for_scales < end, -1),
    )


@gluon.jit
def _fetch(
    buffers: "tuple[Any, Any, Any]",
    stage: gl.tensor,
    sources: "tuple[gl.tensor, gl.tensor]",
    slots: "tuple[gl.tensor, gl.tensor]",
    KV_HEADS: gl.constexpr,
    LAYOUT: gl.constexpr,
) -> None:
    """Start copying a block's keys, values and scales. Rows past the end get zeros."""
    PAIRS: gl.constexpr = buffers[0].shape[2]
    valid = (slots[0] >= 0)[:, None]
    ptrs = sources[0] + slots[0].to(gl.int64)[:, None] * (2 * KV_HEADS * PAIRS)
    ptrs += gl.arange(0, PAIRS, gl.SliceLayout(0, LAYOUT))[None, :]
    for i in gl.static_range(2):
        async_copy.async_copy_global_to_shared(
            buffers[i].index(stage), ptrs + i * PAIRS, valid, cache_modifier=".cg"
        )
    scales = sources[1] + slots[1].to(gl.int64) * KV_HEADS
    async_copy.async_copy_global_to_shared(buffers[2].index(stage), scales, slots[1] >= 0)
    async_copy.commit_group()


@gluon.jit
def online_softmax_8bit(
    q: gl.tensor,
    cache: gl.tensor,
    scales: gl.tensor,
    kv_head: gl.tensor,
    slots: gl.tensor,
    first: gl.tensor,
    end: gl.tensor,
    SCALE: gl.constexpr,
    KV_HEADS: gl.constexpr,
    GROUP: gl.constexpr,
    ROWS: gl.constexpr,
    DIM: gl.constexpr,
    BLOCK: gl.constexpr,
    STAGES: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """Attend over keys [first, end) with the GROUP queries at `q` -> ([DIM, ROWS], base-2 LSE)."""
    INT8: gl.constexpr = cache.dtype.element_ty == gl.int8
    LANES: gl.constexpr = min(DIM // 16, 8)
    COPYING: gl.constexpr = gl.BlockedLayout([1, 8], [32 // LANES, LANES], [1, 1], [1, 0])
    swizzled: gl.constexpr = gl.NVMMASharedLayout(16 * LANES, 16)
    keys = gl.allocate_shared_memory(gl.int16, [STAGES, BLOCK, DIM // 2], swizzled)
    values = gl.allocate_shared_memory(gl.int16, [STAGES, BLOCK, DIM // 2], swizzled)
    # A key's scale and its value's are one 64-bit element.
    both = gl.allocate_shared_memory(
        gl.int64, [STAGES, BLOCK], gl.SwizzledSharedLayout(1, 1, 1, [0])
    )
    buffers = keys, values, both
    sources = (
        cache.to(gl.pointer_type(gl.int16)) + kv_head * DIM,
        scales.to(gl.pointer_type(gl.int64)) + kv_head,
    )
    prefetched = _load_slots(slots, first, end, BLOCK, COPYING)
    for stage in gl.static_range(STAGES - 1):
        own, prefetched = (
            prefetched,
            _load_slots(slots, first + (stage + 1) * BLOCK, end, BLOCK, COPYING),
        )
        _fetch(buffers, stage, sources, own, KV_HEADS, COPYING)
    q_even, q_odd, q_factor = _load_queries(q, GROUP, ROWS, DIM)
    q_factor *= SCALE

    acc_even = gl.zeros([DIM // 2, ROWS], gl.float32, MMA)
    acc_odd = gl.zeros_like(acc_even)
    row_max = gl.full([ROWS], LOWEST, gl.float32, gl.SliceLayout(0, MMA))
    row_sums = gl.zeros([BLOCK, ROWS], gl.float32, MMA)
    for step in range(gl.cdiv(end - first, BLOCK)):
        start = first + step * BLOCK
        _fetch(buffers, (step + STAGES - 1) % STAGES, sources, prefetched, KV_HEADS, COPYING)
        prefetched = _load_slots(slots, start + STAGES * BLOCK, end, BLOCK, COPYING)
        async_copy.wait_group(STAGES - 1)
        thread_barrier()
        bits = both.index(step % STAGES).load(gl.SliceLayout(1, MMA))
        k_scales, v_bits = bits.to(gl.int32).to(gl.float32, bitcast=True), (bits >> 32).to(gl.int32)
        even, odd = _load_codes(keys.index(step % STAGES), INT8)
        scores = mma_v2(odd, q_odd, mma_v2(even, q_even, gl.zeros_like(row_sums)))
        scores *= k_scales[:, None] * q_factor[None, :]
        valid = start + gl.arange(0, BLOCK, gl.SliceLayout(1, MMA)) < end
        scores = gl.where(valid[:, None], scores, float("-inf"))
        # Any number can be subtracted from a row's scores. This one bounds probability * scale.
        v_log = v_bits.to(gl.float32) * 2.0**-23 - (127 + HEADROOM)
        # Without a floor, the probabilities of all-zero values could sum to inf.
        v_log = gl.maximum(v_log, -64.0)
        new_max = gl.maximum(row_max, gl.max(scores + v_log[:, None], 0))
        probs, rescale = gl.exp2(scores - new_max[None, :]), gl.exp2(row_max - new_max)[None, :]
        row_max, row_sums = new_max, row_sums * rescale + probs
        probs *= v_bits.to(gl.float32, bitcast=True)[:, None]
        weights = gl.convert_layout(probs.to(gl.float16), RIGHT)
        even, odd = _load_codes(values.index(step % STAGES).permute((1, 0)), INT8)
        acc_even = mma_v2(even, weights, acc_even * rescale)
        acc_odd = mma_v2(odd, weights, acc_odd * rescale)
        thread_barrier()
    async_copy.wait_group(0)
    row_sum = gl.sum(row_sums, 0)
    inverse = (1 / row_sum)[None, :]
    result = gl.join(acc_even * inverse, acc_odd * inverse).permute(0, 2, 1).reshape(DIM, ROWS)
    return result, row_max + gl.log2(row_sum)
