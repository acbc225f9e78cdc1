"""The matrix product. With few tokens it is bound by reading the weights, and our kernels do that
faster than cuBLAS, with their neighbours fused in. With many, cuBLAS takes over, unless fusing
saves a pass over the result."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fleetwing.kernels.cuda.activation import gate_pairs
from fleetwing.kernels.cuda.card import (
    Card,
    ceil_div,
    is_last_to_arrive,
    wait_for_inputs,
)
from fleetwing.kernels.cuda.linear_hopper import few_tokens_on_hopper
from fleetwing.kernels.cuda.linear_many import linear_many
from fleetwing.kernels.cuda.linear_many_hopper import launch_many
from fleetwing.kernels.cuda.nibbles import nibble_product
from fleetwing.kernels.cuda.norm import rms_norm, to_fp8
from fleetwing.kernels.cuda.products import tile_product, vector_product, weight_rows
from fleetwing.kernels.cuda.quantized import unpack
from fleetwing.kernels.cuda.tiles import Tile, choose_tile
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
    if zeros is not None and GROUP >= 32 and BLOCK > 1024:  # Enough runs for several warps.
        y = nibble_product(
            x, weight, scales, zeros, GROUP, rows, norm_weight, EPS, OFFSET, INPUTS, BLOCK, PDL
        )
    else:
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
    tile = choose_tile(card, len(x), weight, x.itemsize, gate is not None)
    if tile is None or (tile.kernel == "many" and out is not None):
        return linear_many(card, x.contiguous(), weight, bias, norm, gate, residual, out)
    return linear_in_tiles(card, tile, x.contiguous(), weight, bias, norm, gate, residual, out)


def linear_in_tiles(
    card: Card,
    tile: Tile,
    x: Tensor,
    weight: Rows,
    bias: Tensor | None,
    norm: Norm | None,
    gate: str | None,
    residual: Tensor | None,
    out: Tensor | None,
) -> Tensor:
    """`linear`, cut as `tile` says."""
    count, (rows, inputs), matrix = len(x), weight.shape, unpack(card, weight)
    outputs = rows // 2 if gate else rows
    out = x.new_empty(count, outputs) if out is None else out
    residual = None if residual is None else residual.contiguous()
    common = (bias, residual, out, inputs, outputs, gate)
    tiles = ceil_div(rows, tile.rows) * ceil_div(count, tile.tokens)
    if tile.tokens == 1:
        sizes = (*(norm or (None, None, None)), tile.rows, tile.block)
        card.launch(_one_token, (tiles,), x, *matrix, *common, *sizes, **tile.options)
        return out

    x_scales = None
    if tile.fp8:
        x, x_scales = to_fp8(card, x, norm)
    elif norm is not None:
        x = rms_norm(card, x, norm, early=True)
    if tile.kernel == "many":
        launch_many(card, tile, x, x_scales, *matrix[:2], bias, residual, out, gate)
        return out

    partials = None
    if tile.splits > 1:
        partials = x.new_empty(tiles, tile.splits, tile.tokens, tile.rows, dtype=torch.float32)
    grid, sizes = (tiles * tile.splits,), (tile.tokens, tile.rows, tile.block, tile.splits)
    args = (*common, count, partials, card.counters(tiles), *sizes)
    if tile.kernel == "few":
        values, format = matrix[0], None
        if not (isinstance(weight, Tensor) or tile.fp8):
            format = weight.format
            values = values if format == "int4" else values.view(torch.uint16)
        operands = (x, x_scales, values, *matrix[1:], format)
        card.launch(few_tokens_on_hopper, grid, *operands, *args, tile.stages, num_warps=tile.warps)
    else:
        card.launch(_few_tokens, grid, x, *matrix, *args, **tile.options)
    return out
