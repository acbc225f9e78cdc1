"""The matrix product. With few tokens it is bound by reading the weights, and our kernels do that
faster than cuBLAS, with their neighbours fused in. With many, cuBLAS takes over."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from fleetwing.kernels.cuda.activation import gate_pairs, gated
from fleetwing.kernels.cuda.card import (
    Card,
    ceil_div,
    is_last_to_arrive,
    power_of_two,
    wait_for_inputs,
)
from fleetwing.kernels.cuda.norm import rms_norm
from fleetwing.kernels.cuda.products import prefetch, tile_product, vector_product, weight_rows
from fleetwing.kernels.cuda.tiles import linear_tile, vector_tile
from fleetwing.ops.norm import Norm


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
    weights = weight + rows.to(tl.int64)[:, None] * INPUTS
    y = vector_product(x, weights, norm_weight, EPS, OFFSET, INPUTS, BLOCK, PDL)
    places = outputs[None, :]
    _finish(y[None, :], bias, residual, out, rows, places, places < OUTPUTS, GATE)


@triton.jit(do_not_specialize=["count"])
def _few_tokens(
    x: tl.tensor,
    weight: tl.tensor,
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
    PREFETCH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    SPAN: tl.constexpr = INPUTS // SPLITS
    tiles = tl.cdiv(count, TOKENS)
    tile, split = tl.program_id(0) // SPLITS, tl.program_id(0) % SPLITS
    rows, outputs = weight_rows(tile // tiles, OUTPUTS, ROWS, GATE)
    weights = weight + rows.to(tl.int64) * INPUTS
    tokens = tile % tiles * TOKENS + tl.arange(0, TOKENS)
    if PDL and PREFETCH:
        prefetch(weights, split * SPAN, INPUTS, PREFETCH)
    wait_for_inputs(PDL)
    y = tile_product(
        x + tl.minimum(tokens, count - 1) * INPUTS, weights, split * SPAN, SPAN, INPUTS, BLOCK
    )
    places = tokens[:, None] * OUTPUTS + outputs[None, :]
    mask = (tokens < count)[:, None] & (outputs < OUTPUTS)[None, :]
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
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    norm: Norm | None = None,
    gate: str | None = None,
    residual: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    x = x.contiguous()
    count, (rows, inputs) = len(x), weight.shape
    if norm is not None and count > 1:
        x, norm = rms_norm(card, x, norm), None
    tile = (
        vector_tile(rows, inputs)
        if count == 1
        else linear_tile(card, power_of_two(count), rows, inputs, x.itemsize)
    )
    if tile is None:
        return _with_cublas(card, x, weight, bias, gate, residual, out)

    outputs = rows // 2 if gate else rows
    if out is None:
        out = x.new_empty(count, outputs)
    if residual is not None:
        residual = residual.contiguous()
    common = (x, weight, bias, residual, out, inputs, outputs, gate)
    blocks = ceil_div(rows, tile.rows)
    if count == 1:
        normalize = norm or (None, None, None)
        card.launch(
            _one_token, (blocks,), *common, *normalize, tile.rows, tile.block, **tile.options
        )
        return out
    tiles = blocks * ceil_div(count, tile.tokens)
    partials = None
    if tile.splits > 1:
        partials = x.new_empty(tiles, tile.splits, tile.tokens, tile.rows, dtype=torch.float32)
    card.launch(
        _few_tokens,
        (tiles * tile.splits,),
        *(*common, count, partials, card.counters(tiles)),
        *(tile.tokens, tile.rows, tile.block, tile.splits, tile.prefetch),
        **tile.options,
    )
    return out


def _with_cublas(
    card: Card,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    gate: str | None,
    residual: Tensor | None,
    out: Tensor | None,
) -> Tensor:
    if bias is None and gate is None:
        if out is None and residual is not None:
            return residual.addmm_(x, weight.T)
        if out is not None and residual is None and x.is_cuda and out.dtype != x.dtype:
            return torch.mm(x, weight.T, out_dtype=out.dtype, out=out)
    y = F.linear(x, weight, bias)
    if gate is not None:
        y = gated(card, y, gate)
    if residual is not None:
        y += residual
    return y if out is None else out.copy_(y)
