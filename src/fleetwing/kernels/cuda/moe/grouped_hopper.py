"""Both GEMMs of 16-bit experts in one persistent kernel for Hopper, in Gluon.

A *job* is one of `sort_pairs`' tiles times one block of rows of the up or the down weight. Programs
take jobs from one queue, the up jobs first. A down job waits only for the up jobs of its own tile,
so neither memory nor the tensor cores rest between the two GEMMs.

A program's warps have four roles:

- the scheduler takes a job, waits for the jobs that it depends on, and posts it to the others;
- the producer fills a ring of buffers, with weights by TMA and with tokens by cp.async;
- each consumer multiplies 64 of the tile's tokens, and rests if the tile has none for it;
- the writer scatters their results, while they begin the next job.

A job depends only on earlier ones, which running programs hold, so the waits cannot deadlock.
"""

from typing import Any

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from fleetwing.kernels.cuda.activation import activate, square_positive
from fleetwing.kernels.cuda.attention.online_softmax import LOG2_E
from fleetwing.kernels.cuda.device_info import DeviceInfo, wait_for_inputs
from fleetwing.kernels.cuda.gluon_names import thread_barrier
from fleetwing.kernels.cuda.tile import Tile
from fleetwing.ops.quantized import Rows

SHARE = gl.constexpr(64)  # Tokens for each consumer.
PIECE = gl.constexpr(16)  # Tokens that the producer copies or skips together.
REGISTERS = gl.constexpr(168)  # For each thread of 12 warps.

# Shared memory with its "full" and "empty" mbarriers.
Board = tuple[Any, Any, Any, Any]  # The posted job's fields, and its pairs.
Ring = tuple[Any, Any, Any, Any]  # Tokens and weights, for each stage.
Outbox = tuple[Any, Any, Any]  # Half a block of results, for each consumer.
# Whether it is an up job, the tile, its count of pairs, the expert, and the first output.
Job = tuple[gl.tensor, gl.tensor, gl.tensor, gl.tensor, gl.tensor]


@gluon.jit
def _barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> "Any":
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(barriers.index(i), count=ARRIVALS)
    return barriers


@gluon.jit
def _arrive(barrier: "Any") -> None:
    """Arrive once, when all warps of this role have come here."""
    thread_barrier()
    mbarrier.arrive(barrier)


