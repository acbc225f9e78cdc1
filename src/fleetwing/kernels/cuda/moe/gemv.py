"""Experts for one token: two GEMV kernels that index the expert stacks, with no sorting."""

import triton
import triton.language as tl

from fleetwing.kernels.cuda.activation import gate_pairs, square_positive
from fleetwing.kernels.cuda.device_info import wait_for_inputs
from fleetwing.kernels.cuda.gemm.inner_loops import gemv_loop, weight_rows
from fleetwing.kernels.cuda.gemm.packed_loops import gemv_packed_loop
from fleetwing.kernels.cuda.moe.gemv_4bit import gemv_4bit_loop
from fleetwing.kernels.cuda.quant.packed import RUN, global_scales


@triton.jit
def moe_gemv_up(
    x: tl.tensor,
    ids: tl.tensor,
    input_weights: tl.tensor | None,
    weight: tl.tensor,
    scales: tl.tensor | None,
    zeros: tl.tensor | None,
    GROUP: tl.constexpr,
    FOUR_BIT: tl.constexpr,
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
    """One program multiplies norm(x) by ROWS gate and up rows of one chosen expert, and gates.

    `weight` is [experts, 2 * WIDTH, HIDDEN], `ids` is [top_k], and `out` is [top_k, WIDTH].
    Without a GATE there are only up rows, and squared ReLU. `input_weights`, [top_k], scale `x`.
    """
    SIDES: tl.constexpr = 1 if GATE is None else 2
    choice = tl.program_id(1)
    rows, outputs = weight_rows(tl.program_id(0), WIDTH, ROWS, GATE)
    wait_for_inputs(PDL)
    rows += tl.load(ids + choice).to(tl.int32) * SIDES * WIDTH
    if bias is not None:
        shift = tl.load(bias + rows)
    if GROUP is None:
        row_scales = global_scales(weight, rows)
        partials = gemv_packed_loop(
            x, weight, rows[None, :], norm_weight, EPS, OFFSET, HIDDEN, BLOCK, False
        )
        y = tl.sum(partials, 0) * row_scales
    elif FOUR_BIT:
        lanes = tl.broadcast_to(rows[None, :], (BLOCK // 32, ROWS))
        partials = gemv_4bit_loop(
            x, weight, scales, zeros, GROUP, lanes, norm_weight, EPS, OFFSET, HIDDEN, BLOCK, False
        )
        y = tl.sum(partials, 0)
    else:
        y = gemv_loop(
            x, weight, scales, zeros, GROUP, rows, norm_weight, EPS, OFFSET, HIDDEN, BLOCK, False
        )
    if input_weights is not None:
        y *= tl.load(input_weights + choice).to(tl.float32)
    if bias is not None:
        y += shift
    offsets = outputs[None, :]
    target = out + choice * WIDTH + offsets
    inner = square_positive(y[None, :]) if GATE is None else gate_pairs(y[None, :], GATE)
    tl.store(target, inner, offsets < WIDTH)


@triton.jit
def moe_gemv_down(
    x: tl.tensor,
    ids: tl.tensor,
    routing_weights: tl.tensor | None,
    weight: tl.tensor,
    scales: tl.tensor | None,
    zeros: tl.tensor | None,
    GROUP: tl.constexpr,
    FOUR_BIT: tl.constexpr,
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
    """One program computes ROWS outputs, from those rows of all the chosen experts.

    `x` is [TOP_K, WIDTH] and `weight` is [experts, HIDDEN, WIDTH]. The weighted sum over experts
    thus stays within a program. `ids` and `residual` are older than the previous kernel, which is
    never EARLY, so they and the first weights are requested before the PDL wait.
    """
    CHOICES: tl.constexpr = triton.next_power_of_2(TOP_K)
    PADDED_ROWS: tl.constexpr = triton.next_power_of_2(ROWS)
    first, own = tl.program_id(0) * ROWS, tl.arange(0, PADDED_ROWS)
    if FOUR_BIT or GROUP is None:  # Each choice gets LANES, which each cover all ROWS outputs.
        LANES: tl.constexpr = BLOCK // (RUN if GROUP is None else 32)
        i = tl.arange(0, CHOICES * LANES)
        choices, offsets = i // LANES, own[None, :]
        biased = (i % LANES == 0)[:, None]
    else:  # Flattened before padding, so that nine choices do not cost as much as sixteen.
        i = tl.arange(0, triton.next_power_of_2(ROWS * TOP_K))
        choices, offsets = i // ROWS, (i % ROWS)[:, None]
        biased = offsets >= 0
    if routing_weights is None:
        routing_weight = (choices < TOP_K).to(tl.float32)
    else:
        routing_weight = tl.load(routing_weights + choices, choices < TOP_K, 0.0).to(tl.float32)
    choices = tl.minimum(choices, TOP_K - 1)
    rows = tl.load(ids + choices).to(tl.int32)[:, None] * HIDDEN
    rows += tl.minimum(first + offsets, HIDDEN - 1)
    if bias is not None:
        shift = tl.load(bias + rows, biased, 0.0)
    mask = (own < ROWS) & (first + own < HIDDEN)
    if residual is not None:
        added = tl.load(residual + first + own, mask, cache_modifier=".cg")
    x += choices * WIDTH
    if GROUP is None:
        y = global_scales(weight, rows)
        y *= gemv_packed_loop(x[:, None], weight, rows, None, None, None, WIDTH, BLOCK, PDL)
    elif FOUR_BIT:
        y = gemv_4bit_loop(
            x, weight, scales, zeros, GROUP, rows, None, None, None, WIDTH, BLOCK, PDL
        )
    else:
        flat = tl.reshape(rows, i.shape)
        y = gemv_loop(
            x[:, None], weight, scales, zeros, GROUP, flat, None, None, None, WIDTH, BLOCK, PDL
        )[:, None]
    if bias is not None:
        y += shift
    y = tl.sum(tl.where(offsets == own[None, :], y * routing_weight[:, None], 0.0), 0)
    if residual is not None:
        y += added.to(tl.float32)
    tl.store(out + first + own, y, mask)
