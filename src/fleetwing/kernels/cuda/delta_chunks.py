"""The four stages of `gated_delta` for long runs. Only `delta_scan` takes a run's chunks in order.

The reference's `_advance` has the algebra. Results that pass between the stages are laid out as
[heads, tokens, ...], so that a chunk's are contiguous. They are float16 even in a bfloat16 model:
sums over a chunk cancel, and need the three more bits.
"""

import triton
import triton.language as tl

from fleetwing.kernels.cuda import delta_plan
from fleetwing.kernels.cuda.card import wait_for_inputs
from fleetwing.kernels.cuda.delta_tokens import L2_EPS, silu, softplus

CHUNK = tl.constexpr(delta_plan.CHUNK)
LEVELS = tl.constexpr(delta_plan.CHUNK.bit_length() - 1)
STRETCHES = tl.constexpr(delta_plan.STRETCHES)
# A token that decays by this much leaves nothing. Lower logarithms would swamp a chunk's sums.
STRONGEST_DECAY = tl.constexpr(-30.0)
HEADROOM = tl.constexpr(64.0)  # Values and matrices are divided by this, so that millions fit.


@triton.jit
def _wait_unless_idle(works: tl.tensor, PDL: tl.constexpr) -> None:
    """One program waits in any case, or this kernel could end before the last."""
    if tl.program_id(0) < tl.maximum(works, 1):
        wait_for_inputs(PDL)


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["chunks"])
def delta_convolve(
    x: tl.tensor,
    conv: tl.tensor,
    inputs: tl.tensor,
    qkv: tl.tensor,
    chunks: tl.tensor,
    tokens: int,
    STRIDE: tl.constexpr,
    TAPS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCKS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Fills `qkv`, whose heads are PADDED wide: unit queries, unit keys, and values."""
    ALL: tl.constexpr = 2 * KEY_HEADS + HEADS
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    WIDTH: tl.constexpr = 2 * KEY_DIM + VALUE_DIM
    ROWS: tl.constexpr = CHUNK // BLOCKS
    works, i = tl.load(chunks) * (BLOCKS * ALL), tl.arange(0, PADDED)[None, :]
    _wait_unless_idle(works, PDL)
    for work in range(tl.program_id(0), works, tl.num_programs(0)):
        chunk, head = chunks + 1 + work // (BLOCKS * ALL) * 4, work % ALL
        first, count = tl.load(chunk), tl.load(chunk + 1)
        run_first, source = tl.load(chunk + 2), tl.load(chunk + 3)
        skipped, value_head = work // ALL % BLOCKS * ROWS, head - 2 * KEY_HEADS
        if skipped < count:
            is_value = value_head >= 0
            channel = tl.where(is_value, 2 * KEYS + value_head * VALUE_DIM, head * KEY_DIM)
            inside = i < tl.where(is_value, VALUE_DIM, KEY_DIM)
            r = skipped + tl.arange(0, ROWS)[:, None]
            token = (first + r).to(tl.int64)
            keeper = tl.where(is_value, value_head, head % KEY_HEADS * (HEADS // KEY_HEADS))
            past = (source.to(tl.int64) * HEADS + keeper) * ((TAPS - 1) * WIDTH)
            past += tl.minimum(head // KEY_HEADS, 2) * KEY_DIM
            total = tl.zeros((ROWS, PADDED), tl.float32)
            for tap in tl.static_range(TAPS):
                earlier = token - (TAPS - 1 - tap)
                kept = inputs + past + (token - run_first + tap) * WIDTH
                place = tl.where(earlier >= run_first, x + earlier * STRIDE + channel, kept)
                exists = (r < count) & ((earlier >= run_first) | (source > 0))
                weight = tl.load(
                    conv + tap * (2 * KEYS + HEADS * VALUE_DIM) + channel + i, inside, 0.0
                )
                total += tl.load(place + i, exists & inside, 0.0).to(tl.float32) * weight.to(
                    tl.float32
                )
            y = silu(total)
            if is_value:
                y *= 1 / HEADROOM
            else:
                y *= tl.rsqrt(tl.sum(y * y, 1, keep_dims=True) + L2_EPS)
            tl.store(qkv + (tl.cast(head, tl.int64) * tokens + token) * PADDED + i, y, r < count)


@triton.jit
def _inverse(lower: tl.tensor) -> tl.tensor:
    """Of the identity plus `lower`, from the inverses of ever larger blocks on the diagonal.

    Unlike the powers in a Neumann series, those stay within 1 whatever the keys, so float16 serves.
    """
    r, c = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    negated = (-lower).to(tl.float16)
    inverse = tl.where(r == c, 1.0, tl.where(r ^ c == 1, -lower, 0.0))
    for level in tl.static_range(1, LEVELS):
        blocks, corners = inverse.to(tl.float16), tl.where((r ^ c) >> level == 1, negated, 0.0)
        inverse = tl.dot(tl.dot(blocks, corners.to(tl.float16)).to(tl.float16), blocks, inverse)
    return inverse


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["chunks"])
def delta_solve(
    gates: tl.tensor,
    log_rates: tl.tensor,
    step_bias: tl.tensor,
    qkv: tl.tensor,
    mixes: tl.tensor,
    fades: tl.tensor,
    chunks: tl.tensor,
    tokens: int,
    GATE_STRIDE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    PADDED: tl.constexpr,
    PADDED_KEY: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """All that does not depend on the state. Each token gets two rows of `mixes`: what the
    tokens' errors add for it, and what it reads of their additions. Its two `fades` are the decays
    since the chunk's start and until its end."""
    works, r, i = tl.load(chunks) * HEADS, tl.arange(0, CHUNK), tl.arange(0, PADDED_KEY)[None, :]
    _wait_unless_idle(works, PDL)
    for work in range(tl.program_id(0), works, tl.num_programs(0)):
        chunk, head = chunks + 1 + work // HEADS * 4, tl.cast(work % HEADS, tl.int64)
        token, real = (tl.load(chunk) + r).to(tl.int64), r < tl.load(chunk + 1)
        key_head = head // (HEADS // KEY_HEADS)
        q = tl.load(qkv + (key_head * tokens + token[:, None]) * PADDED + i, real[:, None], 0.0)
        key_head += KEY_HEADS
        k = tl.load(qkv + (key_head * tokens + token[:, None]) * PADDED + i, real[:, None], 0.0)
        gate = gates + token * GATE_STRIDE + head
        strength = tl.sigmoid(tl.load(gate, real, 0.0).to(tl.float32))
        step = tl.load(gate + HEADS, real, 0.0).to(tl.float32) + tl.load(step_bias + head)
        decay = tl.where(real, -tl.exp(tl.load(log_rates + head)) * softplus(step), 0.0)
        decay = tl.where(decay < STRONGEST_DECAY, STRONGEST_DECAY, decay)
        since = tl.cumsum(decay, 0)
        tl.store(fades + work * (2 * CHUNK) + r, tl.exp(since))
        tl.store(fades + work * (2 * CHUNK) + CHUNK + r, tl.exp(tl.sum(decay) - since))

        behind = r[:, None] - r[None, :]
        between = tl.exp(tl.where(behind >= 0, since[:, None] - since[None, :], float("-inf")))
        rows = mixes + (head * tokens + token[:, None]) * (2 * CHUNK) + r[None, :]
        tl.store(rows + CHUNK, tl.dot(q, k.T) * between, real[:, None])
        lower = tl.where(behind > 0, tl.dot(k, k.T) * between * strength[:, None], 0.0)
        tl.store(rows, _inverse(lower) * strength[None, :], real[:, None])


@triton.jit
def _save_inputs(
    x: tl.tensor,
    inputs: tl.tensor,
    run: tl.tensor,
    head: tl.tensor,
    STRIDE: tl.constexpr,
    TAPS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """For all of a run's saves at once, oldest input first, since any of them may overwrite the
    source, and an early one reads the source's later inputs."""
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    WIDTH: tl.constexpr = 2 * KEY_DIM + VALUE_DIM
    first, source = tl.load(run), tl.load(run + 1).to(tl.int64)
    stretch, part = tl.arange(0, 16)[:, None] // 4, tl.arange(0, 16)[:, None] % 4
    wanted, i = (stretch < STRETCHES) & (part < 3), tl.arange(0, PADDED)[None, :]
    end = tl.load(run + 3 + 2 * stretch, wanted, 0).to(tl.int64)
    slot = tl.load(run + 4 + 2 * stretch, wanted, 0).to(tl.int64)
    wanted = (slot > 0) & (i < tl.where(part < 2, KEY_DIM, VALUE_DIM))
    within = tl.where(part < 2, head // (HEADS // KEY_HEADS) * KEY_DIM, head * VALUE_DIM)
    for tap in range(TAPS - 1):
        token = end - (TAPS - 1) + tap
        kept = ((source * HEADS + head) * (TAPS - 1) + end - first + tap) * WIDTH + part * KEY_DIM
        place = tl.where(token >= first, x + token * STRIDE + part * KEYS + within, inputs + kept)
        exists = (token >= first) | (source > 0)
        row = tl.load(place + i, wanted & exists, 0.0, cache_modifier=".cg")
        tl.debug_barrier()
        kept = ((slot * HEADS + head) * (TAPS - 1) + tap) * WIDTH + part * KEY_DIM
        tl.store(inputs + kept + i, row, wanted)


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["runs"])
def delta_scan(
    x: tl.tensor,
    qkv: tl.tensor,
    mixes: tl.tensor,
    fades: tl.tensor,
    matrices: tl.tensor,
    inputs: tl.tensor,
    out: tl.tensor,
    runs: tl.tensor,
    tokens: int,
    STRIDE: tl.constexpr,
    TAPS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PADDED: tl.constexpr,
    PADDED_KEY: tl.constexpr,
    ROWS: tl.constexpr,
    STAGES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Takes ROWS rows of a head's matrix through a run, and leaves in `out` what the tokens read.

    Tokens are columns here, so that each product's left side is a result still in registers.
    """
    BLOCKS: tl.constexpr = (VALUE_DIM + ROWS - 1) // ROWS
    SLOT: tl.constexpr = HEADS * VALUE_DIM * KEY_DIM
    works, c, i = tl.load(runs) * (HEADS * BLOCKS), tl.arange(0, CHUNK), tl.arange(0, PADDED_KEY)
    for work in range(tl.program_id(0), works, tl.num_programs(0)):
        run = runs + 1 + work // (HEADS * BLOCKS) * (3 + 2 * STRETCHES)
        head = tl.cast(work // BLOCKS % HEADS, tl.int64)
        j = work % BLOCKS * ROWS + tl.arange(0, ROWS)
        start, source = tl.load(run), tl.load(run + 1)
        cells = matrices + (head * VALUE_DIM + j[:, None]) * KEY_DIM + i[None, :]
        inside = (j < VALUE_DIM)[:, None] & (i < KEY_DIM)[None, :]
        matrix = tl.load(cells + source.to(tl.int64) * SLOT, inside & (source > 0), 0.0)
        matrix *= 1 / HEADROOM
        if work % BLOCKS == 0:  # Before the wait: `delta_convolve`, which read them, has ended.
            _save_inputs(
                x, inputs, run, head, STRIDE, TAPS, KEY_HEADS, HEADS, KEY_DIM, VALUE_DIM, PADDED
            )
        tl.debug_barrier()  # A save may overwrite what another thread has just read.
        wait_for_inputs(PDL)
        queries = qkv + head // (HEADS // KEY_HEADS) * tokens * PADDED
        keys = queries + tl.cast(tokens, tl.int64) * (KEY_HEADS * PADDED)
        values = qkv + (2 * KEY_HEADS + head) * tokens * PADDED
        own_mixes = mixes + head * tokens * (2 * CHUNK)
        own_fades = fades + (tl.load(run + 2) * HEADS + head) * (2 * CHUNK)
        for stretch in range(STRETCHES):
            end, slot = tl.load(run + 3 + 2 * stretch), tl.load(run + 4 + 2 * stretch)
            for first in tl.range(start, end, CHUNK, num_stages=STAGES):
                token = (first + c)[:, None]
                real = token < end
                q = tl.load(queries + token * PADDED + i[None, :], real, 0.0)
                k = tl.load(keys + token * PADDED + i[None, :], real, 0.0)
                v = tl.load(values + token * PADDED + j[None, :], real, 0.0)
                solution = tl.load(own_mixes + token * (2 * CHUNK) + c[None, :], real, 0.0)
                reading = tl.load(own_mixes + token * (2 * CHUNK) + CHUNK + c[None, :], real, 0.0)
                fade = own_fades + (first - start) // CHUNK * (HEADS * 2 * CHUNK)
                since, until = tl.load(fade + c)[None, :], tl.load(fade + CHUNK + c)[None, :]
                whole = tl.load(fade + CHUNK - 1)

                before = matrix.to(tl.float16)
                # Multiplying the values apart is faster than getting them into registers.
                added = tl.dot(v.T, solution.T)
                added = tl.dot((tl.dot(before, k.T) * -since).to(tl.float16), solution.T, added)
                read = tl.dot(before, q.T) * since
                matrix = tl.dot((added * until).to(tl.float16), k, matrix * whole)
                read = tl.dot(added.to(tl.float16), reading.T, read) * (HEADROOM * KEY_DIM**-0.5)
                place = out + (token.to(tl.int64) * HEADS + head) * VALUE_DIM + j[None, :]
                tl.store(place, read.to(out.dtype.element_ty).T, real & (j < VALUE_DIM)[None, :])
            own_fades += tl.cdiv(end - start, CHUNK) * (HEADS * 2 * CHUNK)
            start = end
            if slot > 0:
                tl.store(cells + slot.to(tl.int64) * SLOT, matrix * HEADROOM, inside)
    if tl.program_id(0) == 0:  # Even if it was idle.
        wait_for_inputs(PDL)


@triton.jit(do_not_specialize_on_alignment=["chunks"])
def delta_finish(
    x: tl.tensor,
    norm: tl.tensor,
    out: tl.tensor,
    chunks: tl.tensor,
    STRIDE: tl.constexpr,
    EPS: tl.constexpr,
    CHANNELS: tl.constexpr,
    HEADS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PADDED_VALUE: tl.constexpr,
    BLOCKS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The gated norm, in place."""
    ROWS: tl.constexpr = CHUNK // BLOCKS
    works, j = tl.load(chunks) * (BLOCKS * HEADS), tl.arange(0, PADDED_VALUE)[None, :]
    scale = tl.load(norm + j, j < VALUE_DIM, 0.0).to(tl.float32)
    _wait_unless_idle(works, PDL)
    for work in range(tl.program_id(0), works, tl.num_programs(0)):
        chunk, head = chunks + 1 + work // (BLOCKS * HEADS) * 4, work % HEADS
        r = work // HEADS % BLOCKS * ROWS + tl.arange(0, ROWS)[:, None]
        token, mask = (tl.load(chunk) + r).to(tl.int64), (r < tl.load(chunk + 1)) & (j < VALUE_DIM)
        place = out + (token * HEADS + head) * VALUE_DIM + j
        read = tl.load(place, mask, 0.0).to(tl.float32)
        z = tl.load(x + token * STRIDE + CHANNELS + head * VALUE_DIM + j, mask, 0.0).to(tl.float32)
        read *= tl.rsqrt(tl.sum(read * read, 1, keep_dims=True) / VALUE_DIM + EPS) * scale
        tl.store(place, read * silu(z), mask)
