"""Dequantizing an int8 or FP8 cache for Hopper's prefill attention, in Gluon.

The producer warpgroup copies a block's codes and scales to a *stage* in shared memory, and converts
them from there into the 16-bit buffers that the consumers read. One block's copy overlaps the
conversion of the values or keys before it.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from fleetwing.kernels.cuda.gluon_names import thread_barrier

Stage = tuple[Any, Any]  # Codes as int32 [keys, dim / 4], and scales as float32 [keys].
CHUNK = gl.constexpr(8192)  # The codes that are in registers at a time: 64 for each thread.


@gluon.constexpr_function
def _dequant_ptx(int8: bool, bfloat16: bool) -> str:
    """PTX that multiplies the four codes in $2 by the scale $3, and rounds them to $0 and $1."""
    if int8:  # 0x4B000000 is 2 ** 23, where the lowest bit is worth 1.
        steps = "xor.b32 a, $2, 0x80808080;" + "".join(
            f"prmt.b32 x{i}, a, 0x4B000000, 0x744{i}; sub.f32 x{i}, x{i}, 0f4B000080;"
            for i in range(4)
        )
    else:
        steps = """mov.b32 {h0, h2}, $2; cvt.rn.f16x2.e4m3x2 a, h0; cvt.rn.f16x2.e4m3x2 b, h2;
            mov.b32 {h0, h1}, a; mov.b32 {h2, h3}, b;"""
        steps += "".join(f"cvt.f32.f16 x{i}, h{i};" for i in range(4))
    steps += "".join(f"mul.f32 x{i}, x{i}, $3;" for i in range(4))
    pack = f"cvt.rn.{'bf16x2' if bfloat16 else 'f16x2'}.f32"
    steps += f"{pack} $0, x1, x0; {pack} $1, x3, x2;"
    return "{ .reg .b32 a, b, x<4>; .reg .b16 h<4>; " + steps + " }"


@gluon.constexpr_function
def _copying(dim: int) -> gl.BlockedLayout:
    """How threads share the copy of a stage's codes."""
    lanes = min(dim // 16, 8)
    return gl.BlockedLayout([1, 4], [32 // lanes, lanes], [4, 1], [1, 0])


@gluon.jit
def make_stage(BLOCK: gl.constexpr, DIM: gl.constexpr) -> "Stage":
    swizzled: gl.constexpr = gl.NVMMASharedLayout(min(DIM, 128), 32)
    return (
        gl.allocate_shared_memory(gl.int32, [BLOCK, DIM // 4], swizzled),
        gl.allocate_shared_memory(gl.float32, [BLOCK], gl.SwizzledSharedLayout(1, 1, 1, [0])),
    )


@gluon.jit
def load_slots(
    slots: gl.tensor,
    start: gl.tensor,
    end: gl.tensor,
    BLOCK: gl.constexpr,
    DIM: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """A block's slots, or -1 past the end: as the copies of codes need them, and of scales."""
    for_codes = start + gl.arange(0, BLOCK, gl.SliceLayout(1, _copying(DIM)))
    for_scales = start + gl.arange(0, BLOCK, gl.BlockedLayout([1], [32], [4], [0]))
    return (
        gl.load(slots + for_codes, for_codes < end, -1),
        gl.load(slots + for_scales, for_scales < end, -1),
    )


@gluon.jit
def fetch(
    stage: "Stage",
    cache: gl.tensor,
    scales: gl.tensor,
    slots: "tuple[gl.tensor, gl.tensor]",
    entry: gl.tensor,
    ENTRIES: gl.constexpr,
) -> None:
    """Start copying number `entry` of the ENTRIES keys and values in each slot."""
    WORDS: gl.constexpr = stage[0].shape[1]
    words = cache.to(gl.pointer_type(gl.int32)) + entry * WORDS
    words += gl.arange(0, WORDS, gl.SliceLayout(0, _copying(4 * WORDS)))[None, :]
    words += slots[0].to(gl.int64)[:, None] * (ENTRIES * WORDS)
    valid = (slots[0] >= 0)[:, None]
    async_copy.async_copy_global_to_shared(stage[0], words, valid, cache_modifier=".cg")
    own = scales + entry + slots[1].to(gl.int64) * ENTRIES
    async_copy.async_copy_global_to_shared(stage[1], own, slots[1] >= 0)
    async_copy.commit_group()


@gluon.jit
def convert(ring: "Any", use: gl.tensor, stage: "Stage", INT8: gl.constexpr) -> None:
    """Fill the ring's buffer number `use` from the older of the two stages in flight."""
    buffers, full, empty = ring
    COUNT: gl.constexpr = buffers.shape[0]
    BLOCK: gl.constexpr = buffers.shape[1]
    DIM: gl.constexpr = buffers.shape[2]
    ROWS: gl.constexpr = CHUNK // DIM
    # A thread keeps to one row, and so to one scale. The swizzle spreads rows over the banks.
    layout: gl.constexpr = gl.BlockedLayout([1, 4], [32, 1], [ROWS // 32, 128 // ROWS], [0, 1])
    pairs = buffers.index(use % COUNT)._reinterpret(
        gl.int32, [BLOCK, DIM // 2], gl.NVMMASharedLayout(128, 32)
    )
    async_copy.wait_group(1)
    mbarrier.wait(empty.index(use % COUNT), (use // COUNT & 1) ^ 1)
    thread_barrier()
    for i in gl.static_range(BLOCK // ROWS):
        codes = stage[0].slice(i * ROWS, ROWS).load(layout)
        scales = stage[1].slice(i * ROWS, ROWS).load(gl.SliceLayout(1, layout))
        low, high = gl.inline_asm_elementwise(
            _dequant_ptx(INT8, buffers.dtype == gl.bfloat16),
            "=r,=r,r,f",
            [codes, scales[:, None]],
            (gl.int32, gl.int32),
            is_pure=True,
            pack=1,
        )
        pairs.slice(i * ROWS, ROWS).store(gl.join(low, high).reshape(ROWS, DIM // 2))
    hopper.fence_async_shared()
    thread_barrier()
    mbarrier.arrive(full.index(use % COUNT), count=128)
