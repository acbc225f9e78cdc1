"""Stands in for the runner, when the model is in worker processes."""

import weakref
from collections.abc import Callable
from typing import Any

from fleetwing.core.config import Config
from fleetwing.core.logs import logger
from fleetwing.core.step import StepPlan, StepResult
from fleetwing.engine.ranks.local import LocalProcesses
from fleetwing.engine.ranks.messages import ModelFacts
from fleetwing.engine.ranks.supervisor import Launcher, Supervisor
from fleetwing.runner.runner import Runner
from fleetwing.runner.sampler import Masks


class Workers:
    def __init__(self, config: Config) -> None:
        parallel = config.parallel
        self._supervisor = supervisor = Supervisor(config, _launcher(config))
        self.close = weakref.finalize(self, supervisor.close)
        self.check = supervisor.check  # Raises once a rank is lost.
        try:
            supervisor.start(config)
            started = [supervisor.reply(rank).value for rank in range(parallel.world_size)]
        except BaseException:
            self.close()
            raise
        supervisor.loading = False
        self.capacity, self.cache_tokens, _ = started[0]
        self.ranks: list[ModelFacts] = [facts for *_, facts in started]
        self.hosts = [seat.host for seat in supervisor.seats]
        for rank, (facts, host) in enumerate(zip(self.ranks, self.hosts, strict=True)):
            logger.info(
                f"Rank {rank}: process {facts.pid} on {host}, {facts.device}, "
                f"{facts.weight_bytes / 2**20:,.1f} MiB of weights"
            )
        self._drawer = parallel.world_size - parallel.tensor_parallel_size
        self._drawn: list[tuple[int, int, int]] = []  # What the earlier stages have yet to learn.

    def forward(self, plan: StepPlan) -> None:
        drawn, self._drawn = self._drawn, []
        self._supervisor.tell_all("forward", plan, drawn)

    def sample(self, plan: StepPlan, masks: Masks | None) -> Callable[[], StepResult]:
        self._supervisor.tell_all("sample", masks)

        def wait() -> StepResult:
            result: StepResult = self._supervisor.reply(self._drawer).value
            if self._drawer:
                self._drawn += [
                    (plan.rows[entry], plan.starts[entry] + plan.counts[entry], max(token, 0))
                    for entry, token in zip(plan.sampled, result.tokens, strict=True)
                ]
            return result

        return wait

    def drafts(self) -> dict[int, int]:
        drafts: dict[int, int] = self.call(Runner.drafts)[self._drawer]
        return drafts

    def call(self, function: Callable[..., Any], *args: Any) -> list[Any]:
        """Each rank's `function(runner, *args)`. No step may be in flight."""
        self._supervisor.tell_all("call", function, args)
        replies = [self._supervisor.reply(rank) for rank in range(len(self.ranks))]
        for reply in replies:
            if reply.error is not None:
                raise reply.error
        return [reply.value for reply in replies]


def _launcher(config: Config) -> Launcher:
    if config.parallel.distributed_executor_backend == "mp":
        return LocalProcesses()
    from fleetwing.engine.ranks.ray_actors import RayActors

    return RayActors()
