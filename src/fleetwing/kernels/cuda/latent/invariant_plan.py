"""Plans batch-invariant latent attention, on the host. See plan.py for terms and records.

Every token is absorbed, and its KV splits depend on its own count of keys alone. A prompt's tokens
are thus split as decodes are, so a step takes them in *batches*, whose partials share one buffer.
The plan lists all tokens, and then each batch's tokens, lanes and KV splits.
"""

from typing import NamedTuple

import numpy as np

from fleetwing.core.config.speculation import MAX_DRAFTS
from fleetwing.kernels.cuda.attention.plan import repeat_indices
from fleetwing.kernels.cuda.device_info import DeviceInfo, ceil_div
from fleetwing.kernels.cuda.latent.plan import SPLIT_KEYS, TOKENS_AT, AbsorbedBatch, write_records
from fleetwing.kernels.cuda.latent.tile_sizes import lane_count
from fleetwing.ops.attention import Layout
from fleetwing.ops.drafts import Corrections
from fleetwing.ops.latent_attention import LatentShape

BATCH_TOKENS = 256
MAX_SPLITS = 16  # Of one token.
FEWEST_KEYS = 512  # Of any split but a token's last.


class InvariantLatentSizes(NamedTuple):
    lanes: int
    partials: int  # Of one batch.
    batches: list[AbsorbedBatch]
    size: int


def plan_sizes(gpu: DeviceInfo, shape: LatentShape, tokens: int) -> InvariantLatentSizes:
    """Size a plan from the step's shape alone, so that one CUDA graph serves all such steps."""
    lanes, each = lane_count(gpu, shape.heads), min(tokens, BATCH_TOKENS)
    partials = each * min(ceil_div(shape.top_k, FEWEST_KEYS) or MAX_SPLITS, MAX_SPLITS)
    batches, at = [], TOKENS_AT + 4 * tokens
    for _ in range(0, tokens, each):
        lanes_at = at + 4 * (each + 2)
        splits_at = lanes_at + 4 * ceil_div(lanes + 1, 4)
        batches.append(AbsorbedBatch(at + 4, lanes_at, splits_at))
        at = splits_at + 4 * partials
    return InvariantLatentSizes(lanes, partials, batches, at)


def plan_latent(gpu: DeviceInfo, layout: Layout, shape: LatentShape) -> np.ndarray:
    sizes = plan_sizes(gpu, shape, layout.tokens)
    plan = np.zeros(sizes.size, np.int32)
    entry, index = repeat_indices(layout.counts)
    tokens, rows = layout.offsets[entry] + index, layout.rows[entry]
    keys = layout.starts[entry] + index + 1
    plan[TOKENS_AT - 1] = len(tokens)
    write_records(plan, TOKENS_AT, tokens, rows, keys, 0 * keys)
    # Accepted drafts may need one more split than the keys so far, which is empty until then.
    counts = np.minimum(-(-_read(keys + MAX_DRAFTS, shape) // FEWEST_KEYS), MAX_SPLITS)
    for start, batch in zip(range(0, len(tokens), BATCH_TOKENS), sizes.batches, strict=False):
        own = slice(start, start + BATCH_TOKENS)
        owner, index = repeat_indices(counts[own])
        firsts, ends = _ranges(_read(keys[own], shape)[owner], index)
        plan[batch.records_at - 1] = listed = len(counts[own])
        first_splits = counts[own].cumsum() - counts[own]
        write_records(plan, batch.records_at, tokens[own], rows[own], keys[own], first_splits)
        plan[batch.records_at + 4 * listed + 3] = len(owner)
        write_records(plan, batch.splits_at, start + owner, rows[own][owner], firsts, ends)
        costs = ends - firsts + SPLIT_KEYS
        lane = (costs.cumsum() - costs) * sizes.lanes // costs.sum()
        write_records(plan, batch.lanes_at, np.searchsorted(lane, np.arange(sizes.lanes + 1)))
    return plan


def latent_corrections(
    gpu: DeviceInfo, plan: np.ndarray, layout: Layout, shape: LatentShape, outcomes: int
) -> Corrections:
    """A decoding token's count of keys grows, and all of its splits may move."""
    decodes, parts = layout.offsets[layout.counts == 1], []
    records = TOKENS_AT + 4 * np.arange(plan[TOKENS_AT - 1])
    keys = plan[records + 2, None] + np.arange(outcomes)
    parts.append((records[decodes] + 2, plan[records[decodes] + 1], keys[decodes]))
    for number, batch in enumerate(plan_sizes(gpu, shape, layout.tokens).batches):
        own = decodes[decodes // BATCH_TOKENS == number]
        first_splits = batch.records_at + 4 * (own % BATCH_TOKENS) + 3
        owner, index = repeat_indices(plan[first_splits + 4] - plan[first_splits])
        splits = batch.splits_at + 4 * (plan[first_splits][owner] + index)
        firsts, ends = _ranges(_read(keys[own][owner], shape), index[:, None])
        parts += [(splits + 2, plan[splits + 1], firsts), (splits + 3, plan[splits + 1], ends)]
    return Corrections(*map(np.concatenate, zip(*parts, strict=True)))


def _read(keys: np.ndarray, shape: LatentShape) -> np.ndarray:
    return np.minimum(keys, shape.top_k) if shape.top_k else keys


def _ranges(keys: np.ndarray, index: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first and end key of split number `index` of a token that reads `keys`."""
    span = np.maximum(-(-keys // (MAX_SPLITS * SPLIT_KEYS)) * SPLIT_KEYS, FEWEST_KEYS)
    return np.minimum(index * span, keys), np.minimum((index + 1) * span, keys)
