"""Divides a step's batch-invariant attention into jobs, on the host. See invariant.py for terms.

A query block of a prompt takes all of its segments. A decoding token's first job takes as many as
an even share of the step's work, and each later segment is a job of its own: folds go from first to
last, so only the first job can fold ahead. Shared prefixes are read by each token.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from fleetwing.core.cache import CacheSpec
from fleetwing.core.config.speculation import MAX_DRAFTS
from fleetwing.kernels.cuda.attention import invariant
from fleetwing.kernels.cuda.attention.tile_sizes import invariant_rows
from fleetwing.kernels.cuda.device_info import DeviceInfo, ceil_div
from fleetwing.ops.attention import Layout
from fleetwing.ops.drafts import Corrections, advancing

# The plan is two lists of int32 records, each preceded by its length: decodes, then query blocks.
# Record: first token, token count, row, first position, first segment, end segment, its partial,
# and the token's first partial and count of partials.
FIELDS = invariant.FIELDS.value
DECODES_AT = 1
SEGMENT = 512  # In keys: a multiple of every tile's block.
SHARES = 4  # Of a step's decodes, for each SM.
SPARE_RECORDS = 512  # For decodes, beyond one for each entry.


class InvariantPlanSizes(NamedTuple):
    decodes: int  # The most records of decodes. Each may have a partial.
    q_blocks_at: int
    size: int


@lru_cache(maxsize=1024)
def plan_sizes(spec: CacheSpec, tokens: int, entries: int, plain: bool) -> InvariantPlanSizes:
    """Size a plan from the step's shape alone, so that one CUDA graph serves all such steps."""
    decodes = entries + SPARE_RECORDS
    q_blocks_at = DECODES_AT + FIELDS * decodes + 1
    q_blocks = 0 if plain else tokens // _block_tokens(spec) + entries
    return InvariantPlanSizes(decodes, q_blocks_at, q_blocks_at + FIELDS * q_blocks)


def plan_attention(gpu: DeviceInfo, layout: Layout, spec: CacheSpec) -> np.ndarray:
    sizes = plan_sizes(spec, layout.tokens, layout.max_entries, layout.plain)
    plan, decoding = np.zeros(sizes.size, np.int32), layout.counts == 1
    if decoding.any():
        columns = (column[decoding] for column in (layout.offsets, layout.rows, layout.starts))
        _write(plan, DECODES_AT, _decodes(gpu, spec, *columns))
    if not decoding.all():
        _write(plan, sizes.q_blocks_at, _q_blocks(layout, spec))
    return plan


def attention_corrections(plan: np.ndarray, outcomes: int) -> Corrections:
    """Only positions change, since a decode has segments for any drafts that may be accepted."""
    records = DECODES_AT + FIELDS * np.arange(plan[DECODES_AT - 1])
    return advancing(plan, records + 3, plan[records + 2], outcomes)


def _block_tokens(spec: CacheSpec) -> int:
    return invariant_rows(spec) // (spec.heads // spec.kv_heads)


def _first_segments(spec: CacheSpec, positions: np.ndarray) -> np.ndarray:
    oldest = np.maximum(positions + 1 - spec.window, 0) if spec.window else 0 * positions
    return oldest // SEGMENT


def _decodes(
    gpu: DeviceInfo, spec: CacheSpec, tokens: np.ndarray, rows: np.ndarray, positions: np.ndarray
) -> np.ndarray:
    """[FIELDS, records], with the most keys first."""
    firsts = _first_segments(spec, positions)
    segments = (positions + MAX_DRAFTS) // SEGMENT + 1 - firsts
    share = max(int(segments.sum()) * spec.kv_heads // (SHARES * gpu.multiprocessors), 1)
    while (later := np.maximum(segments - share, 0)).sum() > SPARE_RECORDS:
        share += ceil_div(int(later.sum()) - SPARE_RECORDS, int(np.count_nonzero(later)))
    counts = later + 1
    first_partials = counts.cumsum() - counts
    ends = firsts + segments - later
    whole = (
        tokens,
        0 * rows + 1,
        rows,
        positions,
        firsts,
        ends,
        first_partials,
        first_partials,
        counts,
    )
    records = np.array(whole, np.int32).repeat(counts, axis=1)
    records[6] = np.arange(records.shape[1])
    index = records[6] - records[7]
    records[5] += index
    records[4] = np.where(index, records[5] - 1, records[4])
    keys = np.minimum(records[5] * SEGMENT, records[3]) - records[4] * SEGMENT
    return records[:, (-keys).argsort(kind="stable")]


def _q_blocks(layout: Layout, spec: CacheSpec) -> np.ndarray:
    """[FIELDS, records] for the entries of more than one token, with the most keys first."""
    size = _block_tokens(spec)
    blocks = np.where(layout.counts > 1, -(-layout.counts // size), 0)
    entry = np.arange(len(blocks)).repeat(blocks)
    done = (np.arange(len(entry)) - (blocks.cumsum() - blocks)[entry]) * size
    counts, positions = np.minimum(layout.counts[entry] - done, size), layout.starts[entry] + done
    records = np.zeros((FIELDS, len(entry)), np.int32)
    records[:4] = layout.offsets[entry] + done, counts, layout.rows[entry], positions
    records[4:6] = _first_segments(spec, positions), -(-(positions + counts) // SEGMENT)
    return records[:, (-positions).argsort(kind="stable")]


def _write(plan: np.ndarray, at: int, records: np.ndarray) -> None:
    plan[at - 1] = records.shape[1]
    plan[at : at + records.size] = records.T.ravel()
