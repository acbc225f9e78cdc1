"""A runner that has a part of the model. Every rank carries out every plan.

One rank, the first of the last stage, draws the tokens. Within a single stage it hands them to
the others on the device. In a pipeline they come back through the engine, with a later plan.
"""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from fleetwing.core.cache import Capacity
from fleetwing.core.step import Scoring, StepPlan, StepResult
from fleetwing.models.model import Model
from fleetwing.ops.attention import Layout
from fleetwing.platforms import Platform
from fleetwing.runner.group import Group
from fleetwing.runner.runner import Runner, Scores, on_platform
from fleetwing.runner.sampler import Masks

Drawn = list[tuple[int, int, int]]  # Row, position, token.


class RankRunner(Runner):
    def __init__(self, platform: Platform, model: Model, limits: Capacity, group: Group) -> None:
        # One scheduler serves all stages, so each knows every kind of cache, even without a layer.
        specs = [spec for specs in group.everyones(model.cache_specs) for spec in specs]
        super().__init__(platform, model, limits, specs)
        self.mesh = group.mesh
        self.draws = self.mesh.last and self.mesh.rank == 0

    @on_platform
    def feed(self, drawn: Drawn) -> None:
        spans = [(row, position, np.array([token])) for row, position, token in drawn]
        self.table.write(self.table.tokens, spans)

    @on_platform
    def sample(self, plan: StepPlan, masks: Masks | None) -> Callable[[], StepResult]:
        if self.draws:
            result = super().sample(plan, masks)
        else:
            self._scores, self._refused = [], {}
            result = lambda: StepResult([])  # noqa: E731
        if (count := len(plan.sampled)) and self.mesh.stages == 1 and self.mesh.size > 1:
            drawn, inputs = self.sampler.drawn[:count], self.inputs
            self.mesh.peers.broadcast(drawn)
            places = inputs.sample_rows[:count], inputs.sample_positions[:count]
            self.table.tokens[places] = drawn.clamp(min=0)
        return result

    def _head(self, rows: int) -> None:
        if self.mesh.last:
            super()._head(rows)

    def _score(self, hidden: Tensor, layout: Layout, scoring: Scoring, done: int) -> Scores:
        return super()._score(hidden, layout, scoring, done) if self.mesh.last else list
