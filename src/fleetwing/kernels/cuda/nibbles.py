"""One token times 4-bit weights, which is bound by instructions as much as by memory.

A thread takes a run of 32 inputs from each row of its program. It then prepares an input once for
all rows, and scales once for a run. Tensors are [runs, rows, ...]: where nothing is contiguous,
Triton spreads threads over the first axis.
"""

import triton
import triton.language as tl

from fleetwing.kernels.cuda.card import wait_for_inputs


@triton.jit
def _fours(x: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """[runs, rows, 4] -> four of [runs, rows]."""
    even, odd = tl.split(tl.reshape(x, (x.shape[0], x.shape[1], 2, 2)))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@triton.jit
def _fetch(
    weight: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    GROUP: tl.constexpr,
    rows: tl.tensor,
    runs: tl.tensor,
    INPUTS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Beyond the end of a row, its last run is repeated."""
    runs = tl.minimum(runs, INPUTS // 32 - 1)
    places = (rows * (INPUTS // 32) + runs)[:, :, None] * 4 + tl.arange(0, 4)[None, None, :]
    words = tl.load(weight.to(tl.pointer_type(tl.int32)) + places, eviction_policy="evict_first")
    groups = rows * (INPUTS // GROUP) + runs // (GROUP // 32)
    return words, tl.load(scales + groups), tl.load(zeros + groups)


@triton.jit
def _add_word(total: tl.tensor, word: tl.tensor, x: tl.tensor) -> tl.tensor:
    """total + 2**-59 * the dot product of a word's 8 codes with `x`, which is [runs, 1, 8].

    A nibble that is masked where it lies, in the low 24 bits, reads as a tiny float: its code times
    a power of 2. So it takes one instruction to decode.
    """
    even, odd = tl.split(tl.reshape(x, (x.shape[0], x.shape[1], 4, 2)))
    halves = _fours(even), _fours(odd)
    for i in tl.static_range(8):
        bits = (word if i < 6 else word >> 24) & (15 << 4 * (i % 6))
        lifted = halves[i % 2][i // 2] * 2.0 ** (90 - 4 * (i % 6))
        total += bits.to(tl.float32, bitcast=True) * lifted
    return total


@triton.jit
def nibble_product(
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    GROUP: tl.constexpr,
    rows: tl.tensor,
    norm_weight: tl.tensor | None,
    EPS: tl.constexpr,
    OFFSET: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> tl.tensor:
    """As `vector_product`, for groups that are a multiple of 32."""
    RUNS: tl.constexpr = BLOCK // 32
    rows, runs = rows.to(tl.int64)[None, :], tl.arange(0, RUNS)[:, None]
    ahead = _fetch(weight, scales, zeros, GROUP, rows, runs, INPUTS)
    wait_for_inputs(PDL)
    total, squares = tl.zeros((RUNS, rows.shape[1]), tl.float32), tl.zeros((RUNS, 1), tl.float32)
    for first in range(0, INPUTS // 32, RUNS):
        codes, steps, origins = ahead
        if INPUTS > BLOCK:  # noqa: SIM102  (Only the outer one is settled by the compiler.)
            if first + RUNS < INPUTS // 32:
                ahead = _fetch(weight, scales, zeros, GROUP, rows, first + RUNS + runs, INPUTS)
        words, products, sums = _fours(codes), tl.zeros_like(total), tl.zeros_like(squares)
        for word in tl.static_range(4):
            i = (first + runs)[:, :, None] * 32 + 8 * word + tl.arange(0, 8)[None, None, :]
            values = tl.load(x + i, i < INPUTS, 0.0).to(tl.float32)
            if EPS is not None:
                squares += tl.sum(values * values, 2)
                if norm_weight is not None:
                    values *= tl.load(norm_weight + i, i < INPUTS, 0.0).to(tl.float32) + OFFSET
            sums += tl.sum(values, 2)
            products = _add_word(products, words[word], values)
        total += (products * 2.0**59 - origins.to(tl.float32) * sums) * steps
    y = tl.sum(total, 0)
    if EPS is not None:
        y *= tl.rsqrt(tl.sum(squares, 0) / INPUTS + EPS)
    return y
