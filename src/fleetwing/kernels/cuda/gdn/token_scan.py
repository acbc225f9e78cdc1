"""The batch-invariant scan of the delta rule and of Mamba-2: token by token, in float32.

Prompts and decoding run this one kernel, so no result depends on where a run begins or ends. The
rows of a state do not affect each other, so many warps share even a single prompt.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fleetwing.kernels.cuda.device_info import DeviceInfo, ceil_div, power_of_two, wait_for_inputs
from fleetwing.kernels.cuda.gdn.chunked import SEGMENTS
from fleetwing.kernels.cuda.gdn.plan import GdnPlanSizes

CELLS = 1024  # Of a state, for each warp.
STAGES = 5  # Tokens in the pipeline of loads.


class Columns(NamedTuple):
    """Where a token's first query, key and value are in its row, and the groups that share keys."""

    queries: int
    keys: int
    values: int
    groups: int


@triton.jit
def _matvec(matrix: tl.tensor, vector: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(matrix * vector, 1), 1)


@triton.jit(do_not_specialize_on_alignment=["short_runs", "saves", "long_runs"])
def scan_tokens(
    x: tl.tensor,
    gates: tl.tensor,
    skip: tl.tensor | None,
    matrices: tl.tensor,
    out: tl.tensor,
    short_runs: tl.tensor,
    saves: tl.tensor,
    long_runs: tl.tensor,
    STRIDE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    GROUPS: tl.constexpr,
    HEADS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEY_DIM: tl.constexpr,
    PADDED_KEY: tl.constexpr,
    ROWS: tl.constexpr,
    STAGES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A job is ROWS rows of one head's state S for one run, which stay in registers throughout.

    `gates` is [tokens, HEADS, 2]: a decay and a strength. The delta rule decays S, adds
    strength * (v - S k) k.T, and outputs S q. With `skip` it is Mamba-2, which adds
    strength * v k.T, and outputs S q + skip * v.
    """
    BLOCKS: tl.constexpr = (VALUE_DIM + ROWS - 1) // ROWS
    SLOT: tl.constexpr = HEADS * VALUE_DIM * KEY_DIM
    # The state is held as [ROWS, PARTS, LINE], which keeps most of a row's sum within a thread.
    LINE: tl.constexpr = min(PADDED_KEY, 32)
    i = tl.arange(0, PADDED_KEY // LINE)[None, :, None] * LINE + tl.arange(0, LINE)[None, None, :]
    longs = tl.load(long_runs)
    jobs = (longs + tl.load(short_runs)) * (HEADS * BLOCKS)
    for job in range(tl.program_id(0), jobs, tl.num_programs(0)):
        index, head = job // (HEADS * BLOCKS), job // BLOCKS % HEADS
        if index < longs:
            run = long_runs + 1 + index * (3 + 2 * SEGMENTS)
            first, source, end = tl.load(run), tl.load(run + 1), tl.load(run + 1 + 2 * SEGMENTS)
        else:
            run = short_runs + 1 + (index - longs) * 3
            first, source = tl.load(run), tl.load(run + 2)
            end = first + tl.load(run + 1)
        j = job % BLOCKS * ROWS + tl.arange(0, ROWS)
        in_value, in_key = (j < VALUE_DIM) | (VALUE_DIM % ROWS == 0), i < KEY_DIM
        v_at, k_at = head * VALUE_DIM + j, head // (HEADS // GROUPS) * KEY_DIM + i
        cells, inside = (
            matrices + v_at[:, None, None] * KEY_DIM + i,
            in_value[:, None, None] & in_key,
        )
        matrix = tl.load(cells + source.to(tl.int64) * SLOT, inside & (source > 0), 0.0)
        if skip is not None:
            passed = tl.load(skip + head)
        tl.debug_barrier()  # A save may overwrite what another thread has just read.
        wait_for_inputs(PDL)

        for token in tl.range(first, end, num_stages=STAGES):
            at = tl.cast(token, tl.int64)
            row, gate = x + at * STRIDE, gates + (at * HEADS + head) * 2
            q, k = (
                tl.load(row + QUERIES + k_at, in_key, 0.0),
                tl.load(row + KEYS + k_at, in_key, 0.0),
            )
            v, slot = tl.load(row + VALUES + v_at, in_value, 0.0), tl.load(saves + token)
            matrix *= tl.load(gate)
            error = v - _matvec(matrix, k) if skip is None else v
            matrix = tl.fma((tl.load(gate + 1) * error)[:, None, None], k, matrix)
            read = _matvec(matrix, q)
            if skip is not None:
                read += passed * v
            tl.store(out + at * (HEADS * VALUE_DIM) + v_at, read, in_value)
            if slot > 0:
                tl.store(cells + slot.to(tl.int64) * SLOT, matrix, inside)
    if tl.program_id(0) == 0:  # Even if it was idle.
        wait_for_inputs(PDL)


def launch_token_scan(
    gpu: DeviceInfo,
    x: Tensor,
    columns: Columns,
    gates: Tensor,
    skip: Tensor | None,
    matrices: Tensor,
    out: Tensor,
    plan: Tensor,
    sizes: GdnPlanSizes,
    max_runs: int,
) -> None:
    """Run `scan_tokens` over the plan's short and long runs. `x` is contiguous and in float32."""
    _, heads, value_dim, key_dim = matrices.shape
    padded = power_of_two(key_dim)
    rows = min(power_of_two(value_dim), max(CELLS // padded, 1))
    gpu.launch(
        scan_tokens,
        (min(max_runs * heads * ceil_div(value_dim, rows), 32 * gpu.multiprocessors),),
        *(x, gates, skip, matrices, out, plan, plan[sizes.saves_at :], plan[sizes.long_at :]),
        *(x.shape[1], *columns, heads, value_dim, key_dim, padded, rows, STAGES),
        num_warps=1,
    )
