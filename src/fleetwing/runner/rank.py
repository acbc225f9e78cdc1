"""A runner that has a part of the model. Every rank carries out every plan.

One rank, the first of the last stage, draws the tokens. Within a single stage it hands them to
the others on the device. In a pipeline they come back through the engine, with a later plan.
"""

from collections.abc import Callable

import numpy as np

from fleetwing.core.cache import Capacity
from fleetwing.core.step import StepPlan, StepResult
from fleetwing.models.model import Model
from fleetwing.platforms import Platform
from fleetwing.runner.group import Group
from fleetwing.runner.runner import Runner, on_platform
from fleetwing.runner.sampler import Masks
from fleetwing.runner.steps import Steps

Drawn = list[tuple[int, int, int]]  # Row, position, token.


class RankRunner(Runner):
    def __init__(
        self, platform: Platform, model: Model, limits: Capacity, draft: Model | None, group: Group
    ) -> None:
        # One scheduler serves all stages, so each knows every kind of cache, even without a layer.
        specs = [spec for specs in group.everyones(model.cache_specs) for spec in specs]
        super().__init__(platform, model, limits, draft, specs)
        self.mesh = group.mesh
        self.steps.has_logits = self.mesh.last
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
        self._share(self.steps, len(plan.sampled))
        return result

    def _share(self, steps: Steps, count: int) -> None:
        if count and self.mesh.stages == 1 and self.mesh.size > 1:
            drawn, inputs = steps.sampler.drawn[:count], steps.inputs
            self.mesh.peers.broadcast(drawn)
            places = inputs.sample_rows[:count], inputs.sample_positions[:count]
            self.table.tokens[places] = drawn.clamp(min=0)
