"""Divides a step's runs between the recurrent and chunked kernels, on the host.

A *run* is one request's tokens in this step, and its *source* is the slot of its initial state. A
*short* run is processed token by token. A *long* run is cut into *segments*, each of which ends by
saving the state to a slot, and those into *chunks* for the tensor cores. The kernels in mamba/ read
the same plan.
"""

from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from fleetwing.core.cache import StateSpec
from fleetwing.kernels.cuda.device_info import DeviceInfo
from fleetwing.ops.recurrent import Runs

# The plan's int32 records. Each list of them begins with its length.
# Short run: first token, token count, source.
# Long run: first token, source, first chunk, and then the end and the slot of each segment.
# Chunk: first token, token count, its run's first token, its run's source.
CHUNK = 64
MIN_LONG_RUN = 18
SEGMENTS = 3  # A run with more saves counts as short, however many tokens it has.


class GdnPlanSizes(NamedTuple):
    """The sizes and offsets of a plan: short runs, each token's save slot, long runs, chunks."""

    long_runs: int
    chunks: int
    saves_at: int
    long_at: int
    chunks_at: int
    size: int


def plan_sizes(dtype: str, tokens: int, max_runs: int, plain: bool) -> GdnPlanSizes:
    """Size a plan from the step's shape alone, so that one CUDA graph serves all such steps."""
    # The tensor cores have no exact float32.
    long_runs = 0 if plain or dtype == "float32" else min(tokens // MIN_LONG_RUN, max_runs)
    chunks = long_runs and tokens // CHUNK + SEGMENTS * long_runs
    saves_at = 1 + 3 * max_runs
    long_at = saves_at + tokens
    chunks_at = long_at + 1 + (3 + 2 * SEGMENTS) * long_runs
    return GdnPlanSizes(long_runs, chunks, saves_at, long_at, chunks_at, chunks_at + 1 + 4 * chunks)


def plan_recurrence(gpu: DeviceInfo, runs: Runs, spec: StateSpec) -> np.ndarray:
    if not gpu.invariant:
        return plan_runs(gpu, runs, spec.dtype)
    tokens = np.arange(runs.tokens)
    owners = np.searchsorted(runs.offsets, tokens, "right") - 1
    owners[tokens >= np.append(runs.offsets + runs.counts, 0)[owners]] = -1
    plan = plan_runs(gpu, replace(runs, plain=True), spec.dtype)
    return np.concatenate([plan, owners], dtype=np.int32)  # As invariant.py reads it.


def plan_runs(gpu: DeviceInfo, runs: Runs, dtype: str) -> np.ndarray:
    sizes = plan_sizes(dtype, runs.tokens, runs.max_runs, runs.plain)
    plan = np.zeros(sizes.size, np.int32)
    plan[sizes.saves_at : sizes.long_at] = runs.saves
    short = np.stack([runs.offsets, runs.counts, runs.sources], axis=1)
    if sizes.long_runs:
        long = _write_long(plan, sizes, runs)
        short = np.delete(short, long, axis=0)
    _write(plan, 0, short)
    return plan


def find_state_sources(
    gpu: DeviceInfo, plan: np.ndarray, max_runs: int, offsets: np.ndarray
) -> np.ndarray:
    """A token and its drafts are always a short run."""
    return 3 * np.searchsorted(plan[1 : 1 + 3 * plan[0] : 3], offsets) + 3


def _write_long(plan: np.ndarray, sizes: GdnPlanSizes, runs: Runs) -> list[int]:
    """Write the long runs and their chunks to `plan`. Returns those runs' indices."""
    taken, records = [], []
    chunks: list[tuple[int, int, int, int]] = []
    # Longest first, so that the shorter runs fill the GPU beside it.
    for run in sorted(np.flatnonzero(runs.counts >= MIN_LONG_RUN), key=lambda i: -runs.counts[i]):
        first, source = int(runs.offsets[run]), int(runs.sources[run])
        ends = (first + 1 + runs.saves[first : first + runs.counts[run]].nonzero()[0]).tolist()
        if len(ends) > SEGMENTS:
            continue
        record = [first, source, len(chunks)]
        for start, end in pairwise([first, *ends]):
            record += [end, runs.saves[end - 1]]
            chunks += [(at, min(end - at, CHUNK), first, source) for at in range(start, end, CHUNK)]
        records.append(record + [ends[-1], 0] * (SEGMENTS - len(ends)))  # Pad with empty segments.
        taken.append(int(run))
    _write(plan, sizes.long_at, np.array(records))
    _write(plan, sizes.chunks_at, np.array(chunks))
    return taken


def _write(plan: np.ndarray, at: int, records: np.ndarray) -> None:
    plan[at] = len(records)
    plan[at + 1 : at + 1 + records.size] = records.ravel()
