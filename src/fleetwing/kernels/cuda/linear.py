"""The matrix product. With few tokens it is bound by reading the weights, and our kernels do that
faster than cuBLAS, with their neighbours fused in. With many, cuBLAS takes over."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fleetwing.kernels.cuda.activation import gate_pairs
from fleetwing.kernels.cuda.card import (
    Card,
    ceil_div,
    is_last_to_arrive,
    power_of_two,
    wait_for_inputs,
)
from fleetwing.kernels.cuda.linear_hopper import few_tokens_on_hopper
from fleetwing.kernels.cuda.linear_many import linear_many
from fleetwing.kernels.cuda.norm import rms_norm, to_fp8
from fleetwing.kernels.cuda.products import tile_product, vector_product, weight_rows
from fleetwing.kernels.cuda.quantized import unpack
from fleetwing.kernels.cuda.tiles import Tile, linear_tile, quantized_tile, vector_tile
from fleetwing.ops.norm import Norm
from fleetwing.ops.quantized import Rows


@triton.jit
def _finish(
    y: tl.tensor,
    bias: tl.tensor | None,
    residual: tl.tensor | None,
    out: tl.tensor,
    rows: tl.tensor,
    places: tl.tensor,
    mask: tl.tensor,
    GATE: tl.constexpr,
) -> None:
    if bias is not None:
        y += tl.load(bias + rows).to(tl.float32)[None, :]
    if GATE is not None:
        y = gate_pairs(y, GATE)
    if residual is not None:
        y += tl.load(residual + places, mask).to(tl.float32)
    tl.store(out + places, y, mask)


@triton.jit
def _one_token(
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor | None,
    zeros: tl.tensor | None,
    GROUP: tl.constexpr,
    bias: tl.tensor | None,
    residual: tl.tensor | None,
    out: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GATE: tl.constexpr,
    norm_weight: tl.tensor | None,
    EPS: tl.constexpr,
    OFFSET: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    rows, outputs = weight_rows(tl.program_id(0), OUTPUTS, ROWS, GATE)
    y = vector_product(
        x, weight, scales, zeros, GROUP, rows, norm_weight, EPS, OFFSET, INPUTS, BLOCK, PDL
    )
    places = outputs[None, :]
    _finish(y[None, :], bias, residual, out, rows, places, places < OUTPUTS, GATE)


@triton.jit(do_not_specialize=["count"])
def _few_tokens(
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor | None,
    zeros: tl.tensor | None,
    GROUP: tl.constexpr,
    bias: tl.tensor | None,
    residual: tl.tensor | None,
    out: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GATE: tl.constexpr,
    count: int,
    partials: tl.tensor | None,
    counters: tl.tensor,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    SPLITS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    SPAN: tl.constexpr = INPUTS // SPLITS
    tiles = tl.cdiv(count, TOKENS)
    tile, split = tl.program_id(0) // SPLITS, tl.program_id(0) % SPLITS
    rows, outputs = weight_rows(tile // tiles, OUTPUTS, ROWS, GATE)
    tokens = tile % tiles * TOKENS + tl.arange(0, TOKENS)
    wait_for_inputs(PDL)
    x, real = x + tokens * INPUTS, tokens < count
    y = tile_product(x, real, weight, scales, zeros, GROUP, rows, split * SPAN, SPAN, INPUTS, BLOCK)
    places = tokens[:, None] * OUTPUTS + outputs[None, :]
    mask = real[:, None] & (outputs < OUTPUTS)[None, :]
    if SPLITS == 1:
        _finish(y, bias, residual, out, rows, places, mask, GATE)
    else:
        within = tl.arange(0, TOKENS)[:, None] * ROWS + tl.arange(0, ROWS)[None, :]
        parts = partials + tile * (SPLITS * TOKENS * ROWS) + within
        tl.store(parts + split * (TOKENS * ROWS), y)
        if is_last_to_arrive(counters + tile, SPLITS):
            # Added in a fixed order, so that the result does not depend on who came last.
            total = tl.load(parts, cache_modifier=".cg")
            for other in tl.static_range(1, SPLITS):
                total += tl.load(parts + other * (TOKENS * ROWS), cache_modifier=".cg")
            _finish(total, bias, residual, out, rows, places, mask, GATE)


def linear(
    card: Card,
    x: Tensor,
    weight: Rows,
    bias: Tensor | None = None,
    *,
    norm: Norm | None = None,
    gate: str | None = None,
    residual: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    x, matrix = x.contiguous(), unpack(card, weight)
    count, (rows, inputs), plain = len(x), weight.shape, isinstance(weight, Tensor)
    if count == 1:
        tile: Tile | None = vector_tile(rows, inputs, plain)
    elif isinstance(weight, Tensor):
        tile = linear_tile(card, power_of_two(count), rows, inputs, x.itemsize)
    else:
        tile = quantized_tile(card, power_of_two(count), weight, x.itemsize)
    if tile is None:
        return linear_many(card, x, weight, bias, norm, gate, residual, out)

    outputs = rows // 2 if gate else rows
    out = x.new_empty(count, outputs) if out is None else out
    residual = None if residual is None else residual.contiguous()
    common = (bias, residual, out, inputs, outputs, gate)
    tiles = ceil_div(rows, tile.rows) * ceil_div(count, tile.tokens)
    if count == 1:
        sizes = (*(norm or (None, None, None)), tile.rows, tile.block)
        card.launch(_one_token, (tiles,), x, *matrix, *common, *sizes, **tile.options)
        return out

    x_scales = None
    if tile.fp8:
        x, x_scales = to_fp8(card, x, norm)
    elif norm is not None:
        x = rms_norm(card, x, norm)
    partials = None
    if tile.splits > 1:
        partials = x.new_empty(tiles, tile.splits, tile.tokens, tile.rows, dtype=torch.float32)
    grid, sizes = (tiles * tile.splits,), (tile.tokens, tile.rows, tile.block, tile.splits)
    args = (*common, count, partials, card.counters(tiles), *sizes)
    if tile.fp8 or (card.gluon and plain and inputs % tile.block == 0):
        operands = (x, x_scales, *matrix[:2])
        card.launch(few_tokens_on_hopper, grid, *operands, *args, tile.stages, num_warps=tile.warps)
    else:
        card.launch(_few_tokens, grid, x, *matrix, *args, **tile.options)
    return out
