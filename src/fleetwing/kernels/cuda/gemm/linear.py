"""The `linear` op: its dispatch, and its Triton GEMV and small-batch GEMM.

With few tokens a linear is bound by reading its weights. These kernels read them faster than
cuBLAS, and fuse the bias, gated activation and residual. With many tokens cuBLAS takes over, unless
fusing saves a pass over the result, or results must be batch-invariant (invariant_tiles.py).

`x` is [tokens, INPUTS] and `out` is [tokens, OUTPUTS]. The weight is [OUTPUTS, INPUTS], or with a
GATE [2 * OUTPUTS, INPUTS], gate rows first. quant/formats.py describes its four arguments.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fleetwing.kernels.cuda.activation import gate_pairs
from fleetwing.kernels.cuda.device_info import (
    DeviceInfo,
    ceil_div,
    is_last_to_arrive,
    wait_for_inputs,
)
from fleetwing.kernels.cuda.gemm.cublas import cublas_linear
from fleetwing.kernels.cuda.gemm.gemv_hopper import launch_small_gemv, small_gemv_tile
from fleetwing.kernels.cuda.gemm.gemv_int4 import gemv_int4_loop
from fleetwing.kernels.cuda.gemm.inner_loops import gemm_loop, gemv_loop, weight_rows
from fleetwing.kernels.cuda.gemm.invariant_tiles import invariant_tile
from fleetwing.kernels.cuda.gemm.large_batch_hopper import launch_large_batch
from fleetwing.kernels.cuda.gemm.packed_loops import gemv_packed_loop
from fleetwing.kernels.cuda.gemm.small_batch_hopper import small_batch_gemm_hopper
from fleetwing.kernels.cuda.gemm.tile_sizes import choose_tile
from fleetwing.kernels.cuda.norm import rms_norm, to_fp8
from fleetwing.kernels.cuda.quant.formats import unpack
from fleetwing.kernels.cuda.quant.packed import global_scales, packed_arguments, uses_packed_gemv
from fleetwing.kernels.cuda.tile import Tile
from fleetwing.ops.norm import Norm
from fleetwing.ops.quantized import FP8_BLOCK, Rows

SLICE_TOKENS = 1024  # The most for one launch of a small-batch kernel, which bounds its partials.


@triton.jit
def _epilogue(
    y: tl.tensor,
    bias: tl.tensor | None,
    residual: tl.tensor | None,
    out: tl.tensor,
    rows: tl.tensor,
    offsets: tl.tensor,
    mask: tl.tensor,
    GATE: tl.constexpr,
) -> None:
    """Apply the bias, gated activation and residual to `y`, [tokens, rows], and store it."""
    if bias is not None:
        y += tl.load(bias + rows).to(tl.float32)[None, :]
    if GATE is not None:
        y = gate_pairs(y, GATE)
    if residual is not None:
        y += tl.load(residual + offsets, mask).to(tl.float32)
    tl.store(out + offsets, y, mask)


@triton.jit
def _gemv(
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
    """One program multiplies ROWS rows of the weight by the single token, with RMSNorm fused in."""
    rows, outputs = weight_rows(tl.program_id(0), OUTPUTS, ROWS, GATE)
    if GROUP is None:
        row_scales = global_scales(weight, rows)
        lanes = gemv_packed_loop(
            x, weight, rows[None, :], norm_weight, EPS, OFFSET, INPUTS, BLOCK, PDL
        )
        y = tl.sum(lanes, 0) * row_scales
    elif zeros is not None and GROUP >= 32 and BLOCK > 1024:  # Enough work for several warps.
        y = gemv_int4_loop(
            x, weight, scales, zeros, GROUP, rows, norm_weight, EPS, OFFSET, INPUTS, BLOCK, PDL
        )
    else:
        y = gemv_loop(
            x, weight, scales, zeros, GROUP, rows, norm_weight, EPS, OFFSET, INPUTS, BLOCK, PDL
        )
    offsets = outputs[None, :]
    _epilogue(y[None, :], bias, residual, out, rows, offsets, offsets < OUTPUTS, GATE)


@triton.jit(do_not_specialize=["count"])
def _small_batch_gemm(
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
    """One program computes a [TOKENS, ROWS] tile, over 1 / SPLITS of the inputs (split-K).

    With several splits, each stores its float32 sums in `partials`, [tiles, SPLITS, TOKENS, ROWS],
    and the last to arrive adds them up and runs the epilogue.
    """
    SPAN: tl.constexpr = INPUTS // SPLITS
    tiles = tl.cdiv(count, TOKENS)
    tile, split = tl.program_id(0) // SPLITS, tl.program_id(0) % SPLITS
    rows, outputs = weight_rows(tile // tiles, OUTPUTS, ROWS, GATE)
    tokens = tile % tiles * TOKENS + tl.arange(0, TOKENS)
    wait_for_inputs(PDL)
    x, valid = x + tokens * INPUTS, tokens < count
    y = gemm_loop(x, valid, weight, scales, zeros, GROUP, rows, split * SPAN, SPAN, INPUTS, BLOCK)
    offsets = tokens[:, None] * OUTPUTS + outputs[None, :]
    mask = valid[:, None] & (outputs < OUTPUTS)[None, :]
    if SPLITS == 1:
        _epilogue(y, bias, residual, out, rows, offsets, mask, GATE)
    else:
        within = tl.arange(0, TOKENS)[:, None] * ROWS + tl.arange(0, ROWS)[None, :]
        parts = partials + tile * (SPLITS * TOKENS * ROWS) + within
        tl.store(parts + split * (TOKENS * ROWS), y)
        if is_last_to_arrive(counters + tile, SPLITS):
            # A fixed order keeps the result independent of which program came last.
            acc = tl.load(parts, cache_modifier=".cg")
            for other in tl.static_range(1, SPLITS):
                acc += tl.load(parts + other * (TOKENS * ROWS), cache_modifier=".cg")
            _epilogue(acc, bias, residual, out, rows, offsets, mask, GATE)


def linear(
    gpu: DeviceInfo,
    x: Tensor,
    weight: Rows,
    bias: Tensor | None = None,
    *,
    norm: Norm | None = None,
    gate: str | None = None,
    residual: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    if norm is None or x.stride(1) != 1:  # The norm's kernel takes strided rows.
        x = x.contiguous()
    # Only GEMV reads a row of a slice at any alignment or stride.
    if gpu.invariant and len(x) == 1:
        x = (x[0].clone() if x.data_ptr() % 16 else x[0])[None]
    if small := small_gemv_tile(gpu, x, weight, norm, gate is not None):
        return launch_small_gemv(gpu, small, x, weight, bias, norm, gate, residual, out)
    choose = invariant_tile if gpu.invariant else choose_tile
    tile = choose(gpu, len(x), weight, x.itemsize, gate is not None)
    if tile is None or (tile.kernel == "large_batch" and out is not None and not gpu.invariant):
        return cublas_linear(gpu, x, weight, bias, norm, gate, residual, out)
    if tile.kernel == "large_batch" or len(x) <= SLICE_TOKENS:
        return linear_in_tiles(gpu, tile, x, weight, bias, norm, gate, residual, out)
    out = x.new_empty(len(x), weight.shape[0] // (2 if gate else 1)) if out is None else out
    for first in range(0, len(x), SLICE_TOKENS):
        own = slice(first, first + SLICE_TOKENS)
        added = None if residual is None else residual[own]
        linear_in_tiles(gpu, tile, x[own], weight, bias, norm, gate, added, out[own])
    return out


def linear_in_tiles(
    gpu: DeviceInfo,
    tile: Tile,
    x: Tensor,
    weight: Rows,
    bias: Tensor | None,
    norm: Norm | None,
    gate: str | None,
    residual: Tensor | None,
    out: Tensor | None,
) -> Tensor:
    """Run `linear` with the kernel and the sizes that `tile` gives."""
    count, (rows, inputs) = len(x), weight.shape
    packed = tile.tokens == 1 and uses_packed_gemv(weight)
    matrix: tuple[Any, ...] = (packed_arguments if packed else unpack)(gpu, weight)
    outputs = rows // 2 if gate else rows
    out = x.new_empty(count, outputs) if out is None else out
    residual = None if residual is None else residual.contiguous()
    common = (bias, residual, out, inputs, outputs, gate)
    tiles = ceil_div(rows, tile.rows) * ceil_div(count, tile.tokens)
    if tile.tokens == 1:
        sizes = (*(norm or (None, None, None)), tile.rows, tile.block)
        gpu.launch(_gemv, (tiles,), x, *matrix, *common, *sizes, **tile.options)
        return out

    x_scales = None
    if tile.fp8:
        x, x_scales = to_fp8(gpu, x, norm, FP8_BLOCK if tile.fp8 == "group" else None)
    elif norm is not None:
        x = rms_norm(gpu, x, norm, early=True)
    # Whether the compiler fuses a multiplication and an addition depends on the code around them.
    options: dict[str, Any] = {"enable_fp_fusion": not gpu.invariant}
    if tile.kernel == "large_batch":
        factors = (x, x_scales, matrix[0], matrix[1])
        launch_large_batch(gpu, tile, *factors, bias, residual, out, gate, **options)
        return out

    partials = None
    if tile.splits > 1:
        partials = x.new_empty(tiles, tile.splits, tile.tokens, tile.rows, dtype=torch.float32)
    grid, sizes = (tiles * tile.splits,), (tile.tokens, tile.rows, tile.block, tile.splits)
    args = (*common, count, partials, gpu.counters(tiles), *sizes)
    if tile.kernel == "small_batch":
        values, format = matrix[0], None
        if not (isinstance(weight, Tensor) or tile.fp8):
            format = weight.format
            values = values if format == "int4" else values.view(torch.uint16)
        operands = (x, x_scales, values, *matrix[1:], format)
        gpu.launch(
            small_batch_gemm_hopper,
            grid,
            *operands,
            *args,
            tile.stages,
            num_warps=tile.warps,
            **options,
        )
    else:
        gpu.launch(_small_batch_gemm, grid, x, *matrix, *args, **tile.options, **options)
    return out
