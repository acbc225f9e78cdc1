"""One token's experts: two kernels that read them where they lie."""

import triton
import triton.language as tl

from fleetwing.kernels.cuda.activation import gate_pairs
from fleetwing.kernels.cuda.card import wait_for_inputs
from fleetwing.kernels.cuda.experts_nibbles import nibble_product
from fleetwing.kernels.cuda.products import vector_product, weight_rows


@triton.jit
def one_token_up(
    x: tl.tensor,
    ids: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor | None,
    zeros: tl.tensor | None,
    GROUP: tl.constexpr,
    NIBBLES: tl.constexpr,
    bias: tl.tensor | None,
    out: tl.tensor,
    norm_weight: tl.tensor | None,
    EPS: tl.constexpr,
    OFFSET: tl.constexpr,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    GATE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    choice = tl.program_id(1)
    rows, outputs = weight_rows(tl.program_id(0), WIDTH, ROWS, GATE)
    wait_for_inputs(PDL)
    rows += tl.load(ids + choice).to(tl.int32) * 2 * WIDTH
    if bias is not None:
        shift = tl.load(bias + rows)
    if NIBBLES:
        lanes = tl.broadcast_to(rows[None, :], (BLOCK // 32, ROWS))
        parts = nibble_product(
            x, weight, scales, zeros, GROUP, lanes, norm_weight, EPS, OFFSET, HIDDEN, BLOCK, False
        )
        y = tl.sum(parts, 0)
    else:
        y = vector_product(
            x, weight, scales, zeros, GROUP, rows, norm_weight, EPS, OFFSET, HIDDEN, BLOCK, False
        )
    if bias is not None:
        y += shift
    places = outputs[None, :]
    tl.store(out + choice * WIDTH + places, gate_pairs(y[None, :], GATE), places < WIDTH)


@triton.jit
def one_token_down(
    x: tl.tensor,
    ids: tl.tensor,
    shares: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor | None,
    zeros: tl.tensor | None,
    GROUP: tl.constexpr,
    NIBBLES: tl.constexpr,
    bias: tl.tensor | None,
    residual: tl.tensor | None,
    out: tl.tensor,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Each program makes ROWS outputs, from those rows of all the chosen experts."""
    CHOICES: tl.constexpr = triton.next_power_of_2(TOP_K)
    PLACES: tl.constexpr = triton.next_power_of_2(ROWS)
    first, own = tl.program_id(0) * ROWS, tl.arange(0, PLACES)
    if NIBBLES:  # Each choice has its lanes, and each lane has all the outputs.
        i = tl.arange(0, CHOICES * (BLOCK // 32))
        choices, places = i // (BLOCK // 32), own[None, :]
        biased = (i % (BLOCK // 32) == 0)[:, None]
    else:  # ROWS need be no power of two, so that nine choices do not cost what sixteen would.
        i = tl.arange(0, triton.next_power_of_2(ROWS * TOP_K))
        choices, places = i // ROWS, (i % ROWS)[:, None]
        biased = places >= 0
    share = tl.load(shares + choices, choices < TOP_K, 0.0).to(tl.float32)
    choices = tl.minimum(choices, TOP_K - 1)
    rows = tl.load(ids + choices).to(tl.int32)[:, None] * HIDDEN
    rows += tl.minimum(first + places, HIDDEN - 1)
    if bias is not None:
        shift = tl.load(bias + rows, biased, 0.0)
    x += choices * WIDTH
    if NIBBLES:
        y = nibble_product(
            x, weight, scales, zeros, GROUP, rows, None, None, None, WIDTH, BLOCK, PDL
        )
    else:
        flat = tl.reshape(rows, i.shape)
        y = vector_product(
            x[:, None], weight, scales, zeros, GROUP, flat, None, None, None, WIDTH, BLOCK, PDL
        )[:, None]
    if bias is not None:
        y += shift
    y = tl.sum(tl.where(places == own[None, :], y * share[:, None], 0.0), 0)
    mask = (own < ROWS) & (first + own < HIDDEN)
    if residual is not None:
        y += tl.load(residual + first + own, mask).to(tl.float32)
    tl.store(out + first + own, y, mask)
