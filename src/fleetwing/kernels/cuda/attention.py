"""Causal attention over token slots. attention_plan.py says what tiles, pieces and parts are."""

import math

import torch
from torch import Tensor

from fleetwing.kernels.cuda.attention_hopper import attend_tiles_on_hopper
from fleetwing.kernels.cuda.attention_pieces import attend_pieces
from fleetwing.kernels.cuda.attention_pieces_hopper import attend_pieces_on_hopper
from fleetwing.kernels.cuda.attention_plan import sections
from fleetwing.kernels.cuda.attention_sizes import (
    HOPPER_TILES,
    piece_tile,
    prompt_tile,
    suits_hopper_pieces,
)
from fleetwing.kernels.cuda.attention_tiles import attend_tiles
from fleetwing.kernels.cuda.card import Card, power_of_two
from fleetwing.kernels.cuda.quantized import unpack
from fleetwing.ops.attention import CacheView
from fleetwing.ops.quantized import Rows


def attend(
    card: Card, q: Tensor, cache: Rows, view: CacheView, scale: float, softcap: float = 0.0
) -> Tensor:
    return _attend(card, q, cache, view, scale, softcap)


def attend_gated(
    card: Card, q: Tensor, cache: Rows, view: CacheView, scale: float, gate: Tensor
) -> Tensor:
    gate = gate if gate.stride(2) == 1 else gate.contiguous()
    return _attend(card, q, cache, view, scale, gate=gate)


def attend_or_sink(
    card: Card,
    q: Tensor,
    cache: Rows,
    view: CacheView,
    rows: Tensor,
    positions: Tensor,
    scale: float,
    sinks: Tensor,
) -> Tensor:
    return _attend(card, q, cache, view, scale, sinks=sinks.contiguous())


def _attend(
    card: Card,
    q: Tensor,
    cache: Rows,
    view: CacheView,
    scale: float,
    softcap: float = 0.0,
    sinks: Tensor | None = None,
    gate: Tensor | None = None,
) -> Tensor:
    spec, q = view.spec, q.contiguous()
    sizes = sections(card, spec, len(q), view.max_entries, view.plain)
    group, dim = spec.heads // spec.kv_heads, spec.head_dim
    padded_group, padded_dim = power_of_two(group), max(power_of_two(dim), 16)
    out = torch.empty_like(q)
    parts = q.new_empty(sizes.parts, spec.heads, dim, dtype=torch.float32)
    part_weights = q.new_empty(sizes.parts, spec.heads, dtype=torch.float32)
    scale, softcap = scale / math.log(2), softcap / math.log(2)
    values, scales, _, _ = unpack(card, cache)
    tensors = (view.table, view.plan, out, parts, part_weights)
    common = (*tensors, view.table.stride(0), scale, spec.kv_heads, group, dim)
    damping = (sinks, gate, None if gate is None else gate.stride()[:2])

    if not view.plain:
        grid, where = (card.multiprocessors,), (sizes.members_at, sizes.tiles_at)
        rows, block = HOPPER_TILES.get(dim, (0, 0))
        usual = scale > 0 and not softcap and scales is None and q.itemsize == 2
        # Hopper's kernel looks for a window's edge in a tile's first block of keys alone.
        fits = sizes.tile_rows == rows and not (spec.window and rows // group > block)
        if card.gluon and usual and fits:
            # Its warps take only tensors, so those that are never read stand in for absent ones.
            extras = (part_weights if sinks is None else sinks, out if gate is None else gate)
            last = (*where, *extras, (spec.window or 0, sinks is not None, damping[2]), block)
            card.launch(attend_tiles_on_hopper, grid, q, values, *common, *last, num_warps=4)
        else:
            tile = prompt_tile(card, sizes.tile_rows, padded_dim, q.itemsize)
            own = (*where, softcap, spec.window or 0, padded_dim, tile.rows, tile.block, *damping)
            card.launch(attend_tiles, grid, q, values, scales, *common, *own, **tile.options)

    tile = piece_tile(sizes.streamed, max(padded_group, 16), padded_dim, q.itemsize)
    merged = max(2048 * tile.warps // (padded_group * padded_dim), 1)
    grid, counters = (sizes.pieces * spec.kv_heads,), card.counters(sizes.parts * spec.kv_heads)
    bare = not softcap and sinks is None and gate is None
    if bare and suits_hopper_pieces(card, spec, view.max_entries):
        args = (q, values, *common, counters, padded_group, tile.block, merged)
        card.launch(attend_pieces_on_hopper, grid, *args, num_warps=1)
        return out
    prefetch = 32 if sizes.streamed and dim % 8 == 0 else 0  # It needs 16-byte boundaries.
    card.launch(
        attend_pieces,
        grid,
        *(q, values, scales, *common, counters, softcap),
        *(padded_group, padded_dim, tile.rows, tile.block, merged, prefetch, tile.stages == 1),
        *damping,
        **tile.options,
    )
    return out
