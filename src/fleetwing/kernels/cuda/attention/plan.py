"""Divides a step's attention between the prefill and decode kernels, on the host.

- A *query block* is several tokens that read the same keys, and is work for the prefill kernel. It
  is part of a prompt chunk, or decoding tokens that share a prefix, as in cascade attention. Those
  tokens are the block's *members*, and their prefix may be split by keys too.
- A *KV split* is one decoding token against a range of its own keys, as in Flash-Decoding, and is
  work for the decode kernel.
- A *partial* is a token's attention over one such range, with its log-sum-exp (LSE). Of a token's
  KV splits, the one that finishes last merges all its partials. A member's come from both kernels,
  which run side by side, so a third kernel merges those.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from fleetwing.core.cache import CacheSpec
from fleetwing.kernels.cuda.attention import invariant_plan
from fleetwing.kernels.cuda.attention.tile_sizes import (
    BYTE_DTYPES,
    fills_gpu,
    hopper_decode_buffers,
    q_block_rows,
    suits_hopper_8bit,
    suits_hopper_decode,
)
from fleetwing.kernels.cuda.attention.widening import SPANS, plan_spans, workspace_keys
from fleetwing.kernels.cuda.device_info import DeviceInfo, ceil_div, power_of_two
from fleetwing.ops.attention import Layout

# The plan's int32 records. A row is a request's row in the table of slots.
# KV split: token, row, first key, end key, its partial, and then the token's first partial, count
# of partials and count of KV splits, or 0 if it is a member.
# Query block: first token (or member), token count, row, first key, end key, first position, the
# index of its prefix split or -1 in a prompt, and that of its span in widening.py.
# Member (two fields): token, its first partial. A second list has each one's count of partials.
FIELDS = 8
MAX_PREFIX_SPLITS = 8
MIN_SAVED_BYTES = 8 << 20  # A shared prefix that saves fewer reads gets no query blocks.

# Estimates for Hopper, in microseconds and bytes. Only their ratios matter.
Q_BLOCK_TIME = 3.0  # Loading a query block, and writing its partials.
TILED_TIME = 1.6 / 128**2  # For each number of a key, in a query block.
SM_BANDWIDTH = 38e3  # What the decode kernel reads on one SM.
SMS_TO_FILL_MEMORY = 0.6  # The share of SMs with which it reads as fast as memory allows.


class AttentionPlanSizes(NamedTuple):
    """The sizes and offsets of a plan: KV splits, members, their partial counts, query blocks.

    The cell before each of the last two lists holds its length. Spans to widen may follow.
    """

    q_block_rows: int  # A row is one query head of one token.
    streamed: bool  # Whether decode uses many short splits with unpipelined loads.
    spare_splits: int  # KV splits beyond one for each entry.
    kv_splits: int
    partials: int
    members_at: int
    counts_at: int
    q_blocks_at: int
    spans_at: int  # 0 if there are none.
    size: int


@lru_cache(maxsize=1024)
def plan_sizes(
    gpu: DeviceInfo, spec: CacheSpec, tokens: int, entries: int, plain: bool
) -> AttentionPlanSizes:
    """Size a plan from the step's shape alone, so that one CUDA graph serves all such steps."""
    group = spec.heads // spec.kv_heads
    rows = q_block_rows(gpu, spec)
    # Many short splits with plain loads read memory 3% faster than a few that Triton pipelines.
    # With few rows, though, merging all their partials costs more than that saves.
    streamed = power_of_two(entries) * spec.kv_heads >= 64
    each = 8 if fills_gpu(entries, spec.kv_heads) else 6 if streamed else 2
    if suits_hopper_decode(gpu, spec, entries):
        # An SM's shared memory holds eight programs with three buffers of codes, or six others.
        each = 8 if each == 8 and hopper_decode_buffers(spec)[1] == 3 else 6
    spare = max(gpu.multiprocessors * each // spec.kv_heads, 1)
    kv_splits = partials = entries + spare
    members_at = FIELDS * kv_splits
    counts_at = q_blocks_at = size = members_at
    if not plain:
        counts_at += 2 * entries + 1
        q_blocks_at = FIELDS * ceil_div(counts_at + entries + 1, FIELDS)
        size = q_blocks_at + FIELDS * (tokens // (rows // group) + entries + gpu.multiprocessors)
        partials += MAX_PREFIX_SPLITS * entries
    spans_at = size if not plain and suits_hopper_8bit(gpu, spec) else 0
    size += 4 * SPANS.value if spans_at else 0
    return AttentionPlanSizes(
        rows,
        streamed,
        spare,
        kv_splits,
        partials,
        members_at,
        counts_at,
        q_blocks_at,
        spans_at,
        size,
    )


def plan_attention(gpu: DeviceInfo, layout: Layout, spec: CacheSpec) -> np.ndarray:
    if gpu.invariant:
        return invariant_plan.plan_attention(gpu, layout, spec)
    sizes = plan_sizes(gpu, spec, layout.tokens, layout.max_entries, layout.plain)
    plan = np.zeros(sizes.size, np.int32)
    ends = layout.starts + 1
    firsts, prefix_partials = np.zeros((2, len(ends)), ends.dtype)
    if spec.window:
        firsts = np.maximum(ends - spec.window, 0)
    columns = (layout.offsets, layout.rows, firsts, ends, prefix_partials)
    if layout.plain:
        _write_kv_splits(plan, spec, sizes, *columns)
        return plan

    block_tokens = sizes.q_block_rows // (spec.heads // spec.kv_heads)
    shared = (
        [] if spec.window else [s for s in layout.shared if _is_worth_sharing(layout, spec, *s)]
    )
    decoding = layout.counts == 1
    splits = _prefix_splits(gpu, spec, shared, block_tokens, int(ends @ decoding.astype(np.int64)))
    records, members = _prefix_q_blocks(layout.rows, shared, block_tokens, splits)
    member_entries = members[0]
    firsts[member_entries], prefix_partials[member_entries] = members[1:]

    if decoding.all():
        partials = _write_kv_splits(plan, spec, sizes, *columns)
    else:
        partials = np.zeros_like(ends)
        own = (column[decoding] for column in columns)
        partials[decoding] = _write_kv_splits(plan, spec, sizes, *own)
        records = np.concatenate([_prompt_q_blocks(layout, spec, block_tokens), records])
    first_partials = partials.cumsum() - partials
    listed = plan[sizes.members_at : sizes.members_at + 2 * len(member_entries)]
    listed[0::2], listed[1::2] = layout.offsets[member_entries], first_partials[member_entries]
    plan[sizes.counts_at - 1] = len(member_entries)
    plan[sizes.counts_at : sizes.counts_at + len(member_entries)] = partials[member_entries]

    if sizes.spans_at and len(records):
        spans, records[:, 7] = plan_spans(gpu, spec, records, workspace_keys(spec, layout.tokens))
        plan[sizes.spans_at :] = spans.ravel()
    plan[sizes.q_blocks_at - 1] = len(records)
    longest_first = (records[:, 3] - records[:, 4]).argsort(kind="stable")
    plan[sizes.q_blocks_at : sizes.q_blocks_at + records.size] = records[longest_first].ravel()
    return plan


def _is_worth_sharing(layout: Layout, spec: CacheSpec, length: int, entries: list[int]) -> bool:
    """Whether reading a prefix of `length` tokens once for all `entries` saves enough bytes."""
    if layout.rows[entries[0]] == layout.rows[entries[-1]]:
        return True  # A request and its drafts, which `shares_draft_keys` has weighed.
    return (len(entries) - 1) * length * spec.kv_heads * spec.head_dim * 4 >= MIN_SAVED_BYTES


def _prefix_splits(
    gpu: DeviceInfo,
    spec: CacheSpec,
    shared: list[tuple[int, list[int]]],
    block_tokens: int,
    keys: int,
) -> int:
    """Into how many splits to cut shared prefixes. `keys` sums the decoding tokens' lengths.

    Query blocks are bound by the tensor cores and KV splits by memory. With fewer splits the former
    take longer, but leave SMs on which the latter run meanwhile.
    """
    if not shared:
        return 1
    jobs = sum(ceil_div(len(entries), block_tokens) for _, entries in shared) * spec.kv_heads
    most = max(min(gpu.multiprocessors // jobs, MAX_PREFIX_SPLITS), 1)
    if not gpu.hopper:  # Without PDL, kernels run one after the other.
        return most
    keys -= sum(length * len(entries) for length, entries in shared)
    key_bytes = spec.kv_heads * spec.head_dim * (2 if "8" in spec.dtype else 4)
    work, enough = keys * key_bytes / SM_BANDWIDTH, SMS_TO_FILL_MEMORY * gpu.multiprocessors
    unsplit = max(length for length, _ in shared) * spec.head_dim * TILED_TIME

    def time(splits: int) -> float:
        tiled = unsplit / splits + Q_BLOCK_TIME
        done = tiled * min(gpu.multiprocessors - jobs * splits, enough)
        return tiled + max(work - done, 0) / enough

    return min(range(1, most + 1), key=time)


def _prefix_q_blocks(
    rows: np.ndarray, shared: list[tuple[int, list[int]]], block_tokens: int, most_splits: int
) -> tuple[np.ndarray, np.ndarray]:
    """The query blocks of the shared prefixes, [blocks, FIELDS], and their members, [3, members].

    A member's column has its entry, its prefix's length and that prefix's count of splits.
    """
    fields: list[int] = []
    members: list[int] = []
    lengths, split_counts = [], []
    for length, entries in shared:
        splits = min(most_splits, length // 256)
        span = ceil_div(length, 128 * max(splits, 1)) * 128
        row = int(rows[entries[0]])
        for split, first in enumerate(range(0, length, span)):
            for i in range(0, len(entries), block_tokens):
                count, end = min(block_tokens, len(entries) - i), min(first + span, length)
                fields += len(members) + i, count, row, first, end, length, split, 0
        members += entries
        lengths += [length] * len(entries)
        split_counts += [ceil_div(length, span)] * len(entries)
    q_blocks = np.array(fields, np.int32).reshape(-1, FIELDS)
    return q_blocks, np.array([members, lengths, split_counts], np.intp)


def _prompt_q_blocks(layout: Layout, spec: CacheSpec, block_tokens: int) -> np.ndarray:
    """[blocks, FIELDS]: the query blocks of every entry that has more than one token."""
    entry, index = repeat_indices(np.where(layout.counts > 1, -(-layout.counts // block_tokens), 0))
    done = index * block_tokens
    count = np.minimum(layout.counts[entry] - done, block_tokens)
    position = layout.starts[entry] + done
    q_blocks = np.zeros((len(entry), FIELDS), np.int32)
    q_blocks[:, 0], q_blocks[:, 1], q_blocks[:, 2] = (
        layout.offsets[entry] + done,
        count,
        layout.rows[entry],
    )
    if spec.window:
        q_blocks[:, 3] = np.maximum(position - spec.window + 1, 0)
    q_blocks[:, 4], q_blocks[:, 5], q_blocks[:, 6] = position + count, position, -1
    return q_blocks


def _write_kv_splits(
    plan: np.ndarray,
    spec: CacheSpec,
    sizes: AttentionPlanSizes,
    tokens: np.ndarray,
    rows: np.ndarray,
    firsts: np.ndarray,
    ends: np.ndarray,
    prefix_partials: np.ndarray,
) -> np.ndarray:
    """Split long rows so that every SM has work. Returns each token's count of partials.

    No split is longer than an even share of all keys. Each row's shorter remainder is scheduled
    last, which keeps the GPU full to the end.
    """
    keys, unit = ends - firsts, 32 if sizes.streamed else 64
    span = np.full(len(keys), ceil_div(int(keys.sum()), sizes.spare_splits), keys.dtype)
    if spec.head_dim > 128 or spec.dtype in BYTE_DTYPES:
        # One program merges a token's partials, each as large as a key and value for every query
        # head. At this split length the merge reads as much as a split does, so more splits would
        # only be slower.
        span = np.maximum(span, np.sqrt(keys * (spec.heads / spec.kv_heads)).astype(span.dtype))
    span += -span % unit
    kv_splits = -(-keys // span)
    partials = kv_splits + prefix_partials
    first_partials = partials.cumsum() - partials

    entry, index = repeat_indices(kv_splits)
    whole = (
        tokens,
        rows,
        firsts,
        ends,
        first_partials + prefix_partials,
        first_partials,
        partials,
        kv_splits * (prefix_partials == 0),
    )
    records, span = np.array(whole, np.int32).take(entry, axis=1), span[entry]
    records[2] += index * span
    records[3] = np.minimum(records[2] + span, records[3])
    records[4] += index
    longest_first = (records[2] - records[3]).argsort(kind="stable")
    plan[: records.size] = records.T.take(longest_first, axis=0).ravel()
    return partials


def repeat_indices(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each index i repeated counts[i] times, and the number of each repeat, from 0."""
    owner = np.arange(len(counts)).repeat(counts)
    return owner, np.arange(len(owner)) - (counts.cumsum() - counts)[owner]
