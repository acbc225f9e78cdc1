"""Attention tiles on Hopper, in Gluon: the same jobs as in attention_tiles.py, with three roles.

One warpgroup gathers queries, keys and values into shared memory. Two more take 64 rows each, and
run one block's softmax while the tensor cores multiply the block before it by its values.

The sums of the widest heads do not fit a warpgroup's registers. Both then take the same rows, and
each takes half of every value.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from fleetwing.kernels.cuda.attention_sweep import LOG2_E
from fleetwing.kernels.cuda.card import wait_for_inputs

ROWS = gl.constexpr(64)  # For each of the two warpgroups that compute.
STAGES = gl.constexpr(2)
COPYING = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))

Ring = tuple[
    Any, Any, Any
]  # Buffers, and for each a barrier that it is full, and one that it is empty.
Work = tuple[gl.tensor, gl.tensor, gl.tensor]  # The count of jobs, the tiles, and the members.


@gluon.jit
def _make_ring(
    dtype: gl.constexpr,
    COUNT: gl.constexpr,
    HEIGHT: gl.constexpr,
    DIM: gl.constexpr,
    READERS: gl.constexpr,
) -> "Ring":
    layout: gl.constexpr = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16)
    buffers = gl.allocate_shared_memory(dtype, [COUNT, HEIGHT, DIM], layout)
    full = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(full.index(i), count=128)  # Each gathering thread reports its own copies.
        mbarrier.init(empty.index(i), count=READERS)
    return buffers, full, empty


@gluon.jit
def _fill(ring: "Ring", use: gl.tensor, places: gl.tensor, mask: gl.tensor) -> None:
    """Start the ring's `use`th copy, as soon as its buffer is free. Masked rows get zeros."""
    buffers, full, empty = ring
    COUNT: gl.constexpr = buffers.shape[0]
    mbarrier.wait(empty.index(use % COUNT), (use // COUNT & 1) ^ 1)
    async_copy.async_copy_global_to_shared(
        buffers.index(use % COUNT), places, mask[:, None], cache_modifier=".cg"
    )
    async_copy.mbarrier_arrive(full.index(use % COUNT), increment_count=False)


@gluon.jit
def _take(ring: "Ring", use: gl.tensor) -> "Any":
    buffers, full, _ = ring
    COUNT: gl.constexpr = buffers.shape[0]
    mbarrier.wait(full.index(use % COUNT), use // COUNT & 1)
    return buffers.index(use % COUNT)


@gluon.jit
def _give_back(ring: "Ring", use: gl.tensor) -> None:
    gl.thread_barrier()
    mbarrier.arrive(ring[2].index(use % ring[0].shape[0]))


@gluon.jit
def _job(turn: gl.tensor) -> gl.tensor:
    program, programs = gl.program_id(0), gl.num_programs(0)
    return turn * programs + gl.where(turn % 2 == 0, program, programs - 1 - program)


@gluon.jit
def _turns(jobs: gl.tensor) -> gl.tensor:
    whole = jobs // gl.num_programs(0)
    return whole + (_job(whole) < jobs).to(gl.int32)


@gluon.jit
def _gather(
    rings: "tuple[Ring, Ring, Ring]",
    work: "Work",
    q: gl.tensor,
    cache: gl.tensor,
    table: gl.tensor,
    table_width: gl.tensor,
    KV_HEADS: gl.constexpr,
    GROUP: gl.constexpr,
    DIM: gl.constexpr,
) -> None:
    q_ring, k_ring, v_ring = rings
    jobs, tiles, members = work
    BLOCK: gl.constexpr = k_ring[0].shape[1]
    WIDTH: gl.constexpr = v_ring[0].shape[2]
    CUTS: gl.constexpr = DIM // WIDTH
    d = gl.arange(0, DIM, gl.SliceLayout(0, COPYING))[None, :]
    columns = gl.arange(0, WIDTH, gl.SliceLayout(0, COPYING))[None, :]
    keys = gl.arange(0, BLOCK, gl.SliceLayout(1, COPYING))
    use = 0
    for turn in range(_turns(jobs)):
        job = _job(turn)
        tile, kv_head = tiles + job // KV_HEADS * 8, job % KV_HEADS
        offset, count, row = gl.load(tile), gl.load(tile + 1), gl.load(tile + 2)
        first, end, split = gl.load(tile + 3), gl.load(tile + 4), gl.load(tile + 6)
        slots = table + row.to(gl.int64) * table_width
        ahead = gl.load(slots + gl.minimum(first + keys, end - 1))
        for half in gl.static_range(2 // CUTS):
            r = half * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, COPYING))
            tokens = offset + gl.minimum(r // GROUP, count - 1)
            if split >= 0:
                tokens = gl.load(members + 2 * tokens)
            heads = (tokens * KV_HEADS + kv_head) * GROUP + r % GROUP
            _fill(
                q_ring,
                2 // CUTS * turn + half,
                q + heads.to(gl.int64)[:, None] * DIM + d,
                r < count * GROUP,
            )
        kv = cache + kv_head * (2 * DIM)
        for start in range(first, end, BLOCK):
            entries = kv + ahead.to(gl.int64)[:, None] * (KV_HEADS * 2 * DIM)
            ahead = gl.load(slots + gl.minimum(start + BLOCK + keys, end - 1))
            real = keys < end - start
            _fill(k_ring, use, entries + d, real)
            for cut in gl.static_range(CUTS):
                _fill(v_ring, CUTS * use + cut, entries + columns + (DIM + cut * WIDTH), real)
            use += 1


@gluon.jit
def _softmax(
    scores: gl.tensor,
    best: gl.tensor,
    weight: gl.tensor,
    newest: gl.tensor | None,
    SCALE: gl.constexpr,
    WINDOW: gl.constexpr = 0,
) -> tuple[gl.tensor, gl.tensor, gl.tensor, gl.tensor]:
    """`newest` is the block's last key that each row may see; None means all."""
    if newest is not None:
        keys = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))[None, :]
        visible = keys <= newest[:, None]
        if WINDOW:
            visible &= keys > newest[:, None] - WINDOW
        scores = gl.where(visible, scores, float("-inf"))
    new_best = gl.maximum(best, gl.max(scores, 1) * SCALE)
    shares, fade = gl.exp2(scores * SCALE - new_best[:, None]), gl.exp2(best - new_best)
    return shares, fade, new_best, weight * fade + gl.sum(shares, 1)


@gluon.jit
def _advance(
    state: "tuple[gl.tensor, gl.tensor, gl.tensor, gl.tensor]",
    queries: "Any",
    rings: "tuple[Ring, Ring, Ring]",
    use: gl.tensor,
    earlier: gl.tensor,
    newest: gl.tensor | None,
    zeros: gl.tensor,
    SCALE: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor, gl.tensor, gl.tensor]:
    """Score block `use`, while the shares of the one before it meet values `earlier`."""
    total, shares, best, weight = state
    _, k_ring, v_ring = rings
    k = _take(k_ring, use).permute((1, 0))
    scoring = hopper.warpgroup_mma(queries, k, zeros, use_acc=False, is_async=True)
    adding = hopper.warpgroup_mma(shares, _take(v_ring, earlier), total, is_async=True)
    scores = hopper.warpgroup_mma_wait(1, deps=[scoring])
    _give_back(k_ring, use)
    new_shares, fade, best, weight = _softmax(scores, best, weight, newest, SCALE)
    # This wait is already over, but its branch keeps ptxas from moving the next above the softmax.
    _take(v_ring, earlier)
    total, shares = hopper.warpgroup_mma_wait(0, deps=[adding, shares])
    _give_back(v_ring, earlier)
    total *= gl.convert_layout(fade, gl.SliceLayout(1, total.type.layout))[:, None]
    return total, gl.convert_layout(new_shares.to(shares.dtype), shares.type.layout), best, weight


@gluon.jit
def _compute(
    rings: "tuple[Ring, Ring, Ring]",
    work: "Work",
    results: "tuple[gl.tensor, gl.tensor, gl.tensor]",
    extras: "tuple[gl.tensor, gl.tensor]",
    KIND: gl.constexpr,
    HALF: gl.constexpr,
    SCALE: gl.constexpr,
    KV_HEADS: gl.constexpr,
    GROUP: gl.constexpr,
    DIM: gl.constexpr,
) -> None:
    WINDOW: gl.constexpr = KIND[0]
    SINKS: gl.constexpr = KIND[1]
    GATE_STRIDES: gl.constexpr = KIND[2]
    BLOCK: gl.constexpr = rings[1][0].shape[1]
    WIDTH: gl.constexpr = rings[2][0].shape[2]
    CUTS: gl.constexpr = DIM // WIDTH
    CUT: gl.constexpr = HALF % CUTS  # Which columns are this warpgroup's,
    BAND: gl.constexpr = HALF // CUTS  # and which rows.
    score_layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BLOCK, 16])
    out_layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, WIDTH, 16])
    share_layout: gl.constexpr = gl.DotOperandLayout(0, out_layout, 2)
    by_row: gl.constexpr = gl.SliceLayout(1, score_layout)
    by_out_row: gl.constexpr = gl.SliceLayout(1, out_layout)
    q_ring, k_ring, v_ring = rings
    jobs, tiles, members = work
    out, parts, part_weights = results
    sinks, gate = extras
    zeros = gl.zeros([ROWS, BLOCK], gl.float32, score_layout)
    use = 0
    for turn in range(_turns(jobs)):
        job = _job(turn)
        tile, kv_head = tiles + job // KV_HEADS * 8, job % KV_HEADS
        first, end, position = gl.load(tile + 3), gl.load(tile + 4), gl.load(tile + 5)
        rows = BAND * ROWS + gl.arange(0, ROWS, by_row)
        newest = gl.minimum(position + rows // GROUP, end - 1) - first
        blocks = gl.cdiv(end - first, BLOCK)
        whole_blocks = gl.maximum((gl.minimum(position + 1, end) - first) // BLOCK, 1)

        queries = _take(q_ring, 2 // CUTS * turn + BAND)
        scores = hopper.warpgroup_mma(
            queries, _take(k_ring, use).permute((1, 0)), zeros, use_acc=False
        )
        _give_back(k_ring, use)
        lowest = gl.full([ROWS], -1e30, gl.float32, by_row)
        nothing = gl.zeros_like(lowest)
        shares, _, best, weight = _softmax(scores, lowest, nothing, newest, SCALE, WINDOW)
        shares = gl.convert_layout(shares.to(out.dtype.element_ty), share_layout)
        state = gl.zeros([ROWS, WIDTH], gl.float32, out_layout), shares, best, weight
        for block in range(1, whole_blocks):
            earlier = CUTS * (use + block - 1) + CUT
            state = _advance(state, queries, rings, use + block, earlier, None, zeros, SCALE)
        for block in range(whole_blocks, blocks):
            earlier, edge = CUTS * (use + block - 1) + CUT, newest - block * BLOCK
            state = _advance(state, queries, rings, use + block, earlier, edge, zeros, SCALE)
        use += blocks
        offset, count, split = gl.load(tile), gl.load(tile + 1), gl.load(tile + 6)
        total = hopper.warpgroup_mma(state[1], _take(v_ring, CUTS * (use - 1) + CUT), state[0])
        _give_back(v_ring, CUTS * (use - 1) + CUT)

        best, weight = (
            gl.convert_layout(state[2], by_out_row),
            gl.convert_layout(state[3], by_out_row),
        )
        if SINKS:  # A part leaves the sink to whoever merges it.
            in_group = (BAND * ROWS + gl.arange(0, ROWS, by_out_row)) % GROUP
            sink = gl.load(sinks + kv_head * GROUP + in_group).to(gl.float32) * LOG2_E
            weight += gl.where(split < 0, gl.exp2(sink - best), 0.0)
        result = total * (1 / weight)[:, None]
        if split < 0:
            final = result.to(out.dtype.element_ty)
            if CUTS == 1:  # Through the queries' buffer, so that each thread gets 16 bytes.
                queries.store(final)
                gl.thread_barrier()
                final = queries.load(COPYING)
            r = BAND * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, final.type.layout))[:, None]
            d = CUT * WIDTH + gl.arange(0, WIDTH, gl.SliceLayout(0, final.type.layout))[None, :]
            tokens, heads = (offset + r // GROUP).to(gl.int64), kv_head * GROUP + r % GROUP
            if GATE_STRIDES is not None:
                places = gate + tokens * GATE_STRIDES[0] + heads * GATE_STRIDES[1] + d
                gates = gl.load(places, r < count * GROUP, 0.0).to(gl.float32)
                final = (final.to(gl.float32) / (1 + gl.exp2(gates * -LOG2_E))).to(final.dtype)
            gl.store(out + (tokens * KV_HEADS * GROUP + heads) * DIM + d, final, r < count * GROUP)
        else:
            own = BAND * ROWS + gl.arange(0, ROWS, by_out_row)
            real = own < count * GROUP
            part = gl.load(members + 2 * (offset + own // GROUP) + 1, real) + split
            part = (part * KV_HEADS + kv_head) * GROUP + own % GROUP
            within = CUT * WIDTH + gl.arange(0, WIDTH, gl.SliceLayout(0, out_layout))[None, :]
            gl.store(parts + part[:, None] * DIM + within, result, real[:, None])
            if CUT == 0:
                gl.store(part_weights + part, best + gl.log2(weight), real)
        _give_back(q_ring, 2 // CUTS * turn + BAND)


@gluon.jit(do_not_specialize=["members_at", "tiles_at"])
def attend_tiles_on_hopper(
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
    members_at: int,
    tiles_at: int,
    sinks: gl.tensor,
    gate: gl.tensor,
    KIND: gl.constexpr,
    BLOCK: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    """KIND is the window or 0, whether there are sinks, and the gate's strides or None."""
    dtype: gl.constexpr = q.dtype.element_ty
    CUTS: gl.constexpr = 2 if DIM > 256 else 1
    rings = (
        _make_ring(dtype, 4 if DIM <= 128 else 512 // DIM, ROWS, DIM, CUTS),
        _make_ring(dtype, STAGES, BLOCK, DIM, 2),
        _make_ring(dtype, STAGES * CUTS, BLOCK, DIM // CUTS, 2 // CUTS),
    )
    wait_for_inputs(PDL)
    work = gl.load(plan + tiles_at - 1) * KV_HEADS, plan + tiles_at, plan + members_at
    results, extras = (out, parts, part_weights), (sinks, gate)
    gl.warp_specialize(
        [
            (_compute, (rings, work, results, extras, KIND, 0, SCALE, KV_HEADS, GROUP, DIM)),
            (_compute, (rings, work, results, extras, KIND, 1, SCALE, KV_HEADS, GROUP, DIM)),
            (
                _gather,
                (
                    rings,
                    work,
                    q,
                    cache,
                    table,
                    table_width,
                    KV_HEADS,
                    GROUP,
                    DIM,
                ),
            ),
        ],
        worker_num_warps=[4, 4],
        worker_num_regs=[216, 72],
    )
