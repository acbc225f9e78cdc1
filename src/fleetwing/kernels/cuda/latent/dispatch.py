"""The `attend_latent` op: it launches the kernels of both forms. See plan.py for terms."""

import math

import numpy as np
import torch
from torch import Tensor

from fleetwing.kernels.cuda.attention.prefill import prefill_attention
from fleetwing.kernels.cuda.attention.prefill_hopper import prefill_attention_hopper
from fleetwing.kernels.cuda.attention.tile_sizes import HOPPER_PREFILL_TILES, prefill_tile
from fleetwing.kernels.cuda.device_info import DeviceInfo, ceil_div
from fleetwing.kernels.cuda.latent import invariant_plan, tile_sizes
from fleetwing.kernels.cuda.latent import plan as usual_plan
from fleetwing.kernels.cuda.latent.absorbed import absorbed_attention
from fleetwing.kernels.cuda.latent.absorbed_hopper import absorbed_attention_hopper
from fleetwing.kernels.cuda.latent.expanded import expand_latents, fold_round, pad_queries
from fleetwing.kernels.cuda.latent.plan import (
    TILE_KEYS,
    TOKENS_AT,
    LatentPlanSizes,
    plan_sizes,
    rounds_to_launch,
)
from fleetwing.kernels.cuda.latent.projections import merge_and_project, store_and_absorb
from fleetwing.kernels.cuda.quant.formats import unpack
from fleetwing.ops.attention import Layout
from fleetwing.ops.drafts import Corrections
from fleetwing.ops.latent_attention import LatentRows, LatentShape, LatentView, Rotation
from fleetwing.ops.norm import Norm

STORED_TOKENS = 4  # For each program that writes the cache.
FOLDING_GRID = 16, 16  # Programs for each query block, and query blocks at once.


def plan_latent(
    gpu: DeviceInfo, layout: Layout, shape: LatentShape, dtype: torch.dtype
) -> np.ndarray:
    if gpu.invariant:
        return invariant_plan.plan_latent(gpu, layout, shape)
    return usual_plan.plan_latent(gpu, layout, shape, dtype)


def latent_corrections(
    gpu: DeviceInfo,
    plan: np.ndarray,
    layout: Layout,
    shape: LatentShape,
    dtype: torch.dtype,
    outcomes: int,
) -> Corrections:
    if gpu.invariant:
        return invariant_plan.latent_corrections(gpu, plan, layout, shape, outcomes)
    return usual_plan.latent_corrections(gpu, plan, layout, shape, dtype, outcomes)


def attend_latent(
    gpu: DeviceInfo,
    q: Tensor,
    kv: Tensor,
    cache: LatentRows,
    view: LatentView,
    rotation: Rotation,
    norm: Norm,
    up: Tensor,
    scale: float,
    picks: Tensor | None = None,
) -> Tensor:
    shape, count, up, scale = view.shape, len(q), up.contiguous(), scale / math.log(2)
    q, kv = (x if x.stride(1) == 1 else x.contiguous() for x in (q, kv))
    if gpu.invariant:
        out = q.new_empty(count, shape.heads, shape.value_dim)
        batched = invariant_plan.plan_sizes(gpu, shape, count)
        _attend_absorbed(gpu, q, kv, cache, view, rotation, norm, up, scale, picks, batched, out)
        return out.flatten(1)
    sizes = plan_sizes(gpu, shape, q.dtype, count, view.layout.plain)
    rounds = rounds_to_launch(view.layout, sizes)
    width = tile_sizes.expanded_spec(shape, q.dtype).head_dim if sizes.rounds else shape.value_dim
    out = q.new_empty(count, shape.heads, width)
    # Each form's buffers are freed before the next is allocated.
    _attend_absorbed(gpu, q, kv, cache, view, rotation, norm, up, scale, picks, sizes, out)
    if rounds:
        _attend_expanded(gpu, q, cache, view, rotation, up, scale, sizes, rounds, out)
    return out[:, :, : shape.value_dim].flatten(1)


