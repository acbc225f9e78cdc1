"""The expert ops: choose and launch the GEMV or grouped GEMM kernels."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fleetwing.kernels.cuda.device_info import DeviceInfo, ceil_div
from fleetwing.kernels.cuda.moe.gemv import moe_gemv_down, moe_gemv_up
from fleetwing.kernels.cuda.moe.grouped_gemm import (
    COUNTER_STRIDE,
    PAIRS_PER_PROGRAM,
    combine_local_pairs,
    combine_pairs,
    grouped_gemm,
    sort_pairs,
)
from fleetwing.kernels.cuda.moe.grouped_hopper import launch_grouped
from fleetwing.kernels.cuda.moe.tile_sizes import (
    down_tile,
    grouped_tiles,
    is_mxfp4,
    persistent_tile,
    up_tile,
    uses_4bit_gemv,
)
from fleetwing.kernels.cuda.norm import to_fp8
from fleetwing.kernels.cuda.quant.formats import unpack
from fleetwing.kernels.cuda.quant.mxfp4 import RUN
from fleetwing.kernels.cuda.quant.packed import packed_arguments, uses_packed_gemv
from fleetwing.ops.norm import Norm
from fleetwing.ops.quantized import FP8_BLOCK, Quantized, Rows


class ExpertGemm(NamedTuple):
    """One of an expert MLP's two projections. `stack` is [experts, outputs, inputs]."""

    stack: Rows
    bias: Tensor | None
    gate: str | None
    squared: bool = False  # Squared ReLU follows, in place of a gate.
    input_weights: Tensor | None = None  # [tokens, top_k]: they scale its input.

    @property
    def padded_inputs(self) -> int:
        inputs = self.stack.shape[2]
        return inputs + -inputs % RUN.value if is_mxfp4(self.stack) else inputs

    def arguments(self, gpu: DeviceInfo, special: Callable[[Rows], bool]) -> tuple[Any, ...]:
        """A kernel's weight arguments. `special` says if it has its own loop for this format."""
        stack = self.stack
        if isinstance(stack, Quantized) and special(stack):
            return stack.values, stack.scales, stack.zeros, stack.group, True, self.bias
        return *unpack(gpu, stack), False, self.bias

    def gemv_arguments(self, gpu: DeviceInfo) -> tuple[Any, ...]:
        if uses_packed_gemv(self.stack):
            return *packed_arguments(gpu, self.stack), False, self.bias
        return self.arguments(gpu, uses_4bit_gemv)


