"""The attention ops: choose and launch the prefill and decode kernels. See plan.py for terms."""

import math
from typing import Any

import torch
from torch import Tensor

from fleetwing.kernels.cuda.attention import invariant_plan
from fleetwing.kernels.cuda.attention.decode import decode_attention
from fleetwing.kernels.cuda.attention.decode_hopper import decode_attention_hopper
from fleetwing.kernels.cuda.attention.invariant import invariant_attention
from fleetwing.kernels.cuda.attention.merge import merge_members
from fleetwing.kernels.cuda.attention.plan import plan_sizes
from fleetwing.kernels.cuda.attention.prefill import prefill_attention
from fleetwing.kernels.cuda.attention.prefill_hopper import prefill_attention_hopper
from fleetwing.kernels.cuda.attention.tile_sizes import (
    HOPPER_PREFILL_TILES,
    decode_tile,
    hopper_decode_buffers,
    invariant_programs,
    invariant_tile,
    prefill_tile,
    suits_hopper_decode,
)
from fleetwing.kernels.cuda.attention.widening import widen_spans, workspace_keys
from fleetwing.kernels.cuda.device_info import DeviceInfo, power_of_two
from fleetwing.kernels.cuda.quant.formats import unpack
from fleetwing.ops.attention import CacheView
from fleetwing.ops.quantized import Rows


def attend(
    gpu: DeviceInfo, q: Tensor, cache: Rows, view: CacheView, scale: float, softcap: float = 0.0
) -> Tensor:
    return _attend(gpu, q, cache, view, scale, softcap)


def attend_gated(
    gpu: DeviceInfo, q: Tensor, cache: Rows, view: CacheView, scale: float, gate: Tensor
) -> Tensor:
    gate = gate if gate.stride(2) == 1 else gate.contiguous()
    return _attend(gpu, q, cache, view, scale, gate=gate)


def attend_or_sink(
    gpu: DeviceInfo,
    q: Tensor,
    cache: Rows,
    view: CacheView,
    rows: Tensor,
    positions: Tensor,
    scale: float,
    sinks: Tensor,
) -> Tensor:
    return _attend(gpu, q, cache, view, scale, sinks=sinks.contiguous())


