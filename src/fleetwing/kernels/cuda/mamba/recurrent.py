"""`selective_scan` token by token, for decode and other short runs."""

import triton
import triton.language as tl

from fleetwing.kernels.cuda.device_info import wait_for_inputs
from fleetwing.kernels.cuda.gdn.recurrent import softplus

WIDENED = tl.constexpr(2048)  # Columns for each program of `mamba_prepare`.


@triton.jit
def time_step(raw: tl.tensor, LOW: tl.constexpr, HIGH: tl.constexpr) -> tl.tensor:
    """Softplus, within the limits that are not None. A NaN stays one."""
    step = softplus(raw)
    if LOW is not None:
        step = tl.where(step < LOW, LOW, step)
    if HIGH is not None:
        step = tl.where(step > HIGH, HIGH, step)
    return step


@triton.jit
def mamba_prepare(
    x: tl.tensor,
    steps: tl.tensor,
    log_rates: tl.tensor,
    step_bias: tl.tensor,
    wide: tl.tensor,
    gates: tl.tensor,
    STEP_STRIDE: tl.constexpr,
    LOW: tl.constexpr,
    HIGH: tl.constexpr,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One token's inputs to the invariant `scan_tokens`: its `x` in float32, and its `gates`."""
    token, i = tl.program_id(0).to(tl.int64), tl.program_id(1) * WIDENED + tl.arange(0, WIDENED)
    wait_for_inputs(PDL)
    tl.store(wide + token * WIDTH + i, tl.load(x + token * WIDTH + i, i < WIDTH), i < WIDTH)
    if tl.program_id(1) == 0:
        heads = tl.arange(0, PADDED_HEADS)
        inside, own = heads < HEADS, gates + (token * HEADS + heads) * 2
        raw = tl.load(steps + token * STEP_STRIDE + heads, inside, 0.0).to(tl.float32)
        step = time_step(raw + tl.load(step_bias + heads, inside, 0.0), LOW, HIGH)
        tl.store(own, tl.exp(-tl.exp(tl.load(log_rates + heads, inside, 0.0)) * step), inside)
        tl.store(own + 1, step, inside)


@triton.jit(do_not_specialize_on_alignment=["saves"])
def mamba_recurrent(
    x: tl.tensor,
    steps: tl.tensor,
    log_rates: tl.tensor,
    step_bias: tl.tensor,
    skip: tl.tensor,
    matrices: tl.tensor,
    out: tl.tensor,
    runs: tl.tensor,
    saves: tl.tensor,
    STEP_STRIDE: tl.constexpr,
    LOW: tl.constexpr,
    HIGH: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    GROUPS: tl.constexpr,
    STATE_DIM: tl.constexpr,
    PADDED_STATE: tl.constexpr,
    ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A job is ROWS rows of one head's state for one run, which stay in registers throughout."""
    BLOCKS: tl.constexpr = (HEAD_DIM + ROWS - 1) // ROWS
    VALUES: tl.constexpr = HEADS * HEAD_DIM
    KEYS: tl.constexpr = GROUPS * STATE_DIM
    i = tl.arange(0, PADDED_STATE)[None, :]
    for job in range(tl.program_id(0), tl.load(runs) * (HEADS * BLOCKS), tl.num_programs(0)):
        run, head = runs + 1 + job // (HEADS * BLOCKS) * 3, job // BLOCKS % HEADS
        first, count, source = tl.load(run), tl.load(run + 1), tl.load(run + 2)
        j = job % BLOCKS * ROWS + tl.arange(0, ROWS)[:, None]
        v_at, b_at = head * HEAD_DIM + j, VALUES + head // (HEADS // GROUPS) * STATE_DIM + i
        cells, inside = matrices + v_at * STATE_DIM + i, (j < HEAD_DIM) & (i < STATE_DIM)
        own = cells + source.to(tl.int64) * (VALUES * STATE_DIM)
        matrix = tl.load(own, inside & (source > 0), 0.0)
        rate, bias = tl.exp(tl.load(log_rates + head)), tl.load(step_bias + head)
        passed = tl.load(skip + head)
        tl.debug_barrier()  # A save may overwrite what another thread has just read.
        wait_for_inputs(PDL)

        for token in range(first, first + count):
            at = tl.cast(token, tl.int64)
            row, slot = x + at * (VALUES + 2 * KEYS), tl.load(saves + token)
            v = tl.load(row + v_at, j < HEAD_DIM, 0.0).to(tl.float32)
            b = tl.load(row + b_at, i < STATE_DIM, 0.0).to(tl.float32)
            c = tl.load(row + KEYS + b_at, i < STATE_DIM, 0.0).to(tl.float32)
            raw = tl.load(steps + at * STEP_STRIDE + head).to(tl.float32)
            step = time_step(raw + bias, LOW, HIGH)
            matrix = matrix * tl.exp(-rate * step) + (v * step) * b
            tl.store(cells + slot.to(tl.int64) * (VALUES * STATE_DIM), matrix, inside & (slot > 0))
            read = tl.sum(matrix * c, 1, keep_dims=True) + passed * v
            tl.store(out + at * VALUES + v_at, read, j < HEAD_DIM)
    if tl.program_id(0) == 0:  # Even if it was idle.
        wait_for_inputs(PDL)