@gluon.jit
def _await_count(counter: gl.tensor, COUNT: gl.constexpr) -> None:
    """Spin until `counter` reaches COUNT. After many seconds, fail the launch and do not hang."""
    spins = 0
    while gl.atomic_add(counter, 0, sem="acquire") < COUNT:
        spins += 1
        if spins == 1 << 24:
            gl.inline_asm_elementwise("trap;", "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def _schedule(
    board: "Board",
    lists: gl.tensor,
    tiles: gl.tensor,
    queue: gl.tensor,
    pairs: gl.tensor,
    ROWS: gl.constexpr,
    SHAPE: gl.constexpr,
) -> None:
    """The scheduler. The last job that it posts has no pairs, which ends the other roles."""
    fields, members, full, empty = board
    HIDDEN: gl.constexpr = SHAPE[0]
    WIDTH: gl.constexpr = SHAPE[1]
    UP_OUTPUTS: gl.constexpr = ROWS if SHAPE[3] is None else ROWS // 2
    UPS: gl.constexpr = (WIDTH + UP_OUTPUTS - 1) // UP_OUTPUTS
    DOWNS: gl.constexpr = (HIDDEN + ROWS - 1) // ROWS
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [1], [0])
    i = gl.arange(0, members.shape[0], layout)
    used, job, turn = gl.load(queue), gl.atomic_add(queue + 1, 1, sem="relaxed"), 0
    while job < used * (UPS + DOWNS):
        later = job - used * UPS
        up, tile = later < 0, gl.where(later < 0, job // UPS, later // DOWNS)
        entry = tiles + 4 * tile
        expert, start, length = gl.load(entry), gl.load(entry + 1), gl.load(entry + 2)
        own = gl.load(lists + expert.to(gl.int64) * pairs + gl.minimum(start + i, length - 1))
        # The last block overlaps the one before it, so that none is out of bounds.
        first = gl.minimum(job % UPS * UP_OUTPUTS, WIDTH - UP_OUTPUTS)
        if not up:
            first = gl.minimum(later % DOWNS * ROWS, HIDDEN - ROWS)
            _await_count(entry + 3, UPS)
        posted = up.to(gl.int32), tile, length - start, expert, first // 8
        for field in gl.static_range(5):
            fields.index(field).store(gl.full([1], posted[field], gl.int32, layout))
        members.store(own)
        _arrive(full.index(0))
        mbarrier.wait(empty.index(0), turn & 1)
        job = gl.atomic_add(queue + 1, 1, sem="relaxed")
        turn += 1
    fields.index(2).store(gl.zeros([1], gl.int32, layout))
    _arrive(full.index(0))


@gluon.jit
def _read_job(board: "Board", turn: gl.tensor) -> "Job":
    """Wait for this program's job number `turn`. The caller then arrives on the board's "empty"."""
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    mbarrier.wait(board[2].index(0), turn & 1)
    job: "Any" = ()  # noqa: UP037
    for field in gl.static_range(5):
        job += (board[0].index(field).load(layout).item(),)
    return job[0] != 0, job[1], job[2], job[3], job[4] * 8  # So the compiler sees it aligned.


@gluon.jit
def _fetch(
    ring: "Ring",
    use: gl.tensor,
    x: gl.tensor,
    tokens: "Any",
    count: gl.tensor,
    PAIRS_PER_ROW: gl.constexpr,
    weight: "Any",
    row: gl.tensor,
    APART: gl.constexpr,
    INPUTS: gl.constexpr,
) -> gl.tensor:
    """Copy a job's operands: `tokens` of `x`, and two halves of a block of rows that lie APART."""
    values, weights, full, empty = ring
    STAGES: gl.constexpr = weights.shape[0]
    HALF: gl.constexpr = weights.shape[1] // 2
    BLOCK: gl.constexpr = weights.shape[2]
    PIECES: gl.constexpr = len(tokens)
    STEPS: gl.constexpr = (INPUTS + BLOCK - 1) // BLOCK
    i = gl.arange(0, BLOCK, gl.SliceLayout(0, tokens[0].type.layout.parent))[None, :]
    starts: "Any" = ()  # noqa: UP037
    for piece in gl.static_range(PIECES):
        rows = tokens[piece].to(gl.uint32) // PAIRS_PER_ROW
        starts += (x + rows.to(gl.int64)[:, None] * INPUTS + i,)
    for step in range(STEPS):
        stage, first = (use + step) % STAGES, step * BLOCK
        mbarrier.wait(empty.index(stage), ((use + step) // STAGES & 1) ^ 1)
        mbarrier.expect(full.index(stage), 4 * HALF * BLOCK)
        boxes = weights.index(stage)._reinterpret(
            weight.dtype, [BLOCK // 32, HALF, 64], weight.layout
        )
        for box in gl.static_range(BLOCK // 32):
            corner = [row + box % 2 * APART, first + box // 2 * 64]
            tma.async_copy_global_to_shared(weight, corner, full.index(stage), boxes.index(box))
        mask = None if INPUTS % BLOCK == 0 else i < INPUTS - first
        for piece in gl.static_range(PIECES):
            if count > piece * PIECE:  # Stale rows give results that nothing stores.
                into = values.index(stage).slice(piece * PIECE, PIECE)
                async_copy.async_copy_global_to_shared(
                    into, starts[piece] + first, mask, cache_modifier=".cg"
                )
        async_copy.mbarrier_arrive(full.index(stage), increment_count=False)
    return use + STEPS


@gluon.jit
def _produce(
    board: "Board",
    ring: "Ring",
    x: gl.tensor,
    intermediate: gl.tensor,
    up_weight: "Any",
    down_weight: "Any",
    SHAPE: gl.constexpr,
) -> None:
    """The producer. With a gate, an up job's halves are gate rows and up rows."""
    HIDDEN: gl.constexpr = SHAPE[0]
    WIDTH: gl.constexpr = SHAPE[1]
    TOP_K: gl.constexpr = SHAPE[2]
    GATE: gl.constexpr = SHAPE[3]
    HALF: gl.constexpr = ring[1].shape[1] // 2
    TOKENS: gl.constexpr = board[1].shape[0]
    SIDES: gl.constexpr = 1 if GATE is None else 2
    APART: gl.constexpr = HALF if GATE is None else WIDTH
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [gl.num_warps(), 1], [1, 0])
    use, turn = 0, 0
    up, _, count, expert, first = _read_job(board, turn)
    while count > 0:
        own: "Any" = ()  # noqa: UP037
        for start in gl.static_range(0, TOKENS, PIECE):
            own += (board[1].slice(start, PIECE).load(gl.SliceLayout(1, layout)),)
        _arrive(board[3].index(0))
        if up:
            row = expert * (SIDES * WIDTH) + first
            use = _fetch(ring, use, x, own, count, TOP_K, up_weight, row, APART, HIDDEN)
        else:
            row = expert * HIDDEN + first
            use = _fetch(ring, use, intermediate, own, count, 1, down_weight, row, HALF, WIDTH)
        turn += 1
        up, _, count, expert, first = _read_job(board, turn)


@gluon.jit
def _multiply(
    ring: "Ring", use: gl.tensor, steps: gl.tensor, CONSUMER: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """One job's K loop -> its left and right columns. A stage is released once its MMA is done."""
    values, weights, full, empty = ring
    STAGES: gl.constexpr = weights.shape[0]
    ROWS: gl.constexpr = weights.shape[1]
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, ROWS, 16])
    adding = hopper.warpgroup_mma_init(gl.zeros([SHARE, ROWS], gl.float32, layout))
    for step in range(use, use + steps):
        stage = step % STAGES
        mbarrier.wait(full.index(stage), step // STAGES & 1)
        left = values.index(stage).slice(CONSUMER * SHARE, SHARE)
        right = weights.index(stage).permute((1, 0))
        adding = hopper.warpgroup_mma(left, right, adding, is_async=True)
        adding = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, deps=[adding]))
        thread_barrier()
        mbarrier.arrive(empty.index((step + STAGES - 1) % STAGES), pred=step > use)
    y = hopper.warpgroup_mma_wait(0, deps=[adding])
    _arrive(empty.index((use + steps - 1) % STAGES))
    return gl.split(gl.permute(gl.reshape(y, (SHARE, 2, ROWS // 2)), (0, 2, 1)))


@gluon.jit
def _activate(x: gl.tensor, KIND: gl.constexpr) -> gl.tensor:
    """`activate`, with SiLU in half the instructions, since the tensor cores wait for it."""
    if KIND == "silu":
        y = x * gl.inline_asm_elementwise(
            "rcp.approx.ftz.f32 $0, $1;", "=f,f", [1 + gl.exp2(x * -LOG2_E)], gl.float32, True, 1
        )
    else:
        y = activate(x, KIND)
    return y


@gluon.jit
def _send(outbox: "Outbox", sent: gl.tensor, y: gl.tensor, CONSUMER: gl.constexpr) -> gl.tensor:
    """Hand `y` to the writer, and return the new count of halves sent."""
    buffers, full, empty = outbox
    y = y.to(buffers.dtype)
    mbarrier.wait(empty.index(CONSUMER), (sent & 1) ^ 1)
    buffers.index(CONSUMER).store(y)
    _arrive(full.index(CONSUMER))
    return sent + 1


@gluon.jit
def _consume(
    board: "Board",
    ring: "Ring",
    outbox: "Outbox",
    CONSUMER: gl.constexpr,
    SHAPE: gl.constexpr,
) -> None:
    """Consumer number CONSUMER. Its count of halves `sent` gives its outbox's phase."""
    HIDDEN: gl.constexpr = SHAPE[0]
    WIDTH: gl.constexpr = SHAPE[1]
    GATE: gl.constexpr = SHAPE[3]
    STAGES: gl.constexpr = ring[1].shape[0]
    BLOCK: gl.constexpr = ring[1].shape[2]
    use, turn, sent = 0, 0, 0
    job = _read_job(board, turn)
    up, count = job[0], job[2]
    while count > 0:
        _arrive(board[3].index(0))
        steps = gl.where(up, (HIDDEN + BLOCK - 1) // BLOCK, (WIDTH + BLOCK - 1) // BLOCK)
        if count > CONSUMER * SHARE:
            left, right = _multiply(ring, use, steps, CONSUMER)
            if not up:
                sent = _send(outbox, _send(outbox, sent, left, CONSUMER), right, CONSUMER)
            elif GATE is None:
                sent = _send(outbox, sent, square_positive(left), CONSUMER)
                sent = _send(outbox, sent, square_positive(right), CONSUMER)
            else:
                sent = _send(outbox, sent, _activate(left, GATE) * right, CONSUMER)
        else:
            for step in range(use, use + steps):
                mbarrier.wait(ring[2].index(step % STAGES), step // STAGES & 1)
                _arrive(ring[3].index(step % STAGES))
        use, turn = use + steps, turn + 1
        job = _read_job(board, turn)
        up, count = job[0], job[2]


@gluon.jit
def _scatter(
    outbox: "Outbox",
    taken: gl.tensor,
    out: gl.tensor,
    own: gl.tensor,
    count: gl.tensor,
    stride: gl.tensor,
    CONSUMER: gl.constexpr,
) -> gl.tensor:
    """Store a consumer's next half in the rows `own`, and return the new count of halves taken."""
    buffers, full, empty = outbox
    layout: gl.constexpr = own.type.layout.parent
    mbarrier.wait(full.index(CONSUMER), taken & 1)
    y = buffers.index(CONSUMER).load(layout)
    _arrive(empty.index(CONSUMER))
    i = gl.arange(0, y.shape[1], gl.SliceLayout(0, layout))[None, :]
    valid = gl.arange(0, SHARE, own.type.layout)[:, None] < count - CONSUMER * SHARE
    gl.store(out + own.to(gl.int64)[:, None] * stride + i, y, valid)
    return taken + 1


@gluon.jit
def _write(
    board: "Board",
    outbox: "Outbox",
    intermediate: gl.tensor,
    results: gl.tensor,
    tiles: gl.tensor,
    SHAPE: gl.constexpr,
) -> None:
    """The writer. It counts each finished up job in its tile's entry."""
    HIDDEN: gl.constexpr = SHAPE[0]
    WIDTH: gl.constexpr = SHAPE[1]
    GATE: gl.constexpr = SHAPE[3]
    CONSUMERS: gl.constexpr = outbox[0].shape[0]
    HALF: gl.constexpr = outbox[0].shape[2]
    layout: gl.constexpr = gl.BlockedLayout(
        [1, 8], [256 // HALF, HALF // 8], [gl.num_warps(), 1], [1, 0]
    )
    turn, taken, taken_second = 0, 0, 0
    up, tile, count, _, first = _read_job(board, turn)
    while count > 0:
        own = board[1].slice(0, SHARE).load(gl.SliceLayout(1, layout))
        if CONSUMERS == 2:
            second = board[1].slice(SHARE, SHARE).load(gl.SliceLayout(1, layout))
        _arrive(board[3].index(0))
        stride = gl.where(up, WIDTH // 8, HIDDEN // 8) * 8
        for half in range(2 if GATE is None else gl.where(up, 1, 2)):
            out = (intermediate if up else results) + first + half * HALF
            taken = _scatter(outbox, taken, out, own, count, stride, 0)
            if CONSUMERS == 2 and count > SHARE:
                taken_second = _scatter(outbox, taken_second, out, second, count, stride, 1)
        if up:
            thread_barrier()
            gl.atomic_add(tiles + 4 * tile + 3, 1, sem="release")
        turn += 1
        up, tile, count, _, first = _read_job(board, turn)


@gluon.jit(do_not_specialize=["pairs"])
def grouped_experts_hopper(
    x: gl.tensor,
    up_weight: "Any",
    down_weight: "Any",
    intermediate: gl.tensor,
    results: gl.tensor,
    lists: gl.tensor,
    tiles: gl.tensor,
    queue: gl.tensor,
    pairs: int,
    SHAPE: gl.constexpr,
    TOKENS: gl.constexpr,
    BLOCK: gl.constexpr,
    STAGES: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    """results[pair] = the pair's expert applied to x[pair // top_k].

    SHAPE is (hidden, width, top_k, the gate or None for squared ReLU). The weights are TMA
    descriptors, whose blocks are 64 inputs of half a block of rows. `queue` holds the count of
    tiles, and the count of jobs taken.
    """
    CONSUMERS: gl.constexpr = TOKENS // SHARE
    HALF: gl.constexpr = up_weight.block_shape[0]
    # An MMA of 256 rows takes more registers than each thread of 16 warps could have.
    PRODUCER_WARPS: gl.constexpr = 2 // CONSUMERS
    dtype: gl.constexpr = up_weight.dtype
    flat: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    staging: gl.constexpr = gl.NVMMASharedLayout(min(2 * HALF, 128), 16)
    ring = (
        gl.allocate_shared_memory(dtype, [STAGES, TOKENS, BLOCK], up_weight.layout),
        gl.allocate_shared_memory(dtype, [STAGES, 2 * HALF, BLOCK], up_weight.layout),
        _barriers(STAGES, 32 * PRODUCER_WARPS + 1),  # Each thread's copies, and the TMA's.
        _barriers(STAGES, CONSUMERS),
    )
    outbox = (
        gl.allocate_shared_memory(dtype, [CONSUMERS, SHARE, HALF], staging),
        _barriers(CONSUMERS, 1),
        _barriers(CONSUMERS, 1),
    )
    board = (
        gl.allocate_shared_memory(gl.int32, [5, 1], flat),
        gl.allocate_shared_memory(gl.int32, [TOKENS], flat),
        _barriers(1, 1),
        _barriers(1, CONSUMERS + 2),
    )
    hopper.fence_async_shared()
    wait_for_inputs(PDL)
    if CONSUMERS == 1:
        gl.warp_specialize(
            [
                (_consume, (board, ring, outbox, 0, SHAPE)),
                (_write, (board, outbox, intermediate, results, tiles, SHAPE)),
                (_produce, (board, ring, x, intermediate, up_weight, down_weight, SHAPE)),
                (_schedule, (board, lists, tiles, queue, pairs, 2 * HALF, SHAPE)),
            ],
            worker_num_warps=[4, PRODUCER_WARPS, 1],
            worker_num_regs=[REGISTERS, REGISTERS, REGISTERS],
        )
    else:
        gl.warp_specialize(
            [
                (_consume, (board, ring, outbox, 0, SHAPE)),
                (_consume, (board, ring, outbox, 1, SHAPE)),
                (_write, (board, outbox, intermediate, results, tiles, SHAPE)),
                (_produce, (board, ring, x, intermediate, up_weight, down_weight, SHAPE)),
                (_schedule, (board, lists, tiles, queue, pairs, 2 * HALF, SHAPE)),
            ],
            worker_num_warps=[4, 2, PRODUCER_WARPS, 1],
            worker_num_regs=[REGISTERS, REGISTERS, REGISTERS, REGISTERS],
        )


def launch_grouped(
    gpu: DeviceInfo,
    tile: Tile,
    x: Tensor,
    stacks: tuple[Rows, Rows],
    gate: str | None,
    buffers: tuple[Tensor, Tensor],
    lists: Tensor,
    tiles: Tensor,
) -> None:
    """Fill `buffers`, the intermediate and the results, with one program on each SM."""
    (_, hidden, width), pairs, weights = stacks[1].shape, lists.shape[1], []
    layout = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16)
    for stack in stacks:
        assert isinstance(stack, Tensor)
        rows = stack.view(-1, stack.shape[2])
        weights.append(TensorDescriptor.from_tensor(rows, [tile.rows // 2, 64], layout))
    gpu.launch(
        grouped_experts_hopper,
        (gpu.multiprocessors,),
        *(x, *weights, *buffers, lists, tiles, tiles[-1], pairs),
        *((hidden, width, pairs // len(x), gate), tile.tokens, tile.block, tile.stages),
        num_warps=4,
        maxnreg=REGISTERS.value,
    )