def experts(
    gpu: DeviceInfo,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Rows,
    down: Rows,
    activation: str,
    *,
    norm: Norm | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    gemms = ExpertGemm(gate_up, None, activation), ExpertGemm(down, None, None)
    return _run_experts(gpu, x, ids, weights, *gemms, norm, residual)


def clamped_experts(
    gpu: DeviceInfo,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Rows,
    down: Rows,
    gate_up_bias: Tensor,
    down_bias: Tensor | None,
    *,
    norm: Norm | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    gemms = ExpertGemm(gate_up, gate_up_bias, "clamped"), ExpertGemm(down, down_bias, None)
    return _run_experts(gpu, x, ids, weights, *gemms, norm, residual)


def squared_relu_experts(
    gpu: DeviceInfo,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    up: Rows,
    down: Rows,
    *,
    norm: Norm | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    gemms = ExpertGemm(up, None, None, squared=True), ExpertGemm(down, None, None)
    return _run_experts(gpu, x, ids, weights, *gemms, norm, residual)


def input_weighted_experts(
    gpu: DeviceInfo,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Rows,
    down: Rows,
    activation: str,
    *,
    norm: Norm | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    up = ExpertGemm(gate_up, None, activation, input_weights=weights.contiguous())
    return _run_experts(gpu, x, ids, None, up, ExpertGemm(down, None, None), norm, residual)


def local_experts(
    gpu: DeviceInfo,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Rows,
    down: Rows,
    biases: tuple[Tensor | None, Tensor | None],
    activation: str | None,
    weighs_input: bool,
    num_experts: int,
    *,
    norm: Norm | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """Always by grouped GEMMs, since their sort leaves out the ids outside the stacks."""
    x, ids, weights = x.contiguous(), ids.contiguous(), weights.contiguous()
    residual = None if residual is None else residual.contiguous()
    (count, top_k), (size, hidden, _), out = ids.shape, down.shape, torch.empty_like(x)
    before, after = (weights, None) if weighs_input else (None, weights)
    up = ExpertGemm(gate_up, biases[0], activation, activation is None, before)
    gemms = up, ExpertGemm(down, biases[1], None)
    results = _grouped_experts(gpu, x, ids, *gemms, norm, size / num_experts)
    gpu.launch(
        combine_local_pairs,
        (count, ceil_div(hidden, 1024)),
        *(results, ids, after, residual, out, size, hidden, top_k, 1024),
    )
    return out


def _run_experts(
    gpu: DeviceInfo,
    x: Tensor,
    ids: Tensor,
    weights: Tensor | None,
    up: ExpertGemm,
    down: ExpertGemm,
    norm: Norm | None,
    residual: Tensor | None,
) -> Tensor:
    """Sum each token's chosen experts by `weights`: two launches for one token, or else a sort."""
    x, ids = x.contiguous(), ids.contiguous()
    weights = None if weights is None else weights.contiguous()
    residual = None if residual is None else residual.contiguous()
    (count, top_k), (_, hidden, width), out = ids.shape, down.stack.shape, torch.empty_like(x)
    if count != 1 or gpu.invariant:
        results = _grouped_experts(gpu, x, ids, up, down, norm)
        grid = (count, ceil_div(hidden, 1024))
        gpu.launch(combine_pairs, grid, results, weights, residual, out, hidden, top_k, 1024)
        return out

    intermediate, tile = x.new_empty(top_k, width), up_tile(up.stack, top_k)
    gpu.launch(
        moe_gemv_up,
        (ceil_div(up.stack.shape[1], tile.rows), top_k),
        *(x, ids, up.input_weights, *up.gemv_arguments(gpu), intermediate),
        *(*(norm or (None, None, None)), hidden, width, up.gate, tile.rows, tile.block),
        **tile.options,
    )
    tile = down_tile(down.stack, top_k)
    gpu.launch(
        moe_gemv_down,
        (ceil_div(hidden, tile.rows),),
        *(intermediate, ids, weights, *down.gemv_arguments(gpu), residual, out),
        *(hidden, width, top_k, tile.rows, tile.block),
        **tile.options,
    )
    return out


def _grouped_experts(
    gpu: DeviceInfo,
    x: Tensor,
    ids: Tensor,
    up: ExpertGemm,
    down: ExpertGemm,
    norm: Norm | None,
    share: float = 1.0,
) -> Tensor:
    """[tokens * top_k, hidden]: the output of each chosen expert for its token, unweighted.

    The stacks hold this `share` of the experts. The rows of any others are left unwritten.
    """
    (count, top_k), (size, hidden, width), pairs = ids.shape, down.stack.shape, ids.numel()
    stacks, persistent = (up.stack, down.stack), None
    if up.bias is None and down.bias is None and up.input_weights is None:
        persistent = persistent_tile(gpu, stacks, count, top_k * share)
    shapes = grouped_tiles(gpu, stacks, count, top_k * share)
    tokens = (persistent or shapes[0]).tokens
    most_tiles = min(pairs, size + pairs // tokens)
    lists, tiles = gpu.indices(size, pairs), gpu.indices(most_tiles + 1, 4)
    normed = x.new_empty(count, up.padded_inputs)
    gpu.launch(
        sort_pairs,
        (ceil_div(pairs, PAIRS_PER_PROGRAM.value) + count,),
        *(ids, lists, tiles, gpu.counters(size * COUNTER_STRIDE.value + 1), pairs, most_tiles),
        *(x, normed, *(norm or (None, None, None)), hidden, up.padded_inputs),
        *(is_mxfp4(up.stack), size, tokens),
        num_warps=8,
    )
    intermediate, results = x.new_empty(pairs, down.padded_inputs), x.new_empty(pairs, hidden)
    if persistent:
        buffers = intermediate, results
        launch_grouped(gpu, persistent, normed, stacks, up.gate, buffers, lists, tiles)
        return results
    for source, gemm, target, outputs, per_row, spread, tile in (
        (normed, up, intermediate, width, top_k, is_mxfp4(down.stack), shapes[0]),
        (intermediate, down, results, hidden, 1, False, shapes[1]),
    ):
        rows = target.shape[1] * (2 if gemm.gate else 1)
        inputs = to_fp8(gpu, source, None, FP8_BLOCK) if tile.fp8 else (source, None)
        gpu.launch(
            grouped_gemm,
            (most_tiles * ceil_div(rows, tile.rows),),
            *(*inputs, gemm.input_weights, *gemm.arguments(gpu, is_mxfp4)),
            *(target, lists, tiles, pairs, per_row),
            *(gemm.stack.shape[2], source.shape[1], outputs, target.shape[1]),
            *(gemm.gate, gemm.squared, spread, tokens, tile.rows, tile.block, tile.warps),
            **tile.options,
            enable_fp_fusion=not gpu.invariant,
        )
    return results
