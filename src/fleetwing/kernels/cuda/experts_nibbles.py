"""One token times 4-bit experts, int4 or MXFP4. A thread decodes runs of 32 from several rows.

Unlike in nibbles.py, lanes may belong to different experts. Plain linears keep that narrower
version, since with a fused norm it takes 80 registers where this takes 120.
"""

import triton
import triton.language as tl

from fleetwing.kernels.cuda import mxfp4
from fleetwing.kernels.cuda.card import wait_for_inputs
from fleetwing.kernels.cuda.mxfp4 import stack

LIFT = tl.constexpr(2.0**90)  # Of the inputs, so that products with tiny codes are not subnormal.


@triton.jit
def _fetch(
    weight: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor | None,
    GROUP: tl.constexpr,
    rows: tl.tensor,
    runs: tl.tensor,
    RUNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    rows, runs = rows.to(tl.int64), tl.minimum(runs, RUNS - 1)[:, None]
    at = (rows * RUNS + runs)[:, :, None] * 4 + tl.arange(0, 4)
    words = tl.load(weight.to(tl.pointer_type(tl.uint32)) + at, eviction_policy="evict_first")
    groups = rows * (RUNS * 32 // GROUP) + runs // (GROUP // 32)
    steps = tl.load(scales + groups)
    origins = steps  # A stand-in, since a tuple cannot hold None.
    if zeros is not None:
        origins = tl.load(zeros + groups)
    return words, steps, origins


@triton.jit
def _load_runs(x: tl.tensor, runs: tl.tensor, RUNS: tl.constexpr) -> tl.tensor:
    """[lanes, 1, 32] in float32. Loaded at once, a run would be spread over four threads."""
    at = (x + runs * 32)[:, None, None] + tl.arange(0, 8)
    mask = (runs < RUNS)[:, None, None]
    a, b = tl.load(at, mask, 0.0), tl.load(at + 8, mask, 0.0)
    c, d = tl.load(at + 16, mask, 0.0), tl.load(at + 24, mask, 0.0)
    values = tl.permute(stack(a, b, c, d), (0, 1, 3, 2))
    return tl.reshape(values, (runs.shape[0], 1, 32)).to(tl.float32)


@triton.jit
def _in_place(words: tl.tensor) -> tl.tensor:
    """Masked where it lies, code j reads as a subnormal float: itself times 2 ** (4 j - 149)."""
    codes = stack(words & 0xF, words & 0xF0, words & 0xF00, words & 0xF000)
    return codes.to(tl.float32, bitcast=True)


@triton.jit
def _in_order(codes: tl.tensor) -> tl.tensor:
    """[lanes, rows, word, j, half] -> [lanes, rows, 32]"""
    return tl.reshape(tl.permute(codes, (0, 1, 2, 4, 3)), (codes.shape[0], codes.shape[1], 32))


@triton.jit
def nibble_product(
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor | None,
    GROUP: tl.constexpr,
    rows: tl.tensor,
    norm_weight: tl.tensor | None,
    EPS: tl.constexpr,
    OFFSET: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> tl.tensor:
    """[lanes, rows] of the weight, times norm(x) -> each lane's part of the sums.

    Every BLOCK / 32 lanes share out the same rows. Without a norm, each may have an `x` of its own.
    """
    RUNS: tl.constexpr = INPUTS // 32
    STEP: tl.constexpr = BLOCK // 32
    lanes = tl.arange(0, rows.shape[0]) % STEP
    ahead = _fetch(weight, scales, zeros, GROUP, rows, lanes, RUNS)
    wait_for_inputs(PDL)
    total, squares = tl.zeros(rows.shape, tl.float32), tl.zeros((rows.shape[0], 1), tl.float32)
    for first in range(0, RUNS, STEP):
        words, steps, origins = ahead
        values = _load_runs(x, first + lanes, RUNS)
        if EPS is not None:
            squares += tl.sum(values * values, 2)
        if norm_weight is None:
            values *= LIFT
        else:
            values *= _load_runs(norm_weight, first + lanes, RUNS) * LIFT + LIFT * OFFSET
        if zeros is None:
            codes = _in_order(mxfp4.widen(mxfp4.pairs_of(words)))
            total += tl.sum(codes * values, 2) * mxfp4.power(steps)
        else:
            codes = _in_order(tl.join(_in_place(words), _in_place(words >> 16)))
            j = tl.arange(0, 32) % 4
            down = tl.where(j % 2 == 0, 1.0, 2.0**-4) * tl.where(j < 2, 1.0, 2.0**-8)
            shift = origins.to(tl.float32) * (tl.sum(values, 2) * 2.0**-126)
            total += (tl.sum(codes * (values * down), 2) * 2.0**23 - shift) * steps
        # Fetched any earlier, they would take the registers of other warps, which hide the wait.
        if RUNS > STEP and first + STEP < RUNS:
            ahead = _fetch(weight, scales, zeros, GROUP, rows, first + STEP + lanes, RUNS)
    total *= 2.0**36
    if EPS is not None:
        total *= tl.rsqrt(tl.sum(squares) / INPUTS + EPS)
    return total
