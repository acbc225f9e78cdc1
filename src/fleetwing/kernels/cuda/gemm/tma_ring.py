"""What the persistent GEMMs for Hopper share: the order of tiles, and the producer warp.

The producer fills a ring of shared-memory buffers by TMA. A *job* is one tile of the output.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from fleetwing.kernels.cuda.device_info import wait_for_inputs

BAND = gl.constexpr(16)  # Token tiles that use a block of weights in a row, while L2 holds it.
FETCH_REGISTERS = gl.constexpr(24)

# Activation buffers, weight buffers, and a "full" and an "empty" mbarrier for each stage.
Ring = tuple[Any, Any, Any, Any]
Jobs = tuple[gl.tensor, gl.constexpr]  # The token count, and the count of row blocks.


@gluon.jit
def locate(job: gl.tensor, jobs: "Jobs", TOKENS: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """A job's first token and its block of weight rows.

    The last tile overlaps the one before it, because TMA is slow to read out of bounds.
    """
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
    """Start a stage's copy of weights, in two halves. With a GATE: gate rows, then up rows."""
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
def produce(
    ring: "Ring",
    jobs: "Jobs",
    x: "Any",
    weight: "Any",
    STEPS: gl.constexpr,
    OUTPUTS: gl.constexpr,
    GATE: gl.constexpr,
) -> None:
    """The producer: copy each job's activations and weights, one K block to a stage."""
    values, _, full, empty = ring
    STAGES: gl.constexpr = values.shape[0]
    TOKENS: gl.constexpr = values.shape[1]
    use = 0
    for job in range(gl.program_id(0), gl.cdiv(jobs[0], TOKENS) * jobs[1], gl.num_programs(0)):
        start, block = locate(job, jobs, TOKENS)
        for step in range(STEPS):
            stage, first = use % STAGES, step * values.shape[2]
            if use >= min(STAGES, STEPS):  # The first weights were requested before the PDL wait.
                mbarrier.wait(empty.index(stage), (use // STAGES & 1) ^ 1)
                _fetch_weights(ring, weight, stage, block, first, OUTPUTS, GATE)
            into = values.index(stage)
            tma.async_copy_global_to_shared(x, [start, first], full.index(stage), into)
            use += 1


@gluon.jit
def start_ring(
    x: "Any",
    weight: "Any",
    jobs: "Jobs",
    STEPS: gl.constexpr,
    OUTPUTS: gl.constexpr,
    GATE: gl.constexpr,
    STAGES: gl.constexpr,
    CONSUMERS: gl.constexpr,
    PDL: gl.constexpr,
) -> "Ring":
    """Allocate the ring, request the first weights, and wait for the previous kernel."""
    TOKENS: gl.constexpr = x.block_shape[0]
    BLOCK: gl.constexpr = x.block_shape[1]
    ROWS: gl.constexpr = 2 * weight.block_shape[0]
    ring = (
        gl.allocate_shared_memory(x.dtype, [STAGES, TOKENS, BLOCK], x.layout),
        gl.allocate_shared_memory(x.dtype, [STAGES, ROWS, BLOCK], x.layout),
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
    )
    for stage in gl.static_range(STAGES):
        mbarrier.init(ring[2].index(stage), count=1)
        mbarrier.init(ring[3].index(stage), count=CONSUMERS)
    hopper.fence_async_shared()
    _, block = locate(gl.program_id(0), jobs, TOKENS)
    for early in gl.static_range(min(STAGES, STEPS)):
        _fetch_weights(ring, weight, early, block, early * BLOCK, OUTPUTS, GATE)
    wait_for_inputs(PDL)
    return ring


@gluon.constexpr_function
def storing_layout(width: int, warps: int) -> Any:
    """The layout in which each thread stores 8 adjacent outputs, of `width` for each token."""
    return gl.BlockedLayout([1, 8], [256 // width, width // 8], [warps, 1], [1, 0])


@gluon.jit
def output_offsets(
    start: gl.tensor,
    first: gl.tensor,
    count: gl.tensor,
    OUTPUTS: gl.constexpr,
    TOKENS: gl.constexpr,
    WIDTH: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """Offsets and mask of [TOKENS, WIDTH] outputs, laid out for 16-byte stores."""
    layout: gl.constexpr = storing_layout(WIDTH, gl.num_warps())
    tokens = start + gl.arange(0, TOKENS, gl.SliceLayout(1, layout))[:, None]
    outputs = first + gl.arange(0, WIDTH, gl.SliceLayout(0, layout))[None, :]
    return tokens.to(gl.int64) * OUTPUTS + outputs, (tokens < count) & (outputs < OUTPUTS)
