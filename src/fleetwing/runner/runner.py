"""Carries out step plans. No call here waits for the device."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Concatenate, ParamSpec, TypeVar

import numpy as np
import torch
from torch import Tensor

from fleetwing.core.cache import CacheSpec, Capacity, PoolSpec
from fleetwing.core.errors import RequestError
from fleetwing.core.output import TokenLogprobs
from fleetwing.core.step import Scoring, StepPlan, StepResult
from fleetwing.layers.batch import Batch
from fleetwing.models.model import Model
from fleetwing.ops.attention import CacheView, Layout
from fleetwing.ops.cache import empty_cache
from fleetwing.ops.op import using
from fleetwing.ops.quantized import Rows
from fleetwing.ops.table import lookup, take_rows
from fleetwing.platforms import Platform
from fleetwing.runner.buckets import Buckets
from fleetwing.runner.inputs import Shape, StepInputs, lay_out
from fleetwing.runner.residence import Residence
from fleetwing.runner.sampler import CHUNK, Masks, Sampler
from fleetwing.runner.table import RequestTable

P = ParamSpec("P")
R = TypeVar("R")
AnyRunner = TypeVar("AnyRunner", bound="Runner")
Scores = Callable[[], list[TokenLogprobs]]


def on_platform(
    method: Callable[Concatenate[AnyRunner, P], R],
) -> Callable[Concatenate[AnyRunner, P], R]:
    @wraps(method)
    def call(self: AnyRunner, /, *args: P.args, **kwargs: P.kwargs) -> R:
        with torch.inference_mode(), using(self.platform.ops):
            return method(self, *args, **kwargs)

    return call


class Runner:
    residence: Residence  # Set at start-up.

    def __init__(
        self,
        platform: Platform,
        model: Model,
        limits: Capacity,
        specs: list[CacheSpec] | None = None,
    ) -> None:
        """`specs` are the whole model's, where `model` is only a stage of it."""
        self.platform, self.model, self.limits = platform, model, limits
        self.groups = list(dict.fromkeys(specs or model.cache_specs))
        self.buckets = Buckets(platform.tuning, limits)
        self._largest = [
            Shape(limits.step_tokens, False),
            Shape(min(limits.rows, limits.step_tokens), True),
        ]
        self._caches: list[tuple[Rows, int]] = []  # For each layer, with its group.
        self._steps: dict[Shape, Callable[[], None]] = {}
        self._heads: dict[int, tuple[Callable[[], None], Callable[[], None]]] = {}
        self._scores: list[tuple[int, Scores]] = []
        self._refused: dict[int, str] = {}
        self._draw: Callable[[], None] = lambda: None
        self._allocate_tables()

    @on_platform
    def _allocate_tables(self) -> None:
        platform, model, limits = self.platform, self.model, self.limits
        rows, vocab = limits.rows, model.vocab_size
        self.table = RequestTable(
            platform, rows, limits.max_length, len(self.groups), limits.page_size, vocab
        )
        self.inputs = StepInputs(platform, self.groups, rows, self._largest + self.buckets.shapes())
        self.sampler = Sampler(platform, self.table, self.inputs, vocab)
        self.hidden = torch.zeros(
            rows, model.hidden_size, dtype=model.dtype, device=platform.device
        )

    @on_platform
    def allocate_cache(self, pools: tuple[PoolSpec, ...]) -> None:
        self._caches = []
        for spec in self.model.cache_specs:
            group = self.groups.index(spec)
            slots = (pools[group].pages + 1) * self.limits.page_size
            cache = empty_cache(spec, slots, self.model.dtype, self.platform.device)
            self._caches.append((cache, group))

    def drop_cache_and_steps(self) -> None:
        self._caches, self._steps, self._heads, self._draw = [], {}, {}, lambda: None

    @on_platform
    def rehearse(self, shapes: list[Shape]) -> None:
        """Run steps of nothing but padding, so that no request is the first to use a kernel."""
        for shape in shapes:
            layout = self._upload(StepPlan(), shape)
            self._forward(layout, layout.max_entries)
            self._head(layout.max_entries)
            self.sampler.draw(layout.max_entries)
        self.sampler.mask(([0], np.full((1, -(-self.model.vocab_size // 32)), -1, np.int32)))
        for table in (self.table.tokens, self.table.settings):
            self.table.write(table, [(self.table.padding_row, 0, np.zeros(1, np.int32))])

    def rehearse_largest(self) -> None:
        self.rehearse(self._largest)

    @on_platform
    def capture(self) -> None:
        capture = self.platform.capture
        for shape in self.buckets.shapes():
            layout = self._upload(StepPlan(), shape)
            self._steps[shape] = capture(partial(self._captured, layout))
        for rows in reversed(self.buckets.plain):
            head, draw = partial(self._head, rows), partial(self.sampler.draw, rows)
            self._heads[rows] = capture(head), capture(draw)

    @on_platform
    def forward(self, plan: StepPlan) -> None:
        """Queue the model, up to the logits."""
        self.table.apply(plan)
        for row in plan.released:
            self.model.release(row)
        for admission in plan.admissions:
            try:
                self.model.admit(admission.row, admission.request)
            except RequestError as error:
                self._refused[admission.row] = str(error)

        tokens, count = sum(plan.counts), len(plan.sampled)
        exact = Shape(tokens, tokens == len(plan.rows) and not plan.shared)
        shape = self.buckets.pad(exact)
        layout = lay_out(plan, shape, self.limits.rows)
        if shape in self._steps and not plan.scorings and self.model.can_replay(layout):
            self.inputs.upload(layout, plan.sampled)
            self._steps[shape]()
        elif plan.scorings:
            self._forward_and_score(self._upload(plan, exact), plan)
        else:
            self._forward(self._upload(plan, exact), max(count, 1))

        if count:
            head, self._draw = self._heads.get(self.buckets.pad(Shape(count, True)).tokens) or (
                partial(self._head, count),
                partial(self.sampler.draw, count),
            )
            head()

    @on_platform
    def sample(self, plan: StepPlan, masks: Masks | None) -> Callable[[], StepResult]:
        """Queue the draw that follows `forward(plan)`. The returned function waits for it."""
        drawn = self.sampler.run(plan, masks, self._draw if plan.sampled else lambda: None)
        scores, self._scores = self._scores, []
        refused, self._refused = self._refused, {}

        def result() -> StepResult:
            prompt_logprobs: dict[int, list[TokenLogprobs]] = {}
            for entry, part in scores:
                prompt_logprobs.setdefault(entry, []).extend(part())
            return StepResult(*drawn(), prompt_logprobs, refused)

        return result

    def _upload(self, plan: StepPlan, shape: Shape) -> Layout:
        layout = lay_out(plan, shape, self.limits.rows)
        self.inputs.upload(layout, plan.sampled)
        return layout

    def _batch(self, layout: Layout, keep: Tensor | None, captured: bool = False) -> Batch:
        rows, positions, *plans = self.inputs.views()
        views = [
            CacheView(
                spec, table, lookup(table, rows, positions), plan, layout.max_entries, layout.plain
            )
            for spec, table, plan in zip(self.groups, self.table.slots, plans, strict=True)
        ]
        caches = [(cache, views[group]) for cache, group in self._caches]
        ids = lookup(self.table.tokens, rows, positions)
        return Batch(ids, positions, rows, caches, keep, None if captured else layout)

    def _forward(self, layout: Layout, kept: int) -> None:
        self.hidden[:kept] = self.model(self._batch(layout, self.inputs.keep[:kept]))

    def _captured(self, layout: Layout) -> None:
        self._keep(self.model(self._batch(layout, None, captured=True)), layout.max_entries)

    def _keep(self, hidden: Tensor, count: int) -> None:
        take_rows(hidden, self.inputs.keep[:count], self.hidden[:count])

    def _head(self, rows: int) -> None:
        self.model.logits(self.hidden[:rows], self.sampler.logits[:rows])

    def _forward_and_score(self, layout: Layout, plan: StepPlan) -> None:
        hidden = self.model(self._batch(layout, None))
        self._keep(hidden, layout.max_entries)
        for scoring in plan.scorings:
            for done in range(0, scoring.count, CHUNK):
                self._scores.append((scoring.entry, self._score(hidden, layout, scoring, done)))

    def _score(self, hidden: Tensor, layout: Layout, scoring: Scoring, done: int) -> Scores:
        entry, position = scoring.entry, scoring.position + done
        count = min(CHUNK, scoring.count - done)
        first = layout.offsets[entry] + position - layout.starts[entry]
        logits = self.sampler.logits[:count]
        self.model.logits(hidden[first : first + count], logits)
        following = self.table.tokens[layout.rows[entry], position + 1 : position + 1 + count]
        return self.sampler.score(logits, following, [scoring.alternatives] * count)