def _attend(
    gpu: DeviceInfo,
    q: Tensor,
    cache: Rows,
    view: CacheView,
    scale: float,
    softcap: float = 0.0,
    sinks: Tensor | None = None,
    gate: Tensor | None = None,
) -> Tensor:
    """Run prefill attention if the step has query blocks, then decode attention and the merge.

    With PDL the first two run side by side: decode takes the SMs that prefill leaves.
    """
    spec, q = view.spec, q.contiguous()
    if gpu.invariant:
        return _attend_invariantly(gpu, q, cache, view, scale, softcap, sinks, gate)
    sizes = plan_sizes(gpu, spec, len(q), view.max_entries, view.plain)
    group, dim = spec.heads // spec.kv_heads, spec.head_dim
    padded_group, padded_dim = power_of_two(group), max(power_of_two(dim), 16)
    out = torch.empty_like(q)
    partials = q.new_empty(sizes.partials, spec.heads, dim, dtype=torch.float32)
    partial_lse = q.new_empty(sizes.partials, spec.heads, dtype=torch.float32)
    scale, softcap = scale / math.log(2), softcap / math.log(2)
    values, scales, _, _ = unpack(gpu, cache)
    tensors = (view.table, view.plan, out, partials, partial_lse)
    common = (*tensors, view.table.stride(0), scale, spec.kv_heads, group, dim)
    epilogue = (sinks, gate, None if gate is None else gate.stride()[:2])

    if not view.plain:
        grid, where = (gpu.multiprocessors,), (sizes.members_at, sizes.q_blocks_at)
        rows, block = HOPPER_PREFILL_TILES.get(dim, (0, 0))
        usual = scale > 0 and not softcap and (scales is None or sizes.spans_at) and q.itemsize == 2
        # Hopper's kernel applies the sliding window's mask to the first block of keys only.
        fits = sizes.q_block_rows == rows and not (spec.window and rows // group > block)
        if gpu.gluon and usual and fits:
            # Warp-specialized functions take no None, so unread tensors stand in for absent ones.
            extras = (partial_lse if sinks is None else sinks, out if gate is None else gate)
            last = (*where, *extras, (spec.window or 0, sinks is not None, epilogue[2]), block)
            widened = {} if scales is None else _widen(gpu, q, values, scales, view, sizes.spans_at)
            args = (q, values, *common, *last)
            gpu.launch(prefill_attention_hopper, grid, *args, **widened, num_warps=4)
        else:
            tile = prefill_tile(gpu, sizes.q_block_rows, padded_dim, q.itemsize)
            own = (*where, softcap, spec.window or 0, padded_dim, tile.rows, tile.block, *epilogue)
            gpu.launch(prefill_attention, grid, q, values, scales, *common, *own, **tile.options)

    tile = decode_tile(sizes.streamed, max(padded_group, 16), padded_dim, q.itemsize)
    merged = max(2048 * tile.warps // (padded_group * padded_dim), 1)
    grid, counters = (
        (sizes.kv_splits * spec.kv_heads,),
        gpu.counters(sizes.partials * spec.kv_heads),
    )
    beside = int(not view.plain)
    if not softcap and q.itemsize == 2 and suits_hopper_decode(gpu, spec, view.max_entries):
        # With an 8-bit cache it also takes few rows, which have many partials.
        at_once = max((2048 if scales is None else 4096) // (padded_group * dim), 1)
        tiling = (padded_group, *hopper_decode_buffers(spec), at_once)
        inputs = (q, values, scales, *common, counters, beside)
        gpu.launch(decode_attention_hopper, grid, *inputs, *tiling, *epilogue, num_warps=1)
    else:
        # Bulk prefetches need 16-byte alignment.
        prefetch = 32 if sizes.streamed and dim % 8 == 0 else 0
        gpu.launch(
            decode_attention,
            grid,
            *(q, values, scales, *common, counters, beside, softcap),
            *(padded_group, padded_dim, tile.rows, tile.block, merged, prefetch, tile.stages == 1),
            *epilogue,
            **tile.options,
        )
    if not view.plain:
        gpu.launch(
            merge_members,
            (min(view.max_entries * spec.kv_heads, 16 * gpu.multiprocessors // tile.warps),),
            *(*tensors[1:], sizes.members_at, sizes.counts_at, spec.kv_heads, group, dim),
            *(padded_group, padded_dim, min(merged, 4), *epilogue),
            num_warps=tile.warps,
        )
    return out


def _widen(
    gpu: DeviceInfo, q: Tensor, codes: Any, scales: Tensor, view: CacheView, spans_at: int
) -> dict[str, Any]:
    """Widen the plan's spans. Returns what Hopper's prefill kernel takes for an 8-bit cache."""
    workspace = q.new_empty(workspace_keys(view.spec, len(q)), *codes.shape[1:])
    gpu.launch(
        widen_spans,
        (6 * gpu.multiprocessors,),
        *(codes, scales, view.table, view.plan, workspace, view.table.stride(0), spans_at),
        *(view.spec.kv_heads, view.spec.head_dim),
    )
    return {"scales": scales, "workspace": workspace, "spans_at": spans_at}


def _attend_invariantly(
    gpu: DeviceInfo,
    q: Tensor,
    cache: Rows,
    view: CacheView,
    scale: float,
    softcap: float,
    sinks: Tensor | None,
    gate: Tensor | None,
) -> Tensor:
    """Launch the batch-invariant kernel for the step's query blocks, if any, and its decodes."""
    spec, out = view.spec, torch.empty_like(q)
    sizes = invariant_plan.plan_sizes(spec, len(q), view.max_entries, view.plain)
    group, dim = spec.heads // spec.kv_heads, spec.head_dim
    padded_group, padded_dim = power_of_two(group), max(power_of_two(dim), 16)
    partials = q.new_empty(sizes.decodes, spec.heads, dim, dtype=torch.float32)
    partial_stats = q.new_empty(sizes.decodes, spec.heads, 2, dtype=torch.float32)
    counters = gpu.counters(1 + sizes.decodes * spec.kv_heads)
    tensors = (q, *unpack(gpu, cache)[:2], view.table, view.plan, out, partials, partial_stats)
    unroll = min(max(8192 // (padded_group * padded_dim), 1), 8)
    for decode in [True] if view.plain else [False, True]:
        tile = invariant_tile(gpu, spec, q.itemsize, view.max_entries if decode else None)
        gpu.launch(
            invariant_attention,
            (invariant_programs(gpu, tile),),
            *(*tensors, counters, view.table.stride(0)),
            invariant_plan.DECODES_AT if decode else sizes.q_blocks_at,
            *(scale / math.log(2), softcap / math.log(2), spec.window or 0, spec.kv_heads, group),
            *(dim, padded_group, padded_dim, decode, tile.rows, tile.block, invariant_plan.SEGMENT),
            *(unroll, sinks, gate, None if gate is None else gate.stride()[:2]),
            enable_fp_fusion=False,
            **tile.options,
        )
    return out
