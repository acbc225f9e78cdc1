"""Runs a draft model or a prediction head, which writes its guesses into the request table.

It computes nothing until a row is to get drafts, and then first catches up with that row. So a
drafter that has been paused costs no time. It draws with the row's own settings and seed, and
therefore with the very noise that the target will use at that position.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec
import numpy as np
import torch

from fleetwing.core.cache import Capacity
from fleetwing.core.step import StepPlan
from fleetwing.models.model import Model
from fleetwing.ops.cache import slot_bytes
from fleetwing.ops.recurrent import state_bytes
from fleetwing.ops.table import lookup
from fleetwing.platforms import Platform
from fleetwing.runner.steps import Steps
from fleetwing.runner.table import RequestTable

FEW = 17  # Up to this many tokens are computed as decodes, which spread a long row over the card.
Share = Callable[[Steps, int], None]


@dataclass
class Row:
    done: int = 0  # Positions that the drafter has computed from the request's real tokens.
    pages: list[np.ndarray] = field(default_factory=list)


class DraftRunner:
    def __init__(
        self,
        platform: Platform,
        model: Model,
        limits: Capacity,
        table: RequestTable,
        pool: int,
        predicts: bool,
    ) -> None:
        self._platform, self._model, self._limits, self._table = platform, model, limits, table
        self.pool, self._predicts = pool, predicts
        groups = dict.fromkeys(model.cache_specs, pool)
        self.steps = Steps(platform, model, limits, table, groups, predicts)
        self.slot_bytes = sum(map(slot_bytes, model.cache_specs))
        self.slot_bytes += predicts * model.hidden_size * model.dtype.itemsize
        self._rows: dict[int, Row] = {}
        # A recurrent model has two states for each row that drafts: after `done`, and after drafts.
        self._seats = min(limits.draft_entries // 2, limits.rows) if model.state_specs else 0
        self.state_bytes = (2 * self._seats + 1) * sum(map(state_bytes, model.state_specs))
        self._seated: OrderedDict[int, int] = OrderedDict()  # The least recently used first.
        self._computed = np.zeros(0, bool)  # By page: whether it has the drafter's keys too.

    def allocate(self, slots: list[int]) -> None:
        model, count = self._model, slots[self.pool]
        self.steps.allocate(slots, 2 * self._seats)
        self._computed = np.zeros(count // self._limits.page_size, bool)
        if self._predicts:
            handed = torch.zeros(
                count, model.hidden_size, dtype=model.dtype, device=self._platform.device
            )
            self.steps.handed = handed, self.pool

    def fill(self, plan: StepPlan, share: Share) -> Callable[[], dict[int, int]]:
        """Queue the plan's drafts. The function that comes back waits for their values."""
        self._follow(plan)
        if not plan.drafts:
            return dict
        counts = Counter(plan.rows[entry] for entry in plan.drafts)
        # The position from which each row's first draft is drawn is the last one before this.
        ends = {plan.rows[e]: plan.starts[e] - self._predicts for e in reversed(plan.drafts)}
        if self._seats:
            self._seat(list(ends))
        self._catch_up(ends, share)
        for done in range(max(counts.values()) - 1):
            step = StepPlan()
            for row in (row for row, count in counts.items() if count > done + 1):
                first = 2 * self._seated.get(row, 0) + 1
                _add(step, row, ends[row] + done, 1, first + bool(done), first + 1, sampled=True)
            self._run(step, share)

        places = np.array([(plan.rows[e], plan.starts[e]) for e in plan.drafts], np.int32).T
        rows, positions = (self._platform.upload(np.ascontiguousarray(part)) for part in places)
        tokens = self._platform.download(lookup(self._table.tokens, rows, positions))
        return lambda: dict(zip(plan.drafts, tokens().tolist(), strict=True))

    def _follow(self, plan: StepPlan) -> None:
        """A prefix from the cache may have the drafter's keys already. New pages never do."""
        size = self._limits.page_size
        for row in plan.released:
            state = self._rows.pop(row)
            self._computed[np.concatenate(state.pages)[: state.done // size]] = True
            self._model.release(row)
        for new in plan.admissions:
            self._rows[new.row] = Row()
            self._model.admit(new.row, msgspec.structs.replace(new.request, images=None))
        for grant in plan.grants:
            state, pages, cached = self._rows[grant.row], grant.pages[self.pool], 0
            if not state.pages:
                cached = plan.starts[plan.rows.index(grant.row)] // size
                if not self._seats:
                    known = int(np.argmin(np.append(self._computed[pages[:cached]], False)))
                    state.done = max(known * size - self._predicts, 0)
            self._computed[pages[cached:]] = False
            state.pages.append(pages)

    def _seat(self, rows: list[int]) -> None:
        seated = self._seated
        for row in sorted(rows, key=lambda row: row not in seated):
            if row not in seated:
                full = len(seated) == self._seats
                seated[row] = seated.popitem(last=False)[1] if full else len(seated)
                self._rows[row].done = 0
            seated.move_to_end(row)

    def _catch_up(self, ends: dict[int, int], share: Share) -> None:
        limits, step, room = self._limits, StepPlan(), self._limits.step_tokens
        behind = [end - self._rows[row].done for row, end in ends.items()]
        singly = max(behind) <= FEW and sum(behind) <= min(limits.entries, room)
        for row, end in ends.items():
            state, slot = self._rows[row], 2 * self._seated.get(row, 0) + 1
            while state.done < end:
                if not room:
                    self._run(step, share)
                    step, room = StepPlan(), limits.step_tokens
                count = 1 if singly else min(end - state.done, room)
                last = state.done + count == end
                source, target = slot * bool(state.done), slot * (last or not singly)
                _add(step, row, state.done, count, source, target, sampled=last)
                state.done, room = state.done + count, room - count
        self._run(step, share)

    def _run(self, step: StepPlan, share: Share) -> None:
        self.steps.run(step, self.steps.lay_out(step))
        self.steps.head(len(step.sampled))
        self.steps.draw()
        share(self.steps, len(step.sampled))


def _add(
    step: StepPlan, row: int, start: int, count: int, source: int, target: int, sampled: bool
) -> None:
    if sampled:
        step.sampled.append(len(step.rows))
    step.rows.append(row)
    step.starts.append(start)
    step.counts.append(count)
    step.sources.append(source)
    step.targets.append(target)
