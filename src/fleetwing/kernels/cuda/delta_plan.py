"""Divides a step's runs between the two ways of applying the delta rule, on the host.

A *short* run is taken token by token. A *long* one is cut into *stretches*, each of which ends with
a save, and those into *chunks*, which are work for the tensor cores.
"""

from typing import NamedTuple

import numpy as np

from fleetwing.core.cache import StateSpec
from fleetwing.kernels.cuda.card import Card
from fleetwing.ops.recurrent import Runs

# Each list in a plan begins with its length.
# A short run: first token, tokens, source.
# A long run: first token, source, first chunk, and then the end and the slot of each stretch.
# A chunk: first token, tokens, its run's first token, its run's source.
CHUNK = 64
SHORTEST_LONG = 18
STRETCHES = 3  # A run with more saves counts as short, however many tokens it has.


class Sections(NamedTuple):
    """The sizes of a plan. It holds the short runs, the saves, the long runs and the chunks."""

    long_runs: int
    chunks: int
    saves_at: int
    long_at: int
    chunks_at: int
    size: int


def sections(spec: StateSpec, tokens: int, max_runs: int, plain: bool) -> Sections:
    # The tensor cores have no exact float32.
    long_runs = 0 if plain or spec.dtype == "float32" else min(tokens // SHORTEST_LONG, max_runs)
    chunks = long_runs and tokens // CHUNK + STRETCHES * long_runs
    saves_at = 1 + 3 * max_runs
    long_at = saves_at + tokens
    chunks_at = long_at + 1 + (3 + 2 * STRETCHES) * long_runs
    return Sections(long_runs, chunks, saves_at, long_at, chunks_at, chunks_at + 1 + 4 * chunks)


def plan_recurrence(card: Card, runs: Runs, spec: StateSpec) -> np.ndarray:
    sizes = sections(spec, runs.tokens, runs.max_runs, runs.plain)
    plan = np.zeros(sizes.size, np.int32)
    plan[sizes.saves_at : sizes.long_at] = runs.saves
    short = np.stack([runs.offsets, runs.counts, runs.sources], axis=1)
    if sizes.long_runs:
        saving = np.flatnonzero(runs.saves)
        firsts, lasts = np.searchsorted(saving, [runs.offsets, runs.offsets + runs.counts])
        is_long = (runs.counts >= SHORTEST_LONG) & (lasts - firsts <= STRETCHES)
        # The longest first, so that the others fill the card beside it.
        order = np.flatnonzero(is_long)[np.argsort(-runs.counts[is_long])]
        if len(order):
            own = firsts[order, None] + np.arange(STRETCHES)
            last = lasts[order, None] - 1
            ends = saving[np.minimum(own, last)] + 1  # Spare stretches are empty, and save nothing.
            slots = np.where(own <= last, runs.saves[ends - 1], 0)
            _write_long(plan, sizes, runs.offsets[order], runs.sources[order], ends, slots)
        short = short[~is_long]
    _write(plan, 0, short)
    return plan


def _write_long(
    plan: np.ndarray,
    sizes: Sections,
    offsets: np.ndarray,
    sources: np.ndarray,
    ends: np.ndarray,
    slots: np.ndarray,
) -> None:
    stretches = np.stack([ends, slots], axis=2).reshape(len(ends), -1)
    starts, ends = np.column_stack([offsets, ends[:, :-1]]).ravel(), ends.ravel()
    counts = -((starts - ends) // CHUNK)
    before, stretch = counts.cumsum() - counts, np.repeat(np.arange(len(counts)), counts)
    _write(plan, sizes.long_at, np.column_stack([offsets, sources, before[::STRETCHES], stretches]))
    within = np.arange(len(stretch)) - before[stretch]
    firsts, run = starts[stretch] + CHUNK * within, stretch // STRETCHES
    chunks = [firsts, np.minimum(ends[stretch] - firsts, CHUNK), offsets[run], sources[run]]
    _write(plan, sizes.chunks_at, np.stack(chunks, axis=1))


def _write(plan: np.ndarray, at: int, records: np.ndarray) -> None:
    plan[at] = len(records)
    plan[at + 1 : at + 1 + records.size] = records.ravel()
