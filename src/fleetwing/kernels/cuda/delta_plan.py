"""Divides a step's runs between the two ways of applying the delta rule, on the host.

A *short* run is taken token by token. A *long* one is cut into *stretches*, each of which ends with
a save, and those into *chunks*, which are work for the tensor cores.
"""

from itertools import pairwise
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
        long = _write_long(plan, sizes, runs)
        short = np.delete(short, long, axis=0)
    _write(plan, 0, short)
    return plan


def _write_long(plan: np.ndarray, sizes: Sections, runs: Runs) -> list[int]:
    """Returns the runs that it has taken."""
    taken, records = [], []
    chunks: list[tuple[int, int, int, int]] = []
    # The longest first, so that the others fill the card beside it.
    for run in sorted(np.flatnonzero(runs.counts >= SHORTEST_LONG), key=lambda i: -runs.counts[i]):
        first, source = int(runs.offsets[run]), int(runs.sources[run])
        ends = (first + 1 + runs.saves[first : first + runs.counts[run]].nonzero()[0]).tolist()
        if len(ends) > STRETCHES:
            continue
        record = [first, source, len(chunks)]
        for start, end in pairwise([first, *ends]):
            record += [end, runs.saves[end - 1]]
            chunks += [(at, min(end - at, CHUNK), first, source) for at in range(start, end, CHUNK)]
        records.append(record + [ends[-1], 0] * (STRETCHES - len(ends)))  # Those left are empty.
        taken.append(int(run))
    _write(plan, sizes.long_at, np.array(records))
    _write(plan, sizes.chunks_at, np.array(chunks))
    return taken


def _write(plan: np.ndarray, at: int, records: np.ndarray) -> None:
    plan[at] = len(records)
    plan[at + 1 : at + 1 + records.size] = records.ravel()
