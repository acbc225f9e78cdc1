"""Large-batch GEMM for Hopper, in Gluon, with scales, bias, gate and residual fused in.

The kernel is persistent and warp-specialized: a producer warp fills a ring of shared-memory buffers
by TMA, and the other warps multiply. Activations and weights have the same type: 16 bits, or fp8
with a scale for each row.
"""

from typing import Any

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from fleetwing.kernels.cuda.activation import activate
from fleetwing.kernels.cuda.device_info import DeviceInfo, ceil_div
from fleetwing.kernels.cuda.gemm.block_fp8_hopper import block_fp8_gemm_hopper
from fleetwing.kernels.cuda.gemm.tma_ring import (
    FETCH_REGISTERS,
    Jobs,
    Ring,
    locate,
    output_offsets,
    produce,
    start_ring,
    storing_layout,
)
from fleetwing.kernels.cuda.gluon_names import thread_barrier
from fleetwing.kernels.cuda.tile import Tile


@gluon.constexpr_function
def _mma_layout(warps: int, columns: int, block: int) -> Any:
    return gl.NVMMADistributedLayout([3, 0], [warps, 1], [16, columns, block // 4])


@gluon.jit
def _multiply(ring: "Ring", use: gl.tensor, STEPS: gl.constexpr, layout: gl.constexpr) -> gl.tensor:
    """One tile's K loop -> [TOKENS, ROWS] in float32. A stage is released once its MMA is done.

    A tile with too few warps for its tokens has the weights as its left operand: an MMA with only
    64 columns would wait for shared memory.
    """
    values, weights, full, empty = ring
    STAGES: gl.constexpr = values.shape[0]
    TOKENS: gl.constexpr = values.shape[1]
    ROWS: gl.constexpr = weights.shape[1]
    SWAP: gl.constexpr = 16 * gl.num_warps() < TOKENS
    if SWAP:
        swapped: gl.constexpr = _mma_layout(gl.num_warps(), TOKENS, values.shape[2])
        acc = gl.zeros([ROWS, TOKENS], gl.float32, swapped)
    else:
        acc = gl.zeros([TOKENS, ROWS], gl.float32, layout)
    adding = hopper.warpgroup_mma_init(acc)
    for step in range(use, use + STEPS):
        stage = step % STAGES
        mbarrier.wait(full.index(stage), step // STAGES & 1)
        left, right = values.index(stage), weights.index(stage)
        if SWAP:
            left, right = right, left
        adding = hopper.warpgroup_mma(left, right.permute((1, 0)), adding, is_async=True)
        adding = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, deps=[adding]))
        thread_barrier()
        mbarrier.arrive(empty.index((step + STAGES - 1) % STAGES), pred=step > use)
    acc = hopper.warpgroup_mma_wait(0, deps=[adding])
    thread_barrier()
    mbarrier.arrive(empty.index((use + STEPS - 1) % STAGES))
    if SWAP:
        acc = gl.convert_layout(gl.permute(acc, (1, 0)), layout)
    return acc


@gluon.jit
def _halves(y: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """Split `y` into its left and right columns."""
    return gl.split(gl.permute(gl.reshape(y, (y.shape[0], 2, y.shape[1] // 2)), (0, 2, 1)))


@gluon.jit
def _compute(
    ring: "Ring",
    jobs: "Jobs",
    x_scales: gl.tensor | None,
    scales: gl.tensor | None,
    bias: gl.tensor | None,
    residual: gl.tensor | None,
    out: gl.tensor,
    STEPS: gl.constexpr,
    OUTPUTS: gl.constexpr,
    GATE: gl.constexpr,
) -> None:
    """The consumer: multiply each of this program's tiles, and run its epilogue."""
    TOKENS: gl.constexpr = ring[0].shape[1]
    ROWS: gl.constexpr = ring[1].shape[1]
    HALF: gl.constexpr = ROWS // 2
    HALVES: gl.constexpr = 2 if GATE is None else 1
    WARPS: gl.constexpr = gl.num_warps()
    layout: gl.constexpr = (  # Sums that are transposed anyway go straight to the stores' layout.
        storing_layout(HALF, WARPS)
        if 16 * WARPS < TOKENS
        else _mma_layout(WARPS, ROWS, ring[0].shape[2])
    )
    by_token: gl.constexpr = gl.SliceLayout(1, layout)
    by_row: gl.constexpr = gl.SliceLayout(0, layout)
    count, use = jobs[0], 0
    for job in range(gl.program_id(0), gl.cdiv(count, TOKENS) * jobs[1], gl.num_programs(0)):
        start, block = locate(job, jobs, TOKENS)
        # Load the epilogue's operands now, so that the K loop hides their latency.
        i = gl.arange(0, ROWS, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
        if GATE is None:
            rows = gl.minimum(block * ROWS + i, OUTPUTS - 1)
        else:
            rows = gl.minimum(block * HALF + i % HALF, OUTPUTS - 1) + i // HALF * OUTPUTS
        if scales is not None:
            tokens = start + gl.arange(0, TOKENS, by_token)
            row_scales, token_scales = (
                gl.load(scales + rows),
                gl.load(x_scales + tokens, tokens < count),
            )
        residuals: "Any" = ()  # noqa: UP037
        for half in gl.static_range(HALVES if residual is not None else 0):
            first = (HALVES * block + half) * HALF
            old, valid = output_offsets(start, first, count, OUTPUTS, TOKENS, HALF)
            residuals += (gl.load(residual + old, valid),)

        y = _multiply(ring, use, STEPS, layout)
        use += STEPS
        if scales is not None:
            y = y * gl.convert_layout(row_scales, by_row)[None, :] * token_scales[:, None]
        if bias is not None:
            y += gl.convert_layout(gl.load(bias + rows), by_row).to(gl.float32)[None, :]
        left, right = _halves(y)
        halves = (left, right) if GATE is None else (activate(left, GATE) * right,)
        for half in gl.static_range(HALVES):
            first = (HALVES * block + half) * HALF
            offsets, mask = output_offsets(start, first, count, OUTPUTS, TOKENS, HALF)
            new = gl.convert_layout(halves[half].to(out.dtype.element_ty), offsets.type.layout)
            gl.store(out + offsets, new if residual is None else new + residuals[half], mask)


@gluon.jit(do_not_specialize=["count"])
def large_batch_gemm_hopper(
    x: "Any",
    x_scales: gl.tensor | None,
    weight: "Any",
    scales: gl.tensor | None,
    bias: gl.tensor | None,
    residual: gl.tensor | None,
    out: gl.tensor,
    INPUTS: gl.constexpr,
    OUTPUTS: gl.constexpr,
    GATE: gl.constexpr,
    count: int,
    STAGES: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    """Each program computes [TOKENS, ROWS] tiles in turn, until none is left.

    `x` and `weight` are TMA descriptors whose blocks are 128 bytes wide: a tile of tokens, and half
    a block of rows. TMA reads zeros out of bounds.
    """
    BLOCK: gl.constexpr = x.block_shape[1]
    ROWS: gl.constexpr = 2 * weight.block_shape[0]
    STEPS: gl.constexpr = (INPUTS + BLOCK - 1) // BLOCK
    WIDTH: gl.constexpr = ROWS if GATE is None else ROWS // 2
    jobs = count, (OUTPUTS + WIDTH - 1) // WIDTH
    ring = start_ring(x, weight, jobs, STEPS, OUTPUTS, GATE, STAGES, 1, PDL)
    gl.warp_specialize(
        [
            (_compute, (ring, jobs, x_scales, scales, bias, residual, out, STEPS, OUTPUTS, GATE)),
            (produce, (ring, jobs, x, weight, STEPS, OUTPUTS, GATE)),
        ],
        worker_num_warps=[1],
        worker_num_regs=[FETCH_REGISTERS],
    )


def launch_large_batch(
    gpu: DeviceInfo,
    tile: Tile,
    x: Tensor,
    x_scales: Tensor | None,
    weight: Tensor,
    scales: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    out: Tensor,
    gate: str | None,
    **options: Any,
) -> None:
    """Build the TMA descriptors, and launch at most one program for each SM."""
    (count, inputs), outputs = x.shape, out.shape[1]
    layout = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=8 * x.itemsize)
    values = TensorDescriptor.from_tensor(x, [tile.tokens, tile.block], layout)
    weights = TensorDescriptor.from_tensor(weight, [tile.rows // 2, tile.block], layout)
    jobs = ceil_div(count, tile.tokens) * ceil_div(len(weight), tile.rows)
    # Even waves leave each program more of the memory's bandwidth than a full and a short one.
    grid = (ceil_div(jobs, ceil_div(jobs, gpu.multiprocessors)),)
    args = (values, x_scales, weights, scales, bias, residual, out)
    sizes = (inputs, outputs, gate, count, tile.stages)
    own, average = _registers(tile, residual is not None)
    if tile.fp8 == "group":
        options |= {"num_warps": 4, "maxnreg": average}
        gpu.launch(block_fp8_gemm_hopper, grid, *args, *sizes, own, **options)
    else:
        options |= {"num_warps": tile.warps, "maxnreg": average}
        gpu.launch(large_batch_gemm_hopper, grid, *args, *sizes, **options)


def _registers(tile: Tile, residual: bool) -> tuple[int, int]:
    """The register limit of a consumer's thread, and the average over all threads.

    The producer warp counts as four warps. A program that took all of an SM's registers could not
    start while the previous kernel runs.
    """
    sums = tile.tokens * tile.rows // (32 * tile.warps)
    needed = 240 if sums > 64 else sums * (2 if residual or tile.fp8 == "group" else 1) + 72
    total = needed * tile.warps + 4 * FETCH_REGISTERS.value
    # ptxas wants an MMA's operands to fit into the average too.
    return needed, max(8 * ceil_div(total, 8 * (tile.warps + 4)), sums + 32)
