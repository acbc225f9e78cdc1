"""Cuts a step's attention into work for two kernels, on the host.

A *tile* is several tokens that read the same keys: part of a prompt chunk, or the decoding tokens
that share a prefix. A *piece* is one decoding token against a stretch of its own keys. A token
whose keys are spread over several tiles and pieces gets a *part* from each, and the piece that ends
last merges them.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from fleetwing.core.cache import CacheSpec
from fleetwing.kernels.cuda.attention_sizes import fills_card, suits_hopper_pieces, tile_rows
from fleetwing.kernels.cuda.card import Card, ceil_div, power_of_two
from fleetwing.ops.attention import Layout

# A piece: token, row, first key, end key, its part, the token's first part, its parts, its pieces.
# A tile: first token (or member), tokens, row, first key, end key, first position, split or -1.
# A member: token, its first part.
FIELDS = 8
MAX_PREFIX_SPLITS = 8
MIN_SAVED_BYTES = 8 << 20  # A shared prefix that saves less reading than this is not worth a tile.


class Sections(NamedTuple):
    """The sizes of a plan. It holds the pieces, the members, the count of tiles, and the tiles."""

    tile_rows: int  # A row is one query head of one token.
    streamed: bool
    spare_pieces: int  # Beyond one for each entry.
    pieces: int
    parts: int
    members_at: int
    tiles_at: int
    size: int


@lru_cache(maxsize=1024)
def sections(card: Card, spec: CacheSpec, tokens: int, entries: int, plain: bool) -> Sections:
    group = spec.heads // spec.kv_heads
    rows = tile_rows(card, spec)
    # Many short pieces with plain loads read memory 3% faster than a few that Triton pipelines.
    # With few rows, though, merging all those parts costs more.
    streamed = power_of_two(entries) * spec.kv_heads >= 64
    each = 8 if fills_card(entries, spec.kv_heads) else 6 if streamed else 2
    if suits_hopper_pieces(card, spec, entries):
        each = 6  # As many as a multiprocessor's shared memory holds.
    spare = max(card.multiprocessors * each // spec.kv_heads, 1)
    pieces = parts = entries + spare
    members_at = FIELDS * pieces
    tiles_at = size = members_at
    if not plain:
        tiles_at += FIELDS * ceil_div(entries, 4) + FIELDS
        size = tiles_at + FIELDS * (tokens // (rows // group) + entries + card.multiprocessors)
        parts += MAX_PREFIX_SPLITS * entries
    return Sections(rows, streamed, spare, pieces, parts, members_at, tiles_at, size)


def plan_attention(card: Card, layout: Layout, spec: CacheSpec) -> np.ndarray:
    sizes = sections(card, spec, layout.tokens, layout.max_entries, layout.plain)
    plan = np.zeros(sizes.size, np.int32)
    ends = layout.starts + 1
    firsts = np.maximum(ends - spec.window, 0) if spec.window else np.zeros_like(ends)
    prefix_parts = np.zeros_like(ends)
    if layout.plain:
        _write_pieces(plan, spec, sizes, layout.offsets, layout.rows, firsts, ends, prefix_parts)
        return plan

    per_tile = sizes.tile_rows // (spec.heads // spec.kv_heads)
    tiles = [_prompt_tiles(layout, spec, per_tile)]
    members: list[int] = []
    shared = [] if spec.window else [s for s in layout.shared if _is_worth_sharing(spec, *s)]
    unsplit = sum(ceil_div(len(entries), per_tile) for _, entries in shared) * spec.kv_heads
    for length, entries in shared:
        splits = min(card.multiprocessors // unsplit, MAX_PREFIX_SPLITS, length // 256)
        span = ceil_div(length, 128 * max(splits, 1)) * 128
        row = layout.rows[entries[0]]
        new = [
            (
                len(members) + i,
                min(per_tile, len(entries) - i),
                row,
                first,
                min(first + span, length),
                length,
                split,
                0,
            )
            for split, first in enumerate(range(0, length, span))
            for i in range(0, len(entries), per_tile)
        ]
        tiles.append(np.array(new))
        members += entries
        firsts[entries], prefix_parts[entries] = length, ceil_div(length, span)

    decoding = layout.counts == 1
    first_parts = np.zeros_like(ends)
    columns = (layout.offsets, layout.rows, firsts, ends, prefix_parts)
    own = (column[decoding] for column in columns)
    first_parts[decoding] = _write_pieces(plan, spec, sizes, *own)
    listed = plan[sizes.members_at : sizes.members_at + 2 * len(members)]
    listed[0::2], listed[1::2] = layout.offsets[members], first_parts[members]

    work = np.concatenate(tiles)
    plan[sizes.tiles_at - 1] = len(work)
    longest_first = np.argsort(work[:, 3] - work[:, 4], kind="stable")
    plan[sizes.tiles_at : sizes.tiles_at + work.size] = work[longest_first].ravel()
    return plan


def _is_worth_sharing(spec: CacheSpec, length: int, entries: list[int]) -> bool:
    return (len(entries) - 1) * length * spec.kv_heads * spec.head_dim * 4 >= MIN_SAVED_BYTES


def _prompt_tiles(layout: Layout, spec: CacheSpec, per_tile: int) -> np.ndarray:
    entry, index = _expand(np.where(layout.counts > 1, -(-layout.counts // per_tile), 0))
    done = index * per_tile
    count = np.minimum(layout.counts[entry] - done, per_tile)
    position = layout.starts[entry] + done
    tiles = np.zeros((len(entry), FIELDS), np.int32)
    tiles[:, 0], tiles[:, 1], tiles[:, 2] = layout.offsets[entry] + done, count, layout.rows[entry]
    if spec.window:
        tiles[:, 3] = np.maximum(position - spec.window + 1, 0)
    tiles[:, 4], tiles[:, 5], tiles[:, 6] = position + count, position, -1
    return tiles


def _write_pieces(
    plan: np.ndarray,
    spec: CacheSpec,
    sizes: Sections,
    tokens: np.ndarray,
    rows: np.ndarray,
    firsts: np.ndarray,
    ends: np.ndarray,
    prefix_parts: np.ndarray,
) -> np.ndarray:
    """Cut long rows so that every multiprocessor has work. Returns each token's first part.

    No piece is longer than an even share of the work. What each row has left over is shorter, and
    runs last, so that the card stays full to the end.
    """
    keys, unit = ends - firsts, 32 if sizes.streamed else 64
    span = np.full_like(keys, ceil_div(int(keys.sum()), sizes.spare_pieces))
    if spec.head_dim > 128:
        # One program merges the parts, and each is as large as a key and value for every query
        # head. With pieces this long it reads as much as one does, and more would only slow it.
        span = np.maximum(span, np.sqrt(keys * (spec.heads / spec.kv_heads)).astype(span.dtype))
    span += -span % unit
    pieces = -(-keys // span)
    parts = pieces + prefix_parts
    first_parts = np.cumsum(parts) - parts

    entry, index = _expand(pieces)
    whole = (tokens, rows, firsts, ends, first_parts + prefix_parts, first_parts, parts, pieces)
    work = np.array(whole, np.int32)[:, entry]
    work[2] += index * span[entry]
    work[3] = np.minimum(work[2] + span[entry], work[3])
    work[4] += index
    plan[: work.size] = work.T[np.argsort(work[2] - work[3], kind="stable")].ravel()
    return first_parts


def _expand(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each i, counts[i] times over, and which of those times it is."""
    owner = np.repeat(np.arange(len(counts)), counts)
    return owner, np.arange(len(owner)) - (np.cumsum(counts) - counts)[owner]
