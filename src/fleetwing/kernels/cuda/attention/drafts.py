"""How drafts change attention's plan. See plan.py for its records."""

import numpy as np

from fleetwing.core.cache import CacheSpec
from fleetwing.kernels.cuda.attention import invariant_plan
from fleetwing.kernels.cuda.attention.plan import FIELDS, MAX_PREFIX_SPLITS, plan_sizes
from fleetwing.kernels.cuda.attention.tile_sizes import HALF_DTYPES, q_block_rows, suits_hopper_8bit
from fleetwing.kernels.cuda.device_info import DeviceInfo
from fleetwing.ops.attention import Layout
from fleetwing.ops.drafts import Corrections, advancing

# In the time that one SM of the decode kernel takes for a key. They fit times on Hopper for 32
# requests with three drafts each, at 640 and 1,000 keys.
TILED_KEY_COST = 1.5  # A query block pays for all of its rows, though drafts fill few.
Q_BLOCK_COST = 200  # Loading its queries, and writing and merging its partials.
MIXED_STEP_COST = 1000  # One more launch in each layer, and a coarser bucket.
KEY_COSTS_8BIT = 2.2, 0.55  # In a query block, which dequantizes it, and in the decode kernel.


def attention_corrections(
    gpu: DeviceInfo, plan: np.ndarray, layout: Layout, spec: CacheSpec, outcomes: int
) -> Corrections:
    """A token's last KV split gets the new keys, and its first loses any that leave the window.

    None becomes empty, since all but the last are longer than any chain of drafts.
    """
    if gpu.invariant:
        return invariant_plan.attention_corrections(plan, outcomes)
    sizes = plan_sizes(gpu, spec, layout.tokens, layout.max_entries, layout.plain)
    splits = plan[: FIELDS * sizes.kv_splits].reshape(-1, FIELDS)
    tokens, rows, _, ends, partials, first_partials, partial_counts, _ = splits.T
    lasts = np.flatnonzero((ends > 0) & (partials + 1 == first_partials + partial_counts))
    longer = advancing(plan, FIELDS * lasts + 3, rows[lasts], outcomes)
    if not spec.window:
        return longer
    firsts = np.flatnonzero((ends > 0) & (partials == first_partials))
    starts = layout.starts[np.searchsorted(layout.offsets, tokens[firsts])]
    oldest = np.maximum(starts[:, None] + 1 - spec.window + np.arange(outcomes), 0)
    later = FIELDS * firsts + 2, rows[firsts], oldest
    return Corrections(*map(np.concatenate, zip(longer, later, strict=True)))


def shares_draft_keys(
    gpu: DeviceInfo, spec: CacheSpec, lengths: np.ndarray, counts: np.ndarray
) -> bool:
    """Compare the busiest SM's work. KV splits fill the GPU, and a few query blocks may not."""
    halves = spec.dtype in HALF_DTYPES
    if gpu.invariant or spec.window or not (halves or suits_hopper_8bit(gpu, spec)):
        return False
    tiled_cost, decode_cost = (TILED_KEY_COST, 1.0) if halves else KEY_COSTS_8BIT
    block_tokens = q_block_rows(gpu, spec) // (spec.heads // spec.kv_heads)
    jobs, programs = -(-counts // block_tokens) * spec.kv_heads, gpu.multiprocessors
    splits = np.clip(np.minimum(programs // jobs.sum(), lengths // 256), 1, MAX_PREFIX_SPLITS)
    each = tiled_cost * lengths / splits + Q_BLOCK_COST
    tiled = max(each.max(), (each * splits * jobs).sum() / programs)
    apart = decode_cost * (lengths * counts).sum() * spec.kv_heads / programs
    return bool(tiled + MIXED_STEP_COST < apart)
