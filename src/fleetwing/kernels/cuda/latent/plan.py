"""Divides a step's latent attention between its two forms, on the host.

- *Absorbed* tokens read the latents as they lie in the cache. They are decodes, short chunks of
  prompts, and all tokens in sparse attention. Their keys are laid end to end and cut into even
  shares, one for each *lane* of the persistent kernel. A *KV split* is one token's part of a share,
  and yields a *partial*: a weighted mean of latents, with its log-sum-exp (LSE).
- *Expanded* entries are longer chunks, for which ordinary attention needs half the arithmetic. All
  their keys are expanded, in *tiles*, to a workspace that the prefill kernel reads as a KV cache.
  Keys that do not fit it at once take several *rounds*, and a query block that spans rounds folds
  their results together.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch

from fleetwing.kernels.cuda.attention.plan import FIELDS, repeat_indices
from fleetwing.kernels.cuda.attention.tile_sizes import q_block_rows
from fleetwing.kernels.cuda.device_info import DeviceInfo, ceil_div
from fleetwing.kernels.cuda.latent.tile_sizes import expanded_spec, lane_count
from fleetwing.ops.attention import Layout
from fleetwing.ops.drafts import Corrections
from fleetwing.ops.latent_attention import LatentShape

# The plan's int32 records. Each list but the splits is preceded by its length.
# Absorbed token: token, row, count of keys, first KV split. One more record ends the last's splits.
# Lane: its first KV split. One more ends the last lane's.
# KV split: index among the absorbed tokens, row, first key, end key. Its index is its partial's.
# Tile: row, first position (negative ones are unused), end position, nothing.
# Query blocks and members are attention/plan.py's. Their positions are places in the workspace, and
# a block's last field says whether an earlier round has left a result to fold.
TOKENS_AT = 4
SPLIT_KEYS = 64  # KV splits are cut at multiples of this.
TILE_KEYS = 128
EXPANDED_TOKENS = (
    256  # From this many queries on, expanding a long prefix costs less than it saves.
)
FEWEST_EXPANDED = 64  # A chunk that is mostly its own keys is expanded from this many on.
ROUND_TOKENS = 512  # A step has a round for each this many tokens. Unused ones cost a graph little.
WORKSPACE_BYTES = 512 << 20
WORKSPACE_TILES = range(32, 257)


class AbsorbedBatch(NamedTuple):
    """Where the plan lists some absorbed tokens, their lanes and their KV splits."""

    records_at: int
    lanes_at: int
    splits_at: int


class LatentPlanSizes(NamedTuple):
    """The sizes and offsets of a plan: absorbed tokens, lanes, KV splits, members, each round."""

    lanes: int
    partials: int
    rounds: int
    workspace_tiles: int
    q_block_rows: int
    lanes_at: int
    splits_at: int
    members_at: int
    rounds_at: int
    round_size: int

    @property
    def batches(self) -> list[AbsorbedBatch]:
        """All absorbed tokens are one batch."""
        return [AbsorbedBatch(TOKENS_AT, self.lanes_at, self.splits_at)]

    def tiles_at(self, round: int) -> int:
        return self.rounds_at + round * self.round_size + 4

    def q_blocks_at(self, round: int) -> int:
        return self.tiles_at(round) + 4 * self.workspace_tiles + 4


@lru_cache(maxsize=1024)
def plan_sizes(
    gpu: DeviceInfo, shape: LatentShape, dtype: torch.dtype, tokens: int, plain: bool
) -> LatentPlanSizes:
    """Size a plan from the step's shape alone, so that one CUDA graph serves all such steps."""
    lanes = lane_count(gpu, shape.heads)
    expands = tokens > EXPANDED_TOKENS and not plain and not shape.top_k
    rounds = ceil_div(tokens, ROUND_TOKENS) if expands else 0
    spec = expanded_spec(shape, dtype)
    tiles = WORKSPACE_BYTES // (TILE_KEYS * spec.heads * 2 * spec.head_dim * dtype.itemsize)
    tiles = min(max(tiles, WORKSPACE_TILES[0]), WORKSPACE_TILES[-1])
    rows = min(q_block_rows(gpu, spec), TILE_KEYS)
    lanes_at = TOKENS_AT + 4 * (tokens + 1)
    splits_at = lanes_at + 4 * ceil_div(lanes + 1, 4)
    members_at = splits_at + 4 * (tokens + lanes)
    rounds_at = members_at + (4 * ceil_div(tokens, 2) if rounds > 1 else 0)
    round_size = 8 + 4 * tiles + FIELDS * (tokens // rows + tokens // FEWEST_EXPANDED)
    offsets = lanes_at, splits_at, members_at, rounds_at
    return LatentPlanSizes(lanes, tokens + lanes, rounds, tiles, rows, *offsets, round_size)


def plan_latent(
    gpu: DeviceInfo, layout: Layout, shape: LatentShape, dtype: torch.dtype
) -> np.ndarray:
    sizes = plan_sizes(gpu, shape, dtype, layout.tokens, layout.plain)
    plan = np.zeros(sizes.rounds_at + sizes.rounds * sizes.round_size, np.int32)
    tokens, rows, keys = layout.offsets, layout.rows, layout.starts + 1
    if not layout.plain:
        tiles = _expanded_tiles(layout, sizes)
        if tiles.any():
            _write_rounds(plan, sizes, layout, tiles)
        entry, index = repeat_indices(np.where(tiles, 0, layout.counts))
        tokens, rows, keys = tokens[entry] + index, rows[entry], keys[entry] + index
    if len(tokens):
        _write_splits(plan, sizes, tokens, rows, keys, shape.top_k)
    return plan


def latent_corrections(
    gpu: DeviceInfo,
    plan: np.ndarray,
    layout: Layout,
    shape: LatentShape,
    dtype: torch.dtype,
    outcomes: int,
) -> Corrections:
    """An absorbed token's count of keys grows, and its last KV split gets the new ones."""
    sizes = plan_sizes(gpu, shape, dtype, layout.tokens, layout.plain)
    records = TOKENS_AT + 4 * np.arange(plan[TOKENS_AT - 1])
    rows, keys = plan[records + 1], plan[records + 2, None] + np.arange(outcomes)
    last_splits = sizes.splits_at + 4 * (
        plan[records + 4 + 3] - 1
    )  # The next token's first, less 1.
    read = np.minimum(keys, shape.top_k) if shape.top_k else keys
    cells = np.concatenate([records + 2, last_splits + 3])
    return Corrections(cells, np.tile(rows, 2), np.concatenate([keys, read]))


def rounds_to_launch(layout: Layout, sizes: LatentPlanSizes) -> int:
    """The rounds that a step needs. A captured step has no entries, and must be ready for any."""
    if not sizes.rounds or not len(layout.rows):
        return sizes.rounds
    return ceil_div(int(_expanded_tiles(layout, sizes).sum()), sizes.workspace_tiles)


def _expanded_tiles(layout: Layout, sizes: LatentPlanSizes) -> np.ndarray:
    """Each entry's count of tiles, which is 0 if it is absorbed.

    A chunk's own keys begin a tile, so that no round ends within a query block's own keys.
    """
    wanted = layout.counts >= np.clip(layout.starts, FEWEST_EXPANDED, EXPANDED_TOKENS)
    tiles = wanted * -(-layout.starts // TILE_KEYS + -layout.counts // TILE_KEYS)
    return tiles * (np.cumsum(tiles) <= sizes.rounds * sizes.workspace_tiles)


def _write_splits(
    plan: np.ndarray,
    sizes: LatentPlanSizes,
    tokens: np.ndarray,
    rows: np.ndarray,
    keys: np.ndarray,
    top_k: int,
) -> None:
    """List the absorbed tokens, and give each lane an even share of their blocks of keys."""
    read = np.minimum(keys, top_k) if top_k else keys
    blocks = -(-read // SPLIT_KEYS)
    ends = np.cumsum(blocks + 1)  # Starting on a token costs about as much as a block.
    firsts, share = ends - blocks, ceil_div(int(ends[-1]), sizes.lanes)
    counts = (ends - 1) // share - firsts // share + 1
    owner, index = repeat_indices(counts)
    lane = firsts[owner] // share + index
    first_key = (lane * share - firsts[owner]) * SPLIT_KEYS
    end_key = np.minimum(first_key + share * SPLIT_KEYS, read[owner])

    plan[TOKENS_AT - 1] = len(tokens)
    write_records(plan, TOKENS_AT, tokens, rows, keys, np.cumsum(counts) - counts)
    plan[TOKENS_AT + 4 * len(tokens) + 3] = len(owner)
    write_records(plan, sizes.lanes_at, np.searchsorted(lane, np.arange(sizes.lanes + 1)))
    write_records(plan, sizes.splits_at, owner, rows[owner], np.maximum(first_key, 0), end_key)


def _write_rounds(
    plan: np.ndarray, sizes: LatentPlanSizes, layout: Layout, tiles: np.ndarray
) -> None:
    """Lay the expanded keys end to end, and cut them and their query blocks into rounds."""
    unused = -layout.starts % TILE_KEYS  # The places before each entry's position 0.
    entry, index = repeat_indices(tiles)
    ends, firsts = layout.starts + layout.counts, index * TILE_KEYS - unused[entry]
    all_tiles = np.array([layout.rows[entry], firsts, ends[entry], index * 0])

    rows, capacity = sizes.q_block_rows, sizes.workspace_tiles * TILE_KEYS
    entry, index = repeat_indices(np.where(tiles, -(-layout.counts // rows), 0))
    tokens = layout.offsets[entry] + index * rows
    counts = np.minimum(layout.counts[entry] - index * rows, rows)
    first_keys = ((np.cumsum(tiles) - tiles) * TILE_KEYS + unused)[entry]
    places = first_keys + layout.starts[entry] + index * rows
    split = np.where(first_keys // capacity == places // capacity, -1, 0)
    if sizes.rounds > 1:  # A token is its own member, and has one partial.
        write_records(plan, sizes.members_at, *[np.arange(layout.tokens)] * 2)

    for round in range(ceil_div(all_tiles.shape[1], sizes.workspace_tiles)):
        own = all_tiles[:, round * sizes.workspace_tiles :][:, : sizes.workspace_tiles]
        plan[sizes.tiles_at(round) - 1] = own.shape[1]
        write_records(plan, sizes.tiles_at(round), *own)
        first, place = first_keys - round * capacity, places - round * capacity
        begin, end = np.maximum(first, 0), np.minimum(place + counts, capacity)
        longest_first = np.argsort(begin - end, kind="stable")[: np.count_nonzero(begin < end)]
        records = np.array([tokens, counts, counts * 0, begin, end, place, split, first < 0])
        plan[sizes.q_blocks_at(round) - 1] = len(longest_first)
        write_records(plan, sizes.q_blocks_at(round), *records[:, longest_first])


def write_records(plan: np.ndarray, at: int, *fields: np.ndarray) -> None:
    """Write records, given field by field."""
    plan[at : at + len(fields) * len(fields[0])] = np.array(fields).T.ravel()
