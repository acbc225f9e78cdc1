"""A step's inputs travel as one array, to one buffer that captured steps can read."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fleetwing.core.cache import CacheSpec
from fleetwing.core.step import StepPlan
from fleetwing.ops.attention import Layout, plan_attention
from fleetwing.platforms import Platform
from fleetwing.runner.table import ranges


class Shape(NamedTuple):
    """All that a captured step depends on."""

    tokens: int
    plain: bool


def lay_out(plan: StepPlan, shape: Shape, max_rows: int) -> Layout:
    rows, starts, counts = np.array([plan.rows, plan.starts, plan.counts], np.int32)
    offsets = np.arange(len(rows)) if shape.plain else np.cumsum(counts) - counts
    entries = min(shape.tokens, max_rows)
    return Layout(rows, starts, counts, offsets, plan.shared, shape.tokens, entries, shape.plain)


class StepInputs:
    """The buffer: three arrays for sampling, then two for the tokens, then each group's plan."""

    def __init__(
        self, platform: Platform, groups: list[CacheSpec], max_rows: int, shapes: list[Shape]
    ) -> None:
        self._platform, self._groups, self._padding_row = platform, groups, max_rows
        self._sampling_size = 3 * _aligned(max_rows)
        size = max(len(self._pack(lay_out(StepPlan(), s, max_rows), [])[0]) for s in shapes)
        self._buffer = torch.zeros(size, dtype=torch.int32, device=platform.device)
        # For each sampled entry: the token to sample from, its row, and the new token's position.
        self.keep, self.sample_rows, self.sample_positions = (
            self._buffer[: self._sampling_size].view(3, -1).unbind()
        )
        self._sections: list[slice] = []

    def upload(self, layout: Layout, sampled: list[int]) -> None:
        array, self._sections = self._pack(layout, sampled)
        self._platform.upload(array, self._buffer[: len(array)])

    def views(self) -> list[Tensor]:
        """Of the last upload: each token's row, each token's position, and the attention plans."""
        return [self._buffer[section] for section in self._sections]

    def _pack(self, layout: Layout, sampled: list[int]) -> tuple[np.ndarray, list[slice]]:
        plans = [plan_attention(layout, spec) for spec in self._groups]
        sections, end = [], self._sampling_size
        for size in (layout.tokens, layout.tokens, *map(len, plans)):
            sections.append(slice(end, end + size))
            end += _aligned(size)
        array = np.zeros(end, np.int32)

        keep, sample_rows, sample_positions = array[: self._sampling_size].reshape(3, -1)
        chosen = slice(None) if len(sampled) == len(layout.rows) else sampled
        count, counts = len(sampled), layout.counts[chosen]
        keep[:count] = layout.offsets[chosen] + counts - 1
        sample_rows[:count], sample_rows[count:] = layout.rows[chosen], self._padding_row
        sample_positions[:count] = layout.starts[chosen] + counts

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
