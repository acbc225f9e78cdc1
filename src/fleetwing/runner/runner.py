"""Carries out step plans. No call here waits for the device."""

from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from typing import Concatenate, ParamSpec, TypeVar

import numpy as np
import torch
from torch import Tensor

from fleetwing.core.cache import CacheSpec, Capacity
from fleetwing.core.errors import RequestError
from fleetwing.core.output import TokenLogprobs
from fleetwing.core.step import Scoring, StepPlan, StepResult
from fleetwing.models.model import Model
from fleetwing.ops.attention import Layout
from fleetwing.ops.op import using
from fleetwing.platforms import Platform
from fleetwing.runner.drafter import DraftRunner
from fleetwing.runner.residence import Residence
from fleetwing.runner.sampler import CHUNK, Masks
from fleetwing.runner.steps import Steps
from fleetwing.runner.table import RequestTable

P = ParamSpec("P")
R = TypeVar("R")
AnyRunner = TypeVar("AnyRunner", bound="Runner")
Scores = Callable[[], list[TokenLogprobs]]
IMAGE_PROMPTS = (2, 256)  # Tokens. RoPE has one variant for few, and one for many.


def on_platform(
    method: Callable[Concatenate[AnyRunner, P], R],
) -> Callable[Concatenate[AnyRunner, P], R]:
    @wraps(method)
    def call(self: AnyRunner, /, *args: P.args, **kwargs: P.kwargs) -> R:
        with torch.inference_mode(), using(self.platform.ops):
            return method(self, *args, **kwargs)

    return call


class Runner:
    residence: Residence  # Set at start-up, as is the next.
    residents: list[tuple[Residence, Model]]  # With any draft model.

    def __init__(
        self,
        platform: Platform,
        model: Model,
        limits: Capacity,
        draft: Model | None = None,
        specs: list[CacheSpec] | None = None,
    ) -> None:
        """`specs` are the whole model's, where `model` is only a stage of it."""
        self.platform, self.model, self.limits = platform, model, limits
        self.groups = list(dict.fromkeys(specs or model.cache_specs))
        # A draft's keys lie in the same slots as the target's, in a pool that keeps every position.
        if draft and all(spec.window for spec in self.groups):
            self.groups.append(replace(draft.cache_specs[0], window=None))
        self._scores: list[tuple[int, Scores]] = []
        self._refused: dict[int, str] = {}
        self._drafted: Callable[[], dict[int, int]] = dict
        self._allocate_tables(draft)

    @on_platform
    def _allocate_tables(self, draft: Model | None) -> None:
        platform, model, limits = self.platform, self.model, self.limits
        sizes = (limits.rows, limits.max_length, len(self.groups), limits.page_size)
        self.table = RequestTable(platform, *sizes, model.vocab_size)
        pools = {spec: pool for pool, spec in enumerate(self.groups)}
        self.steps = Steps(platform, model, limits, self.table, pools)
        self.drafter, self._all_steps = None, [self.steps]
        if draft:
            pool = next(pool for spec, pool in pools.items() if not spec.window)
            predicts = draft is model.predictor
            self.drafter = DraftRunner(platform, draft, limits, self.table, pool, predicts)
            self._all_steps.append(self.drafter.steps)

    @on_platform
    def allocate_cache(self, capacity: Capacity) -> None:
        slots = [(pool.pages + 1) * capacity.page_size for pool in capacity.pools]
        self.drop_cache_and_steps()
        self.steps.allocate(slots, capacity.states)
        if self.drafter:
            self.drafter.allocate(slots)
            self.steps.handed = self.drafter.steps.handed

    def drop_cache_and_steps(self) -> None:
        for steps in self._all_steps:
            steps.drop()

    @on_platform
    def rehearse(self, largest: bool = False) -> None:
        """Use every variant of every kernel, or else as much memory as any step will."""
        for steps in self._all_steps:
            steps.rehearse(steps.largest if largest else steps.buckets.representatives())
        if self.steps.has_logits:
            self._rehearse_scoring()
        longest = min(max(self.steps.buckets.mixed, default=1), self.limits.max_length)
        for tokens in () if largest else IMAGE_PROMPTS:
            self.model.rehearse_images(min(tokens, longest))
        words = -(-self.model.vocab_size // 32)
        self.steps.sampler.mask(([0], np.full((1, words), -1, np.int32)))
        for table in (self.table.tokens, self.table.settings):
            self.table.write(table, [(self.table.padding_row, 0, np.zeros(1, np.int32))])

    @on_platform
    def capture(self) -> None:
        # Unless a platform replays by calling again, it cannot capture a read on the host.
        calls_again = type(self.platform).capture is Platform.capture
        for steps in self._all_steps:
            model = steps.model
            if model.capturable and (calls_again or model.host_ops <= self.platform.ops.keys()):
                steps.capture()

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
        if self.drafter:
            self._drafted = self.drafter.fill(plan, self._share)

        layout = self.steps.lay_out(plan)
        self._refused |= self.model.prepare(layout)
        if plan.scorings:
            hidden = self.steps.run_whole(plan)
            for scoring in plan.scorings if self.steps.has_logits else ():
                for done in range(0, scoring.count, CHUNK):
                    self._scores.append((scoring.entry, self._score(hidden, layout, scoring, done)))
        else:
            self.steps.run(plan, layout)
        self.steps.head(len(plan.sampled))

    def drafts(self) -> dict[int, int]:
        """Wait for the tokens that the last plan left UNKNOWN. They come before its logits."""
        return self._drafted()

    @on_platform
    def sample(self, plan: StepPlan, masks: Masks | None) -> Callable[[], StepResult]:
        """Queue the draw that follows `forward(plan)`. The returned function waits for it."""
        drawn, drafted = self.steps.sampler.run(plan, masks, self.steps.draw), self._drafted
        scores, self._scores = self._scores, []
        refused, self._refused = self._refused, {}

        def result() -> StepResult:
            prompt_logprobs: dict[int, list[TokenLogprobs]] = {}
            for entry, part in scores:
                prompt_logprobs.setdefault(entry, []).extend(part())
            return StepResult(*drawn(), prompt_logprobs, refused, drafted())

        return result

    def _share(self, steps: Steps, count: int) -> None:
        """Let any other ranks have the tokens that were just drawn."""

    def _rehearse_scoring(self) -> None:
        """A chunk of a scored prompt may have more rows of logits than any step samples."""
        model, rows = self.model, CHUNK
        hidden = torch.zeros(
            rows, model.hidden_size, dtype=model.dtype, device=self.platform.device
        )
        while rows > self.limits.entries:
            model.logits(hidden[:rows], self.steps.sampler.logits[:rows])
            rows //= 2

    def _score(self, hidden: Tensor, layout: Layout, scoring: Scoring, done: int) -> Scores:
        entry, position, sampler = scoring.entry, scoring.position + done, self.steps.sampler
        count = min(CHUNK, scoring.count - done)
        first = layout.offsets[entry] + position - layout.starts[entry]
        logits = sampler.logits[:count]
        self.model.logits(hidden[first : first + count], logits)
        following = self.table.following[layout.rows[entry], position : position + count]
        return sampler.score(logits, following, [scoring.alternatives] * count)
