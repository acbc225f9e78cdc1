"""Large-batch GEMM for block fp8 on Hopper, in Gluon.

Weights have a scale for each 128 x 128 block, and activations one for each token and 128 inputs.
The tensor cores therefore sum only 128 inputs at a time, and each partial sum is scaled and added
in float32. Two consumers take 64 tokens each, so that one multiplies while the other adds. The
producer and its ring of buffers are those of large_batch_hopper.py.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from fleetwing.kernels.cuda.activation import activate
from fleetwing.kernels.cuda.gemm.tma_ring import (
    FETCH_REGISTERS,
    Jobs,
    Ring,
    locate,
    output_offsets,
    produce,
    start_ring,
)
from fleetwing.kernels.cuda.gluon_names import thread_barrier

TOKENS = gl.constexpr(64)  # For each consumer.


@gluon.jit
def _block_product(left: "Any", right: "Any", like: gl.tensor) -> gl.tensor:
    """left @ right.T, from shared memory."""
    product = hopper.warpgroup_mma(left, right.permute((1, 0)), like, use_acc=False, is_async=True)
    return hopper.warpgroup_mma_wait(0, deps=[product])


@gluon.jit
def _load_scales(starts: "Any", step: gl.tensor) -> "Any":
    return gl.load(starts[0] + step), gl.load(starts[1] + step), gl.load(starts[2] + step)


@gluon.jit
def _multiply(
    ring: "Ring",
    use: gl.tensor,
    scales: "Any",
    STEPS: gl.constexpr,
    CONSUMER: gl.constexpr,
    layout: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """One tile's K loop -> its left and right columns, each [TOKENS, ROWS / 2] in float32.

    `scales` points to the first scale of each token, of the left block and of the right block.
    """
    values, weights, full, empty = ring
    STAGES: gl.constexpr = weights.shape[0]
    HALF: gl.constexpr = weights.shape[1] // 2
    halves = weights._reinterpret(weights.dtype, [2 * STAGES, HALF, 128], weights.layout)
    left, right = (
        gl.zeros([TOKENS, HALF], gl.float32, layout),
        gl.zeros([TOKENS, HALF], gl.float32, layout),
    )
    part = gl.zeros_like(left)
    prefetched = _load_scales(scales, 0)
    for step in range(STEPS):
        stage = (use + step) % STAGES
        left_scales, right_scales = prefetched[0] * prefetched[1], prefetched[0] * prefetched[2]
        prefetched = _load_scales(scales, gl.minimum(step + 1, STEPS - 1))
        mbarrier.wait(full.index(stage), (use + step) // STAGES & 1)
        tokens = values.index(stage).slice(CONSUMER * TOKENS, TOKENS)
        part = _block_product(tokens, halves.index(2 * stage), part)
        left = gl.fma(part, left_scales[:, None], left)
        part = _block_product(tokens, halves.index(2 * stage + 1), part)
        thread_barrier()
        mbarrier.arrive(empty.index(stage))
        right = gl.fma(part, right_scales[:, None], right)
    return left, right


@gluon.jit
def _consume(
    ring: "Ring",
    jobs: "Jobs",
    operands: "Any",
    bias: gl.tensor | None,
    residual: gl.tensor | None,
    STEPS: gl.constexpr,
    OUTPUTS: gl.constexpr,
    GATE: gl.constexpr,
    CONSUMER: gl.constexpr,
) -> None:
    """Multiply this consumer's tokens of each of the program's tiles, and run the epilogue."""
    x_scales, scales, out = operands
    HALF: gl.constexpr = ring[1].shape[1] // 2
    HALVES: gl.constexpr = 2 if GATE is None else 1
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, HALF, 32])
    count, use = jobs[0], 0
    for job in range(gl.program_id(0), gl.cdiv(count, 2 * TOKENS) * jobs[1], gl.num_programs(0)):
        start, block = locate(job, jobs, 2 * TOKENS)
        start += CONSUMER * TOKENS
        tokens = gl.minimum(start + gl.arange(0, TOKENS, gl.SliceLayout(1, layout)), count - 1)
        first = HALVES * block * HALF
        second = gl.minimum(first + HALF, OUTPUTS - 1) if GATE is None else first + OUTPUTS
        starts = x_scales + tokens * STEPS, scales + first * STEPS, scales + second * STEPS
        left, right = _multiply(ring, use, starts, STEPS, CONSUMER, layout)
        use += STEPS

        residuals: "Any" = ()  # noqa: UP037
        for half in gl.static_range(HALVES if residual is not None else 0):
            old, valid = output_offsets(start, first + half * HALF, count, OUTPUTS, TOKENS, HALF)
            residuals += (gl.load(residual + old, valid),)
        if bias is not None:
            i = gl.arange(0, HALF, gl.SliceLayout(0, layout))
            last: gl.constexpr = 2 // HALVES * OUTPUTS - 1
            left += gl.load(bias + gl.minimum(first + i, last)).to(gl.float32)[None, :]
            right += gl.load(bias + gl.minimum(second + i, last)).to(gl.float32)[None, :]
        halves = (left, right) if GATE is None else (activate(left, GATE) * right,)
        for half in gl.static_range(HALVES):
            offsets, mask = output_offsets(start, first + half * HALF, count, OUTPUTS, TOKENS, HALF)
            new = gl.convert_layout(halves[half].to(out.dtype.element_ty), offsets.type.layout)
            gl.store(out + offsets, new if residual is None else new + residuals[half], mask)


@gluon.jit(do_not_specialize=["count"])
def block_fp8_gemm_hopper(
    x: "Any",
    x_scales: gl.tensor,
    weight: "Any",
    scales: gl.tensor,
    bias: gl.tensor | None,
    residual: gl.tensor | None,
    out: gl.tensor,
    INPUTS: gl.constexpr,
    OUTPUTS: gl.constexpr,
    GATE: gl.constexpr,
    count: int,
    STAGES: gl.constexpr,
    REGISTERS: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    """As `large_batch_gemm_hopper`. `x_scales` and `scales` are [tokens or rows, INPUTS / 128].

    REGISTERS is the limit of a consumer's thread.
    """
    STEPS: gl.constexpr = INPUTS // 128
    WIDTH: gl.constexpr = weight.block_shape[0] * (2 if GATE is None else 1)
    jobs = count, (OUTPUTS + WIDTH - 1) // WIDTH
    ring = start_ring(x, weight, jobs, STEPS, OUTPUTS, GATE, STAGES, 2, PDL)
    operands = x_scales, scales, out
    gl.warp_specialize(
        [
            (_consume, (ring, jobs, operands, bias, residual, STEPS, OUTPUTS, GATE, 0)),
            (_consume, (ring, jobs, operands, bias, residual, STEPS, OUTPUTS, GATE, 1)),
            (produce, (ring, jobs, x, weight, STEPS, OUTPUTS, GATE)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[REGISTERS, FETCH_REGISTERS],
    )
