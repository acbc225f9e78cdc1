"""Prefill attention for Hopper, in Gluon: the jobs of prefill.py, with warp specialization.

A producer warpgroup gathers queries, keys and values into rings of shared memory, with cp.async
because keys are scattered over slots. Two consumer warpgroups take 64 rows each. Each finds a
block's maxima while the tensor cores multiply its previous block's probabilities by the values, and
takes the exponentials while they work for the other.

For heads wider than 256, the accumulator does not fit a warpgroup's registers. Both consumers then
take the same rows, and each takes half of the value columns (V_SPLITS = 2).
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from fleetwing.kernels.cuda.attention import gather_8bit_hopper as gather_8bit
from fleetwing.kernels.cuda.attention.online_softmax import LOG2_E
from fleetwing.kernels.cuda.attention.softmax_hopper import (
    exponentiate,
    mask_and_max,
    pack_pairs,
    rescale_rows,
    unpack_pairs,
)
from fleetwing.kernels.cuda.device_info import wait_for_inputs
from fleetwing.kernels.cuda.gluon_names import thread_barrier

ROWS = gl.constexpr(64)  # Query rows for each consumer warpgroup.
STAGES = gl.constexpr(2)
COPYING = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))

# Shared-memory buffers, and a "full" and an "empty" mbarrier for each.
Ring = tuple[Any, Any, Any]
Work = tuple[gl.tensor, gl.tensor, gl.tensor]  # The job count, the query blocks, the members.


@gluon.jit
def _make_ring(
    dtype: gl.constexpr,
    COUNT: gl.constexpr,
    HEIGHT: gl.constexpr,
    DIM: gl.constexpr,
    READERS: gl.constexpr,
) -> "Ring":
    """Allocate COUNT buffers of [HEIGHT, DIM], each free again once READERS have released it."""
    layout: gl.constexpr = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16)
    buffers = gl.allocate_shared_memory(dtype, [COUNT, HEIGHT, DIM], layout)
    full = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(full.index(i), count=128)  # Each producer thread arrives for its own copies.
        mbarrier.init(empty.index(i), count=READERS)
    return buffers, full, empty


@gluon.jit
def _fill(ring: "Ring", use: gl.tensor, ptrs: gl.tensor, mask: gl.tensor) -> None:
    """Start the ring's copy number `use`, once its buffer is free. Masked rows get zeros."""
    buffers, full, empty = ring
    COUNT: gl.constexpr = buffers.shape[0]
    mbarrier.wait(empty.index(use % COUNT), (use // COUNT & 1) ^ 1)
    async_copy.async_copy_global_to_shared(
        buffers.index(use % COUNT), ptrs, mask[:, None], cache_modifier=".cg"
    )
    async_copy.mbarrier_arrive(full.index(use % COUNT), increment_count=False)


@gluon.jit
def _acquire(ring: "Ring", use: gl.tensor) -> "Any":
    """Wait for the ring's copy number `use`, and return its buffer."""
    buffers, full, _ = ring
    COUNT: gl.constexpr = buffers.shape[0]
    mbarrier.wait(full.index(use % COUNT), use // COUNT & 1)
    return buffers.index(use % COUNT)


@gluon.jit
def _release(ring: "Ring", use: gl.tensor) -> None:
    thread_barrier()
    mbarrier.arrive(ring[2].index(use % ring[0].shape[0]))


@gluon.jit
def _job(wave: gl.tensor) -> gl.tensor:
    """This program's job in a wave. Jobs are sorted by length, and assigned in snake order."""
    program, programs = gl.program_id(0), gl.num_programs(0)
    return wave * programs + gl.where(wave % 2 == 0, program, programs - 1 - program)


@gluon.jit
def _waves(jobs: gl.tensor) -> gl.tensor:
    """How many jobs this program has."""
    whole = jobs // gl.num_programs(0)
    return whole + (_job(whole) < jobs).to(gl.int32)


@gluon.jit
def _gather_queries(
    ring: "Ring",
    wave: gl.tensor,
    q_block: gl.tensor,
    members: gl.tensor,
    q: gl.tensor,
    kv_head: gl.tensor,
    KV_HEADS: gl.constexpr,
    GROUP: gl.constexpr,
    BANDS: gl.constexpr,
) -> None:
    """Copy a job's queries, in BANDS of ROWS."""
    DIM: gl.constexpr = ring[0].shape[2]
    d = gl.arange(0, DIM, gl.SliceLayout(0, COPYING))[None, :]
    offset, count, split = gl.load(q_block), gl.load(q_block + 1), gl.load(q_block + 6)
    for band in gl.static_range(BANDS):
        r = band * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, COPYING))
        tokens = offset + gl.minimum(r // GROUP, count - 1)
        if split >= 0:
            tokens = gl.load(members + 2 * tokens)
        heads = ((tokens * KV_HEADS + kv_head) * GROUP + r % GROUP).to(gl.int64)
        _fill(ring, BANDS * wave + band, q + heads[:, None] * DIM + d, r < count * GROUP)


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
    """The producer: copy each job's queries, and then its keys and values block by block."""
    q_ring, k_ring, v_ring = rings
    jobs, q_blocks, members = work
    BLOCK: gl.constexpr = k_ring[0].shape[1]
    WIDTH: gl.constexpr = v_ring[0].shape[2]
    V_SPLITS: gl.constexpr = DIM // WIDTH
    d = gl.arange(0, DIM, gl.SliceLayout(0, COPYING))[None, :]
    columns = gl.arange(0, WIDTH, gl.SliceLayout(0, COPYING))[None, :]
    keys = gl.arange(0, BLOCK, gl.SliceLayout(1, COPYING))
    use = 0
    for wave in range(_waves(jobs)):
        job = _job(wave)
        q_block, kv_head = q_blocks + job // KV_HEADS * 8, job % KV_HEADS
        row, first, end = gl.load(q_block + 2), gl.load(q_block + 3), gl.load(q_block + 4)
        slots = table + row.to(gl.int64) * table_width
        prefetched = gl.load(slots + gl.minimum(first + keys, end - 1))
        _gather_queries(q_ring, wave, q_block, members, q, kv_head, KV_HEADS, GROUP, 2 // V_SPLITS)
        kv = cache + kv_head * (2 * DIM)
        for start in range(first, end, BLOCK):
            entries = kv + prefetched.to(gl.int64)[:, None] * (KV_HEADS * 2 * DIM)
            prefetched = gl.load(slots + gl.minimum(start + BLOCK + keys, end - 1))
            valid = keys < end - start
            _fill(k_ring, use, entries + d, valid)
            for v_split in gl.static_range(V_SPLITS):
                _fill(
                    v_ring,
                    V_SPLITS * use + v_split,
                    entries + columns + (DIM + v_split * WIDTH),
                    valid,
                )
            use += 1


@gluon.jit
def _gather_8bit(
    rings: "tuple[Ring, Ring, Ring]",
    work: "Work",
    stages: "tuple[gather_8bit.Stage, gather_8bit.Stage]",
    sources: "tuple[gl.tensor, gl.tensor, gl.tensor, gl.tensor]",
    table: gl.tensor,
    table_width: gl.tensor,
    spans: gl.tensor,
    KV_HEADS: gl.constexpr,
    GROUP: gl.constexpr,
) -> None:
    """The producer for an 8-bit cache: copy a job's widened keys, then dequantize its others."""
    jobs, q_blocks, members = work
    q, cache, scales, workspace = sources
    BLOCK: gl.constexpr = rings[1][0].shape[1]
    DIM: gl.constexpr = rings[1][0].shape[2]
    d = gl.arange(0, DIM, gl.SliceLayout(0, COPYING))[None, :]
    keys = gl.arange(0, BLOCK, gl.SliceLayout(1, COPYING))
    use = 0
    for wave in range(_waves(jobs)):
        job = _job(wave)
        q_block, kv_head = q_blocks + job // KV_HEADS * 8, job % KV_HEADS
        row, first, end = gl.load(q_block + 2), gl.load(q_block + 3), gl.load(q_block + 4)
        span = spans + 4 * gl.load(q_block + 7)
        widened, shift = gl.load(span + 2), gl.load(span + 3) - gl.load(span + 1)
        edge = gl.where(widened < end, first + gl.maximum(widened - first, 0) // BLOCK * BLOCK, end)
        _gather_queries(rings[0], wave, q_block, members, q, kv_head, KV_HEADS, GROUP, 2)
        for start in range(first, edge, BLOCK):
            block = workspace + ((start + shift).to(gl.int64) * KV_HEADS + kv_head) * (2 * DIM)
            ptrs = block + (keys[:, None] * (KV_HEADS * 2 * DIM) + d)
            for i in gl.static_range(2):
                _fill(rings[1 + i], use, ptrs + i * DIM, keys < end - start)
            use += 1
        if edge < end:
            own = table + row.to(gl.int64) * table_width
            slots = gather_8bit.load_slots(own, edge, end, BLOCK, DIM)
            for i in gl.static_range(2):
                gather_8bit.fetch(stages[i], cache, scales, slots, 2 * kv_head + i, 2 * KV_HEADS)
            for start in range(edge, end, BLOCK):
                slots = gather_8bit.load_slots(own, start + BLOCK, end, BLOCK, DIM)
                for i in gl.static_range(2):
                    gather_8bit.convert(
                        rings[1 + i], use, stages[i], cache.dtype.element_ty == gl.int8
                    )
                    gather_8bit.fetch(
                        stages[i], cache, scales, slots, 2 * kv_head + i, 2 * KV_HEADS
                    )
                use += 1
            async_copy.wait_group(0)  # The last copies have only zeros.


@gluon.jit
def _key_range(work: "Work", wave: gl.tensor, KV_HEADS: gl.constexpr) -> "Any":
    """The first key, end key and first position of this program's job in `wave`, if it has one."""
    jobs, q_blocks, _ = work
    q_block = q_blocks + gl.maximum(gl.minimum(_job(wave), jobs - 1), 0) // KV_HEADS * 8
    return gl.load(q_block + 3), gl.load(q_block + 4), gl.load(q_block + 5)


@gluon.jit
def _advance(
    state: "tuple[gl.tensor, gl.tensor, gl.tensor, gl.tensor]",
    queries: "Any",
    rings: "tuple[Ring, Ring, Ring]",
    use: gl.tensor,
    earlier: gl.tensor,
    last_key: gl.tensor | None,
    zeros: gl.tensor,
    SCALE: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor, gl.tensor, gl.tensor]:
    """Compute Q @ K.T and the softmax of key block `use`, and the previous block's P @ V.

    `state` is (acc, the previous block's packed probabilities, row_max, row_sums), and `earlier` is
    that block's copy number in the ring of values.
    """
    acc, pairs, row_max, row_sums = state
    _, k_ring, v_ring = rings
    probs = unpack_pairs(pairs, queries.dtype, acc)
    k = _acquire(k_ring, use).permute((1, 0))
    scoring = hopper.warpgroup_mma(queries, k, zeros, use_acc=False, is_async=True)
    adding = hopper.warpgroup_mma(probs, _acquire(v_ring, earlier), acc, is_async=True)
    scores = hopper.warpgroup_mma_wait(1, deps=[scoring])
    _release(k_ring, use)
    scores, new_max = mask_and_max(scores, row_max, last_key, SCALE)
    # This wait is already over, but its branch stops ptxas from hoisting the MMA wait below above
    # the search for the maximum.
    _acquire(v_ring, earlier)
    acc, probs = hopper.warpgroup_mma_wait(0, deps=[adding, probs])
    _release(v_ring, earlier)
    new_probs, sums = exponentiate(scores, new_max, SCALE)
    rescale = gl.exp2(row_max - new_max)
    sums += row_sums * gl.convert_layout(rescale, gl.SliceLayout(1, sums.type.layout))[:, None]
    return rescale_rows(acc, rescale), pack_pairs(new_probs, queries.dtype), new_max, sums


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
    """Consumer number HALF: attend with its ROWS rows of each job, and write the results."""
    WINDOW: gl.constexpr = KIND[0]
    SINKS: gl.constexpr = KIND[1]
    GATE_STRIDES: gl.constexpr = KIND[2]
    BLOCK: gl.constexpr = rings[1][0].shape[1]
    WIDTH: gl.constexpr = rings[2][0].shape[2]
    V_SPLITS: gl.constexpr = DIM // WIDTH
    V_SPLIT: gl.constexpr = HALF % V_SPLITS  # This warpgroup's value columns.
    BAND: gl.constexpr = HALF // V_SPLITS  # This warpgroup's query rows.
    score_layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BLOCK, 16])
    out_layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, WIDTH, 16])
    by_row: gl.constexpr = gl.SliceLayout(1, score_layout)
    by_out_row: gl.constexpr = gl.SliceLayout(1, out_layout)
    q_ring, k_ring, v_ring = rings
    jobs, q_blocks, members = work
    out, partials, partial_lse = results
    sinks, gate = extras
    zeros = gl.zeros([ROWS, BLOCK], gl.float32, score_layout)
    use, following = 0, _key_range(work, 0, KV_HEADS)
    for wave in range(_waves(jobs)):
        job = _job(wave)
        q_block, kv_head = q_blocks + job // KV_HEADS * 8, job % KV_HEADS
        first, end, position = following
        rows = BAND * ROWS + gl.arange(0, ROWS, by_row)
        last_key = gl.minimum(position + rows // GROUP, end - 1) - first
        blocks = gl.cdiv(end - first, BLOCK)
        whole_blocks = gl.maximum((gl.minimum(position + 1, end) - first) // BLOCK, 1)

        queries = _acquire(q_ring, 2 // V_SPLITS * wave + BAND)
        scores = hopper.warpgroup_mma(
            queries, _acquire(k_ring, use).permute((1, 0)), zeros, use_acc=False
        )
        _release(k_ring, use)
        lowest = gl.full([ROWS], -1e30, gl.float32, by_row)
        scores, row_max = mask_and_max(scores, lowest, last_key, SCALE, WINDOW)
        probs, row_sums = exponentiate(scores, row_max, SCALE)
        pairs = pack_pairs(probs, queries.dtype)
        state = gl.zeros([ROWS, WIDTH], gl.float32, out_layout), pairs, row_max, row_sums
        for block in range(1, whole_blocks):
            earlier = V_SPLITS * (use + block - 1) + V_SPLIT
            state = _advance(state, queries, rings, use + block, earlier, None, zeros, SCALE)
        # The last blocks hide the latency of these loads.
        following = _key_range(work, wave + 1, KV_HEADS)
        offset, count, split = gl.load(q_block), gl.load(q_block + 1), gl.load(q_block + 6)
        for block in range(whole_blocks, blocks):
            earlier, edge = V_SPLITS * (use + block - 1) + V_SPLIT, last_key - block * BLOCK
            state = _advance(state, queries, rings, use + block, earlier, edge, zeros, SCALE)
        use += blocks
        last = unpack_pairs(state[1], queries.dtype, state[0])
        acc = hopper.warpgroup_mma(last, _acquire(v_ring, V_SPLITS * (use - 1) + V_SPLIT), state[0])
        _release(v_ring, V_SPLITS * (use - 1) + V_SPLIT)

        row_max, row_sum = (
            gl.convert_layout(state[2], by_out_row),
            gl.convert_layout(gl.sum(state[3], 1), by_out_row),
        )
        if SINKS:  # A partial gets its sink when it is merged.
            in_group = (BAND * ROWS + gl.arange(0, ROWS, by_out_row)) % GROUP
            sink = gl.load(sinks + kv_head * GROUP + in_group).to(gl.float32) * LOG2_E
            row_sum += gl.where(split < 0, gl.exp2(sink - row_max), 0.0)
        result = acc * (1 / row_sum)[:, None]
        if split < 0:
            final = result.to(out.dtype.element_ty)
            if V_SPLITS == 1:  # Change layout through the query buffer, for 16-byte stores.
                queries.store(final)
                thread_barrier()
                final = queries.load(COPYING)
            r = BAND * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, final.type.layout))[:, None]
            d = V_SPLIT * WIDTH + gl.arange(0, WIDTH, gl.SliceLayout(0, final.type.layout))[None, :]
            tokens, heads = (offset + r // GROUP).to(gl.int64), kv_head * GROUP + r % GROUP
            if GATE_STRIDES is not None:
                ptrs = gate + tokens * GATE_STRIDES[0] + heads * GATE_STRIDES[1] + d
                gates = gl.load(ptrs, r < count * GROUP, 0.0).to(gl.float32)
                final = (final.to(gl.float32) / (1 + gl.exp2(gates * -LOG2_E))).to(final.dtype)
            gl.store(out + (tokens * KV_HEADS * GROUP + heads) * DIM + d, final, r < count * GROUP)
        else:
            own = BAND * ROWS + gl.arange(0, ROWS, by_out_row)
            valid = own < count * GROUP
            partial = gl.load(members + 2 * (offset + own // GROUP) + 1, valid) + split
            partial = (partial * KV_HEADS + kv_head) * GROUP + own % GROUP
            within = V_SPLIT * WIDTH + gl.arange(0, WIDTH, gl.SliceLayout(0, out_layout))[None, :]
            gl.store(partials + partial[:, None] * DIM + within, result, valid[:, None])
            if V_SPLIT == 0:
                gl.store(partial_lse + partial, row_max + gl.log2(row_sum), valid)
        _release(q_ring, 2 // V_SPLITS * wave + BAND)


@gluon.jit(do_not_specialize=["members_at", "q_blocks_at", "spans_at"])
def prefill_attention_hopper(
    q: gl.tensor,
    cache: gl.tensor,
    table: gl.tensor,
    plan: gl.tensor,
    out: gl.tensor,
    partials: gl.tensor,
    partial_lse: gl.tensor,
    table_width: int,
    SCALE: gl.constexpr,
    KV_HEADS: gl.constexpr,
    GROUP: gl.constexpr,
    DIM: gl.constexpr,
    members_at: int,
    q_blocks_at: int,
    sinks: gl.tensor,
    gate: gl.tensor,
    KIND: gl.constexpr,
    BLOCK: gl.constexpr,
    PDL: gl.constexpr,
    scales: gl.tensor | None = None,
    workspace: gl.tensor | None = None,
    spans_at: int = 0,
) -> None:
    """As `prefill_attention`, for 16-bit queries, a positive SCALE and no softcap.

    KIND is (the window or 0, whether there are sinks, the gate's strides or None). An 8-bit cache
    has `scales`, and a `workspace` that widening.py has filled.
    """
    dtype: gl.constexpr = q.dtype.element_ty
    V_SPLITS: gl.constexpr = 2 if DIM > 256 else 1
    rings = (
        _make_ring(dtype, 4 if DIM <= 128 else 512 // DIM, ROWS, DIM, V_SPLITS),
        _make_ring(dtype, STAGES, BLOCK, DIM, 2),
        _make_ring(dtype, STAGES * V_SPLITS, BLOCK, DIM // V_SPLITS, 2 // V_SPLITS),
    )
    if scales is not None:
        stages = gather_8bit.make_stage(BLOCK, DIM), gather_8bit.make_stage(BLOCK, DIM)
    wait_for_inputs(PDL)
    work = gl.load(plan + q_blocks_at - 1) * KV_HEADS, plan + q_blocks_at, plan + members_at
    results, extras = (out, partials, partial_lse), (sinks, gate)
    # Gluon keeps constexprs only in tuples that are written in the call itself.
    if scales is None:
        gl.warp_specialize(
            [
                (_compute, (rings, work, results, extras, KIND, 0, SCALE, KV_HEADS, GROUP, DIM)),
                (_compute, (rings, work, results, extras, KIND, 1, SCALE, KV_HEADS, GROUP, DIM)),
                (_gather, (rings, work, q, cache, table, table_width, KV_HEADS, GROUP, DIM)),
            ],
            worker_num_warps=[4, 4],
            worker_num_regs=[216, 72],
        )
    else:
        sources, spans = (q, cache, scales, workspace), plan + spans_at
        gl.warp_specialize(
            [
                (_compute, (rings, work, results, extras, KIND, 0, SCALE, KV_HEADS, GROUP, DIM)),
                (_compute, (rings, work, results, extras, KIND, 1, SCALE, KV_HEADS, GROUP, DIM)),
                (
                    _gather_8bit,
                    (rings, work, stages, sources, table, table_width, spans, KV_HEADS, GROUP),
                ),
            ],
            worker_num_warps=[4, 4],
            worker_num_regs=[216, 72],
        )
