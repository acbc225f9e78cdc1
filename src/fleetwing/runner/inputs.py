"""A step's inputs travel as one array, to one buffer that captured steps can read."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fleetwing.core.cache import CacheSpec, Capacity, StateSpec
from fleetwing.core.step import StepPlan
from fleetwing.ops.attention import Layout, plan_attention
from fleetwing.ops.recurrent import Runs, plan_recurrence
from fleetwing.platforms import Platform
from fleetwing.runner.table import ranges


class Shape(NamedTuple):
    """All that a captured step depends on."""

    tokens: int
    plain: bool


def lay_out(plan: StepPlan, shape: Shape, max_entries: int) -> Layout:
    rows, starts, counts = np.array([plan.rows, plan.starts, plan.counts], np.int32)
    offsets = np.arange(len(rows)) if shape.plain else np.cumsum(counts) - counts
    entries = min(shape.tokens, max_entries)
    return Layout(rows, starts, counts, offsets, plan.shared, shape.tokens, entries, shape.plain)


def find_runs(plan: StepPlan, layout: Layout) -> Runs:
    """A row's entries, which are adjacent, form one run."""
    ends = layout.offsets + layout.counts
    saves = np.zeros(layout.tokens, np.int32)
    saves[ends - 1] = plan.targets
    for entry, marks in plan.marks.items():
        for position, slot in marks:
            saves[layout.offsets[entry] + position - layout.starts[entry] - 1] = slot
    firsts = np.flatnonzero(np.diff(layout.rows, prepend=-1))
    offsets, sources = layout.offsets[firsts], np.array(plan.sources, np.int32)[firsts]
    counts = np.diff(np.concatenate([offsets, ends[-1:]]))
    return Runs(offsets, counts, sources, saves, layout.tokens, layout.max_entries, layout.plain)


class StepInputs:
    """The buffer: four arrays for sampling, two for the tokens, then each kind of layer's plan."""

    def __init__(
        self,
        platform: Platform,
        groups: list[CacheSpec],
        recurrent: list[StateSpec],
        limits: Capacity,
        shapes: list[Shape],
        ahead: int,
    ) -> None:
        """A token is drawn for the position `ahead` places after the next one."""
        self._platform, self._groups, self._recurrent = platform, groups, recurrent
        self.max_entries, self._padding_row, self._ahead = limits.entries, limits.rows, ahead
        self._sampling_size = 4 * _aligned(self.max_entries)
        empty = StepPlan()
        size = max(len(self._pack(empty, lay_out(empty, s, self.max_entries))[0]) for s in shapes)
        self._buffer = torch.zeros(size, dtype=torch.int32, device=platform.device)
        # For each sampled entry: its last token, its row, the next position, and the drawn one.
        self.keep, self.sample_rows, self.next_positions, self.sample_positions = (
            self._buffer[: self._sampling_size].view(4, -1).unbind()
        )
        self._sections: list[slice] = []

    def upload(self, plan: StepPlan, layout: Layout) -> None:
        array, self._sections = self._pack(plan, layout)
        self._platform.upload(array, self._buffer[: len(array)])

    def views(self) -> list[Tensor]:
        """Of the last upload: each token's row, each token's position, and the plans."""
        return [self._buffer[section] for section in self._sections]

    def _pack(self, plan: StepPlan, layout: Layout) -> tuple[np.ndarray, list[slice]]:
        plans, sampled = [plan_attention(layout, spec) for spec in self._groups], plan.sampled
        if self._recurrent:
            runs = find_runs(plan, layout)
            plans += [plan_recurrence(runs, spec) for spec in self._recurrent]
        sections, end = [], self._sampling_size
        for size in (layout.tokens, layout.tokens, *map(len, plans)):
            sections.append(slice(end, end + size))
            end += _aligned(size)
        array = np.zeros(end, np.int32)

        keep, sample_rows, following, drawn = array[: self._sampling_size].reshape(4, -1)
        chosen = slice(None) if len(sampled) == len(layout.rows) else sampled
        count, counts = len(sampled), layout.counts[chosen]
        keep[:count] = layout.offsets[chosen] + counts - 1
        sample_rows[:count], sample_rows[count:] = layout.rows[chosen], self._padding_row
        following[:count] = layout.starts[chosen] + counts
        drawn[:count] = following[:count] + self._ahead

        rows, positions = layout.rows, layout.starts
        if not layout.plain:
            rows, positions = np.repeat(rows, layout.counts), ranges(positions, layout.counts)
        array[sections[0]] = self._padding_row
        for section, values in zip(sections, (rows, positions, *plans), strict=True):
            array[section.start : section.start + len(values)] = values
        return array, sections


def _aligned(size: int) -> int:
    """Sections start on 16 bytes, or a kernel would be compiled anew for each alignment."""
    return size + -size % 4
