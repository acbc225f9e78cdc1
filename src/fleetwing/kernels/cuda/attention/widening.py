"""Dequantizes an 8-bit cache's keys and values into a workspace, for Hopper's prefill kernel.

That kernel can dequantize as it reads, but takes half as long again. So keys that several query
blocks read are widened once, beforehand. A *span* is such a range of one request's keys. What does
not fit the workspace is left to the prefill kernel.
"""

import numpy as np
import triton
import triton.language as tl

from fleetwing.core.cache import CacheSpec
from fleetwing.kernels.cuda.device_info import DeviceInfo, wait_for_inputs
from fleetwing.kernels.cuda.quant.codes import widen

# A span's int32 record: row, first key, end key, and its first key's place in the workspace.
# The first span is empty, and so are the last and all that are unused.
SPANS = tl.constexpr(128)
TILE_KEYS = tl.constexpr(32)  # Places are given out in multiples of this.
# The memory plan takes a step's buffers to be in proportion to its tokens.
BYTES_PER_TOKEN = 64 << 10
FEWEST_BYTES = 64 << 20
FEWEST_READS = 2.5  # Of each key, on average, for widening to save time.


def workspace_keys(spec: CacheSpec, tokens: int) -> int:
    """How many keys the workspace of a step of `tokens` holds."""
    tile_bytes = TILE_KEYS.value * spec.kv_heads * spec.head_dim * 4
    return max(tokens * BYTES_PER_TOKEN, FEWEST_BYTES) // tile_bytes * TILE_KEYS.value


def plan_spans(
    gpu: DeviceInfo, spec: CacheSpec, q_blocks: np.ndarray, capacity: int
) -> tuple[np.ndarray, np.ndarray]:
    """For plan.py's query blocks -> (the spans, [SPANS, 4], and each block's index among them)."""
    rows, owner = np.unique(q_blocks[:, 2], return_inverse=True)
    firsts, ends = np.full(len(rows), np.iinfo(np.int32).max, np.int32), np.zeros_like(rows)
    np.minimum.at(firsts, owner, q_blocks[:, 3])
    np.maximum.at(ends, owner, q_blocks[:, 4])
    reads = np.bincount(owner, q_blocks[:, 4] - q_blocks[:, 3]) / (ends - firsts)
    # Widening uses every SM, so it also pays where the query blocks leave most of them idle.
    idle = 4 * len(q_blocks) * spec.kv_heads <= gpu.multiprocessors
    worthwhile = len(rows) if idle else np.count_nonzero(reads >= FEWEST_READS)
    chosen = (-reads).argsort(kind="stable")[: min(worthwhile, SPANS.value - 2)]

    keys = (ends - firsts)[chosen]
    places = np.minimum(np.append(0, (keys + -keys % TILE_KEYS.value).cumsum()), capacity)
    spans, own = np.zeros((SPANS.value, 4), np.int32), np.arange(1, len(chosen) + 1)
    spans[own, 0], spans[own, 1] = rows[chosen], firsts[chosen]
    spans[own, 2] = firsts[chosen] + np.minimum(keys, np.diff(places))
    spans[own, 3], spans[len(chosen) + 1 :, 3] = places[:-1], places[-1]
    indices = np.zeros_like(rows)
    indices[chosen] = own
    return spans, indices[owner]


@triton.jit(do_not_specialize=["spans_at"])
def widen_spans(
    cache: tl.tensor,
    scales: tl.tensor,
    table: tl.tensor,
    plan: tl.tensor,
    workspace: tl.tensor,
    table_width: int,
    spans_at: int,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A persistent kernel that fills `workspace`, which has the cache's shape but for its slots.

    A tile has 2 * KV_HEADS keys and values for each of its places, and KV_HEADS jobs share those.
    """
    spans, d = plan + spans_at, tl.arange(0, DIM)[None, :]
    places = tl.load(spans + 4 * tl.arange(0, SPANS) + 3)
    jobs = tl.max(places) // TILE_KEYS * KV_HEADS
    wait_for_inputs(PDL)
    for job in range(tl.program_id(0), jobs, tl.num_programs(0)):
        tile = job // KV_HEADS * TILE_KEYS
        span = spans + 4 * (tl.sum((places <= tile).to(tl.int32)) - 1)
        row, first = tl.load(span).to(tl.int64), tl.load(span + 1) + tile - tl.load(span + 3)
        i = job % KV_HEADS * (2 * TILE_KEYS) + tl.arange(0, 2 * TILE_KEYS)
        keys = tl.minimum(first + i // (2 * KV_HEADS), tl.load(span + 2) - 1)
        slots = tl.load(table + row * table_width + keys).to(tl.int64)
        entries = (slots * (2 * KV_HEADS) + i % (2 * KV_HEADS))[:, None]
        codes = tl.load(cache + entries * DIM + d, eviction_policy="evict_first")
        targets = workspace + (tile.to(tl.int64) * (2 * KV_HEADS) + i[:, None]) * DIM + d
        tl.store(targets, widen(codes, tl.float32) * tl.load(scales + entries))
