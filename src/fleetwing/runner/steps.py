"""One model's caches and captured steps: from a plan's entries to their logits."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from fleetwing.core.cache import CacheSpec, Capacity
from fleetwing.core.step import StepPlan
from fleetwing.layers.batch import Batch
from fleetwing.models.model import Model
from fleetwing.ops.attention import CacheView, Layout
from fleetwing.ops.cache import empty_cache
from fleetwing.ops.quantized import Rows
from fleetwing.ops.recurrent import State, StateView, empty_state
from fleetwing.ops.table import copy_rows, lookup, put_rows, take_rows
from fleetwing.platforms import Platform
from fleetwing.runner.buckets import Buckets
from fleetwing.runner.inputs import Shape, StepInputs, lay_out
from fleetwing.runner.sampler import Sampler
from fleetwing.runner.table import RequestTable


class Steps:
    def __init__(
        self,
        platform: Platform,
        model: Model,
        limits: Capacity,
        table: RequestTable,
        groups: dict[CacheSpec, int],
        predicts: bool = False,
    ) -> None:
        """`groups` gives the pool, and so the slot table, of each kind of cache. A model that
        `predicts` reads the token after each position, and draws the one after that."""
        self.model, self._platform, self._limits, self._table = model, platform, limits, table
        self._groups, self._predicts = groups, predicts
        self._recurrent = list(dict.fromkeys(model.state_specs))
        self.buckets = Buckets(platform.tuning, limits, model.hidden_size)
        self.largest = [
            Shape(limits.step_tokens, False),
            Shape(min(limits.entries, limits.step_tokens), True),
        ]
        shapes = self.largest + self.buckets.shapes()
        self.inputs = StepInputs(platform, list(groups), self._recurrent, limits, shapes, predicts)
        self.sampler = Sampler(platform, table, self.inputs, model.vocab_size)
        self._hidden = torch.zeros(
            limits.entries, model.hidden_size, dtype=model.dtype, device=platform.device
        )
        self.has_logits = True  # Not so in a pipeline's earlier stages.
        # For a predictor: what each slot's token hands on to it, and the pool of those slots.
        self.handed: tuple[Tensor, int] | None = None
        self.drop()

    def drop(self) -> None:
        self.handed = None
        self._caches: list[Rows] = []
        self._states: list[State] = []
        self._captured: dict[Shape, Callable[[], None]] = {}
        self._heads: dict[int, tuple[Callable[[], None], Callable[[], None]]] = {}
        self.draw: Callable[[], None] = lambda: None  # From the last logits.

    def allocate(self, slots: list[int], states: int) -> None:
        """`slots` has each pool's count."""
        model, device = self.model, self._platform.device
        self.drop()
        self._caches = [
            empty_cache(spec, slots[self._groups[spec]], model.dtype, device)
            for spec in model.cache_specs
        ]
        self._states = [empty_state(spec, states + 1, device) for spec in model.state_specs]

    def rehearse(self, shapes: list[Shape]) -> None:
        """Run steps of nothing but padding, so that no request is the first to use a kernel."""
        for shape in shapes:
            layout = self._upload(StepPlan(), shape)
            if shape.plain:
                self._keep_only(layout, layout.max_entries)
            else:  # A scored prompt takes all of its tokens through the last layer.
                self._keep_from_all(layout, captured=False)
            self._head(layout.max_entries)
            self.sampler.draw(layout.max_entries)

    def capture(self) -> None:
        capture = self._platform.capture
        for shape in self.buckets.shapes():
            layout = self._upload(StepPlan(), shape)
            self._captured[shape] = capture(partial(self._to_capture, layout))
        for rows in reversed(self.buckets.plain):
            head, draw = partial(self._head, rows), partial(self.sampler.draw, rows)
            self._heads[rows] = capture(head), capture(draw)

    def lay_out(self, plan: StepPlan) -> Layout:
        """Padded to its bucket."""
        return lay_out(plan, self.buckets.pad(_shape(plan)), self._limits.entries)

    def run(self, plan: StepPlan, layout: Layout) -> None:
        """Queue the model, up to the hidden states of the sampled entries."""
        replay = self._captured.get(Shape(layout.tokens, layout.plain))
        if replay and self.model.can_replay(layout):
            self.inputs.upload(plan, layout)
            replay()
        else:
            self._keep_only(self._upload(plan, _shape(plan)), max(len(plan.sampled), 1))

    def run_whole(self, plan: StepPlan) -> Tensor:
        """As `run`, and return the hidden state of every token."""
        return self._keep_from_all(self._upload(plan, _shape(plan)), captured=False)

    def head(self, count: int) -> None:
        """Queue the logits of this many sampled entries."""
        self.draw = lambda: None
        if count:
            head, self.draw = self._heads.get(self.buckets.pad(Shape(count, True)).tokens) or (
                partial(self._head, count),
                partial(self.sampler.draw, count),
            )
            head()

    def _upload(self, plan: StepPlan, shape: Shape) -> Layout:
        layout = lay_out(plan, shape, self._limits.entries)
        self.inputs.upload(plan, layout)
        return layout

    def _keep_only(self, layout: Layout, kept: int, captured: bool = False) -> None:
        if self.handed and not self._predicts:
            self._keep_from_all(layout, captured)
        else:
            batch = self._batch(layout, self.inputs.keep[:kept], captured)
            copy_rows(self.model(batch), self._hidden[:kept])

    def _to_capture(self, layout: Layout) -> None:
        if layout.tokens > layout.max_entries:
            self._keep_only(layout, layout.max_entries, captured=True)
        else:
            self._keep_from_all(layout, captured=True)

    def _keep_from_all(self, layout: Layout, captured: bool) -> Tensor:
        batch, count = self._batch(layout, None, captured), layout.max_entries
        hidden = self.model(batch)
        take_rows(hidden, self.inputs.keep[:count], self._hidden[:count])
        if self.handed and not self._predicts:
            handed, pool = self.handed
            slots = lookup(self._table.slots[pool], batch.rows, batch.positions)
            put_rows(handed, slots, self.model.hand_on(hidden))
        return hidden

    def _batch(self, layout: Layout, keep: Tensor | None, captured: bool) -> Batch:
        rows, positions, *plans = self.inputs.views()
        table, model, sizes = self._table, self.model, (layout.max_entries, layout.plain)
        views = {
            spec: CacheView(spec, slots, lookup(slots, rows, positions), plan, *sizes)
            for (spec, pool), plan in zip(self._groups.items(), plans, strict=False)
            for slots in [table.slots[pool]]
        }
        runs = {
            spec: StateView(spec, plan, *sizes)
            for spec, plan in zip(self._recurrent, plans[len(views) :], strict=True)
        }
        caches = list(zip(self._caches, map(views.__getitem__, model.cache_specs), strict=True))
        states = list(zip(self._states, map(runs.__getitem__, model.state_specs), strict=True))
        ids = lookup(table.following if self._predicts else table.tokens, rows, positions)
        previous = None
        if self._predicts and self.handed:
            previous = take_rows(self.handed[0], caches[0][1].slots)
        return Batch(
            ids, positions, rows, caches, keep, None if captured else layout, states, previous
        )

    def _head(self, rows: int) -> None:
        if self.has_logits:
            self.model.logits(self._hidden[:rows], self.sampler.logits[:rows])
        if self.handed and self._predicts:
            # Its next draft builds on its own output, until the target computes that position.
            handed, pool = self.handed
            places = self.inputs.sample_rows[:rows], self.inputs.next_positions[:rows]
            slots = lookup(self._table.slots[pool], *places)
            put_rows(handed, slots, self.model.hand_on(self._hidden[:rows]))


def _shape(plan: StepPlan) -> Shape:
    tokens = sum(plan.counts)
    return Shape(tokens, tokens == len(plan.rows) and not plan.shared)
