"""The device's record of each running request: one fixed row in each of a few tables."""

import numpy as np
import torch
from torch import Tensor

from fleetwing.core.request import Request, Sampling
from fleetwing.core.step import UNKNOWN, StepPlan
from fleetwing.ops import sampling
from fleetwing.ops.table import scatter
from fleetwing.platforms import Platform

MIN_TEMPERATURE = 1e-5  # Anything colder is greedy: dividing by it could overflow.
LONG_SPAN = 1024  # From here on, a copy for each span costs less than naming each value's place.
Span = tuple[int, int, np.ndarray]  # Row, first column, values.


class RequestTable:
    def __init__(
        self, platform: Platform, rows: int, length: int, groups: int, page_size: int, vocab: int
    ) -> None:
        def table(*shape: int) -> Tensor:
            return torch.zeros(shape, dtype=torch.int32, device=platform.device)

        self._platform, self._page_size, self._vocab = platform, page_size, vocab
        self.padding_row = rows
        # Room for a last whole page, and for the token that is drawn after a full context.
        width = (length + page_size + 15) // 16 * 16
        tokens = table((rows + 1) * width + 1)
        self.tokens = tokens[:-1].view(rows + 1, width)
        self.following = tokens[1:].view(rows + 1, width)  # The token after each position.
        self.slots = [table(rows + 1, width) for _ in range(groups)]
        self.settings = table(rows + 1, sampling.SETTINGS)
        self.requests: dict[int, Request] = {}

    def apply(self, plan: StepPlan) -> None:
        for row in plan.released:
            del self.requests[row]
        if new := plan.admissions:
            self.requests |= {a.row: a.request for a in new}
            self.write(self.tokens, [(a.row, 0, a.tokens) for a in new])
            settings = [(a.row, 0, encode_settings(a.request.sampling, self._vocab)) for a in new]
            self.write(self.settings, settings)
        if guesses := [(e, token) for e, token in plan.drafts.items() if token != UNKNOWN]:
            updates = [(plan.rows[entry], plan.starts[entry], token) for entry, token in guesses]
            scatter(self.tokens, self._platform.upload(np.array(updates, np.int32).T.ravel()))
        if plan.grants:
            size = self._page_size
            within = np.arange(size, dtype=np.int32)
            for group, slots in enumerate(self.slots):
                spans = [
                    (g.row, g.first_page * size, (g.pages[group, :, None] * size + within).ravel())
                    for g in plan.grants
                ]
                self.write(slots, spans)

    def write(self, table: Tensor, spans: list[Span]) -> None:
        rows, firsts, values = zip(*spans, strict=True)
        counts = np.array([len(v) for v in values])
        if counts.mean() >= LONG_SPAN:
            parts = self._platform.upload(np.concatenate(values)).split(counts.tolist())
            for row, first, part in zip(rows, firsts, parts, strict=True):
                table[row, first : first + len(part)] = part
            return
        updates = np.empty((3, counts.sum()), np.int32)
        updates[0] = np.repeat(rows, counts)
        updates[1] = ranges(np.array(firsts), counts)
        updates[2] = np.concatenate(values)
        scatter(table, self._platform.upload(updates.ravel()))


def encode_settings(wanted: Sampling, vocab: int) -> np.ndarray:
    row = np.zeros(sampling.SETTINGS, np.uint32)
    floats = row.view(np.float32)
    if wanted.temperature >= MIN_TEMPERATURE:
        floats[sampling.TEMPERATURE] = wanted.temperature
    floats[sampling.TOP_P], floats[sampling.MIN_P] = wanted.top_p, wanted.min_p
    row[sampling.TOP_K] = wanted.top_k if wanted.top_k < vocab else 0
    row[sampling.SEED_HIGH], row[sampling.SEED_LOW] = divmod(wanted.seed, 2**32)
    return row.view(np.int32)


def ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The ranges [start, start + count), laid end to end."""
    ends = np.cumsum(counts)
    return np.repeat(starts + counts - ends, counts) + np.arange(counts.sum())