def _attend_absorbed(
    gpu: DeviceInfo,
    q: Tensor,
    kv: Tensor,
    cache: LatentRows,
    view: LatentView,
    rotation: Rotation,
    norm: Norm,
    up: Tensor,
    scale: float,
    picks: Tensor | None,
    sizes: LatentPlanSizes | invariant_plan.InvariantLatentSizes,
    out: Tensor,
) -> None:
    """Store every token's latent, and write the absorbed tokens' rows of `out`."""
    heads, rank, rope_dim, nope_dim, value_dim, top_k = view.shape
    count, records = len(q), view.plan[TOKENS_AT:]
    latents, scales, _, _ = unpack(gpu, cache.latents)
    absorbed = q.new_empty(count, heads, rank + rope_dim)
    tile = tile_sizes.projection_tile(gpu, count, q.itemsize)
    programs = heads * (ceil_div(rank, tile.rows) + 1)
    parts = _parts(gpu, programs, ceil_div(count, tile.tokens))
    gpu.launch(
        store_and_absorb,
        (programs * parts + ceil_div(count, STORED_TOKENS),),
        *(q, kv, up, absorbed, latents, scales, cache.rope_keys, view.slots),
        *(rotation.table, rotation.positions, records, count, parts, q.stride(0), kv.stride(0)),
        *(*norm, heads, rank, rope_dim, nope_dim, value_dim, rotation.interleaved),
        *(tile.tokens, tile.rows, STORED_TOKENS),
        **tile.options,
    )

    partials = q.new_empty(sizes.partials, heads, rank)
    lse = q.new_empty(sizes.partials, heads, dtype=torch.float32)
    kernel, tile = absorbed_attention, tile_sizes.absorbed_tile(gpu, heads, q.itemsize)
    if tile_sizes.suits_hopper(gpu, view.shape, cache, q):
        kernel, tile = absorbed_attention_hopper, tile_sizes.hopper_tile(heads, scales is not None)
    merging = tile_sizes.merge_tile(q.itemsize)
    programs = heads * ceil_div(value_dim, merging.rows)
    parts = _parts(gpu, programs, ceil_div(count, merging.tokens))
    for batch in sizes.batches:
        gpu.launch(
            kernel,
            (ceil_div(heads, tile.rows), sizes.lanes),
            *(absorbed, latents, scales, cache.rope_keys, view.table, picks),
            *(view.plan[batch.lanes_at :], view.plan[batch.splits_at :], partials, lse),
            *(view.table.stride(0), scale, heads, rank, rope_dim, top_k, tile.rows, tile.block),
            **tile.options,
        )
        gpu.launch(
            merge_and_project,
            (programs, parts),
            *(partials, lse, up, out, view.plan[batch.records_at :], heads, rank, nope_dim),
            *(value_dim, out.shape[2], merging.tokens, merging.rows, merging.block, gpu.invariant),
            **merging.options,
        )


def _parts(gpu: DeviceInfo, programs: int, blocks: int) -> int:
    """How many sets of a projection's `programs` share its blocks of tokens."""
    return min(blocks, ceil_div(3 * gpu.multiprocessors, programs))


def _attend_expanded(
    gpu: DeviceInfo,
    q: Tensor,
    cache: LatentRows,
    view: LatentView,
    rotation: Rotation,
    up: Tensor,
    scale: float,
    sizes: LatentPlanSizes,
    rounds: int,
    out: Tensor,
) -> None:
    """Write the expanded entries' rows of `out`, which is [tokens, heads, padded size]."""
    _, rank, rope_dim, nope_dim, value_dim, _ = view.shape
    (count, heads, dim), capacity = out.shape, sizes.workspace_tiles * TILE_KEYS
    queries, rows = torch.empty_like(out), 4096 // dim
    gpu.launch(
        pad_queries,
        (ceil_div(count * heads, rows),),
        *(q, queries, rotation.table, rotation.positions, count, q.stride(0)),
        *(heads, rope_dim, nope_dim, dim, rotation.interleaved, rows),
    )
    workspace, places = q.new_empty(capacity, heads, 2, dim), gpu.indices(capacity)
    partials = q.new_empty(count if rounds > 1 else 1, heads, dim, dtype=torch.float32)
    partial_lse, out_lse = (partials.new_empty(len(partials), heads) for _ in range(2))
    latents, scales, _, _ = unpack(gpu, cache.latents)
    common = (places, view.plan, out, partials, partial_lse, capacity, scale, heads, 1, dim)
    expansion = tile_sizes.expansion_tile(dim, q.itemsize)
    hopper_rows, block = HOPPER_PREFILL_TILES.get(dim, (0, 0))
    hopper = gpu.gluon and q.itemsize == 2 and scale > 0 and sizes.q_block_rows == hopper_rows
    for round in range(rounds):
        gpu.launch(
            expand_latents,
            (2 * gpu.multiprocessors - 1,),  # So that no program always gets the same slice.
            *(latents, scales, cache.rope_keys, view.table, up, view.plan[sizes.tiles_at(round) :]),
            *(workspace, places, view.table.stride(0), heads, rank, rope_dim, nope_dim, value_dim),
            *(dim, TILE_KEYS, expansion.rows, expansion.block),
            **expansion.options,
        )
        grid, where = (gpu.multiprocessors,), (sizes.members_at, sizes.q_blocks_at(round))
        if hopper:  # Unread tensors stand in for the sinks and the gate.
            args = (*common, *where, partial_lse, out, (0, False, None), block)
            gpu.launch(prefill_attention_hopper, grid, queries, workspace, *args, num_warps=4)
        else:
            tile = prefill_tile(gpu, sizes.q_block_rows, dim, q.itemsize)
            own = (*common, *where, 0.0, 0, dim, tile.rows, tile.block, None, None, None)
            gpu.launch(prefill_attention, grid, queries, workspace, None, *own, **tile.options)
        if rounds > 1:
            results = (partials, partial_lse, out, out_lse, view.plan[where[1] :])
            gpu.launch(fold_round, FOLDING_GRID, *results, heads, dim, FOLDING_GRID[0], rows)
