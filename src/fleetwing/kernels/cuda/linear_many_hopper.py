"""The product for many tokens on Hopper, in Gluon, with scales, gate and residual fused in.

Programs stay, and take tile after tile. One warp has the copy engine fill a ring of buffers, and
the others multiply. Tokens and weights have one type: 16 bits, or fp8 with a scale for each row.
"""

from typing import Any

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from fleetwing.kernels.cuda.activation import activate
from fleetwing.kernels.cuda.card import Card, ceil_div, wait_for_inputs
from fleetwing.kernels.cuda.tiles import Tile

BAND = gl.constexpr(16)  # Tiles of tokens that meet the same weights while the L2 cache has them.
FETCH_REGISTERS = gl.constexpr(24)

# Buffers of tokens and of weights, and for each pair a barrier that it is full, and one for empty.
Ring = tuple[Any, Any, Any, Any]
Jobs = tuple[gl.tensor, gl.constexpr]  # The count of tokens, and of blocks of rows.


@gluon.jit
def _place(job: gl.tensor, jobs: "Jobs", TOKENS: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """A job's first token and its block of rows. The last tile overlaps the one before it, since
    the copy engine is slow to read beyond the end."""
    count, blocks = jobs
    band, within = job // (BAND * blocks), job % (BAND * blocks)
    height = gl.minimum(gl.cdiv(count, TOKENS) - band * BAND, BAND)
    start = gl.minimum((band * BAND + within % height) * TOKENS, count - TOKENS)
    return gl.maximum(start, 0), within // height


@gluon.jit
def _fetch_weights(
    ring: "Ring",
    weight: "Any",
    stage: gl.tensor,
    block: gl.tensor,
    first: gl.tensor,
    OUTPUTS: gl.constexpr,
    GATE: gl.constexpr,
) -> None:
    """In two halves: with a gate, the second holds the partners of the first."""
    values, weights, full, _ = ring
    HALF: gl.constexpr = weights.shape[1] // 2
    STAGES: gl.constexpr = weights.shape[0]
    BLOCK: gl.constexpr = weights.shape[2]
    halves = weights._reinterpret(weight.dtype, [2 * STAGES, HALF, BLOCK], weight.layout)
    mbarrier.expect(full.index(stage), (values.shape[1] + 2 * HALF) * 128)
    for half in gl.static_range(2):
        row = (2 * block + half) * HALF if GATE is None else block * HALF + half * OUTPUTS
        into = halves.index(2 * stage + half)
        tma.async_copy_global_to_shared(weight, [row, first], full.index(stage), into)


@gluon.jit
def _fetch(
    ring: "Ring",
    jobs: "Jobs",
    x: "Any",
    weight: "Any",
    TURNS: gl.constexpr,
    OUTPUTS: gl.constexpr,
    GATE: gl.constexpr,
) -> None:
    values, _, full, empty = ring
    STAGES: gl.constexpr = values.shape[0]
    TOKENS: gl.constexpr = values.shape[1]
    use = 0
    for job in range(gl.program_id(0), gl.cdiv(jobs[0], TOKENS) * jobs[1], gl.num_programs(0)):
        start, block = _place(job, jobs, TOKENS)
        for turn in range(TURNS):
            stage, first = use % STAGES, turn * values.shape[2]
            if use >= min(STAGES, TURNS):  # The first weights were sent for before tokens existed.
                mbarrier.wait(empty.index(stage), (use // STAGES & 1) ^ 1)
                _fetch_weights(ring, weight, stage, block, first, OUTPUTS, GATE)
            into = values.index(stage)
            tma.async_copy_global_to_shared(x, [start, first], full.index(stage), into)
            use += 1


@gluon.jit
def _multiply(ring: "Ring", use: gl.tensor, TURNS: gl.constexpr, layout: gl.constexpr) -> gl.tensor:
    values, weights, full, empty = ring
    STAGES: gl.constexpr = values.shape[0]
    TOKENS: gl.constexpr = values.shape[1]
    ROWS: gl.constexpr = weights.shape[1]
    total = gl.zeros([TOKENS, ROWS], gl.float32, layout)
    adding = hopper.warpgroup_mma_init(total)
    for turn in range(use, use + TURNS):
        stage = turn % STAGES
        mbarrier.wait(full.index(stage), turn // STAGES & 1)
        right = weights.index(stage).permute((1, 0))
        adding = hopper.warpgroup_mma(values.index(stage), right, adding, is_async=True)
        adding = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, deps=[adding]))
        gl.thread_barrier()
        mbarrier.arrive(empty.index((turn + STAGES - 1) % STAGES), pred=turn > use)
    total = hopper.warpgroup_mma_wait(0, deps=[adding])
    gl.thread_barrier()
    mbarrier.arrive(empty.index((use + TURNS - 1) % STAGES))
    return total


@gluon.jit
def _halves(y: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    return gl.split(gl.permute(gl.reshape(y, (y.shape[0], 2, y.shape[1] // 2)), (0, 2, 1)))


@gluon.jit
def _places(
    start: gl.tensor,
    first: gl.tensor,
    count: gl.tensor,
    OUTPUTS: gl.constexpr,
    TOKENS: gl.constexpr,
    WIDTH: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """Where WIDTH outputs of a tile go, laid out so that a thread has 16 bytes of them."""
    ACROSS: gl.constexpr = WIDTH // 8
    layout: gl.constexpr = gl.BlockedLayout(
        [1, 8], [32 // ACROSS, ACROSS], [gl.num_warps(), 1], [1, 0]
    )
    tokens = start + gl.arange(0, TOKENS, gl.SliceLayout(1, layout))[:, None]
    outputs = first + gl.arange(0, WIDTH, gl.SliceLayout(0, layout))[None, :]
    return tokens.to(gl.int64) * OUTPUTS + outputs, (tokens < count) & (outputs < OUTPUTS)


@gluon.jit
def _compute(
    ring: "Ring",
    jobs: "Jobs",
    x_scales: gl.tensor | None,
    scales: gl.tensor | None,
    bias: gl.tensor | None,
    residual: gl.tensor | None,
    out: gl.tensor,
    TURNS: gl.constexpr,
    OUTPUTS: gl.constexpr,
    GATE: gl.constexpr,
) -> None:
    TOKENS: gl.constexpr = ring[0].shape[1]
    ROWS: gl.constexpr = ring[1].shape[1]
    HALF: gl.constexpr = ROWS // 2
    PIECES: gl.constexpr = 2 if GATE is None else 1
    DEPTH: gl.constexpr = ring[0].shape[2] // 4
    product: gl.constexpr = gl.NVMMADistributedLayout(
        [3, 0], [gl.num_warps(), 1], [16, ROWS, DEPTH]
    )
    by_token: gl.constexpr = gl.SliceLayout(1, product)
    by_row: gl.constexpr = gl.SliceLayout(0, product)
    count, use = jobs[0], 0
    for job in range(gl.program_id(0), gl.cdiv(count, TOKENS) * jobs[1], gl.num_programs(0)):
        start, block = _place(job, jobs, TOKENS)
        # What the end needs is sent for now, since nothing would hide the wait then.
        i = gl.arange(0, ROWS, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
        if GATE is None:
            rows = gl.minimum(block * ROWS + i, OUTPUTS - 1)
        else:
            rows = gl.minimum(block * HALF + i % HALF, OUTPUTS - 1) + i // HALF * OUTPUTS
        if scales is not None:
            tokens = start + gl.arange(0, TOKENS, by_token)
            steps, x_steps = gl.load(scales + rows), gl.load(x_scales + tokens, tokens < count)
        olds: "Any" = ()  # noqa: UP037
        for piece in gl.static_range(PIECES if residual is not None else 0):
            first = (PIECES * block + piece) * HALF
            old, real = _places(start, first, count, OUTPUTS, TOKENS, HALF)
            olds += (gl.load(residual + old, real),)

        y = _multiply(ring, use, TURNS, product)
        use += TURNS
        if scales is not None:
            y = y * x_steps[:, None] * gl.convert_layout(steps, by_row)[None, :]
        if bias is not None:
            y += gl.convert_layout(gl.load(bias + rows), by_row).to(gl.float32)[None, :]
        left, right = _halves(y)
        pieces = (left, right) if GATE is None else (activate(left, GATE) * right,)
        for piece in gl.static_range(PIECES):
            first = (PIECES * block + piece) * HALF
            places, mask = _places(start, first, count, OUTPUTS, TOKENS, HALF)
            new = gl.convert_layout(pieces[piece].to(out.dtype.element_ty), places.type.layout)
            gl.store(out + places, new if residual is None else new + olds[piece], mask)


@gluon.jit(do_not_specialize=["count"])
def many_tokens_on_hopper(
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
    """`x` and `weight` are tensor descriptors, of blocks that are 128 bytes wide: a tile of tokens,
    and half a block of rows. The copy engine reads zeros beyond their ends."""
    TOKENS: gl.constexpr = x.block_shape[0]
    BLOCK: gl.constexpr = x.block_shape[1]
    ROWS: gl.constexpr = 2 * weight.block_shape[0]
    TURNS: gl.constexpr = (INPUTS + BLOCK - 1) // BLOCK
    WIDTH: gl.constexpr = ROWS if GATE is None else ROWS // 2
    ring = (
        gl.allocate_shared_memory(x.dtype, [STAGES, TOKENS, BLOCK], x.layout),
        gl.allocate_shared_memory(x.dtype, [STAGES, ROWS, BLOCK], x.layout),
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
    )
    for stage in gl.static_range(STAGES):
        mbarrier.init(ring[2].index(stage), count=1)
        mbarrier.init(ring[3].index(stage), count=1)
    hopper.fence_async_shared()
    jobs = count, (OUTPUTS + WIDTH - 1) // WIDTH
    _, block = _place(gl.program_id(0), jobs, TOKENS)
    for early in gl.static_range(min(STAGES, TURNS)):
        _fetch_weights(ring, weight, early, block, early * BLOCK, OUTPUTS, GATE)
    wait_for_inputs(PDL)
    gl.warp_specialize(
        [
            (_compute, (ring, jobs, x_scales, scales, bias, residual, out, TURNS, OUTPUTS, GATE)),
            (_fetch, (ring, jobs, x, weight, TURNS, OUTPUTS, GATE)),
        ],
        worker_num_warps=[1],
        worker_num_regs=[FETCH_REGISTERS],
    )


def launch_many(
    card: Card,
    tile: Tile,
    x: Tensor,
    x_scales: Tensor | None,
    weight: Tensor,
    scales: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    out: Tensor,
    gate: str | None,
) -> None:
    (count, inputs), outputs = x.shape, out.shape[1]
    layout = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=8 * x.itemsize)
    values = TensorDescriptor.from_tensor(x, [tile.tokens, tile.block], layout)
    weights = TensorDescriptor.from_tensor(weight, [tile.rows // 2, tile.block], layout)
    jobs = ceil_div(count, tile.tokens) * ceil_div(len(weight), tile.rows)
    card.launch(
        many_tokens_on_hopper,
        (min(jobs, card.multiprocessors),),
        *(values, x_scales, weights, scales, bias, residual, out),
        *(inputs, outputs, gate, count, tile.stages),
        num_warps=tile.warps,
        maxnreg=_registers(tile, residual is not None),
    )


def _registers(tile: Tile, residual: bool) -> int:
    """For each thread, on average; the warp that fetches counts as four. A program that took them
    all could not start while the kernel before it runs."""
    sums = tile.tokens * tile.rows // (32 * tile.warps)
    needed = 240 if sums > 64 else sums * (2 if residual else 1) + 72
    return 8 * ceil_div(needed * tile.warps + 4 * FETCH_REGISTERS.value, 8 * (tile.warps + 4))
