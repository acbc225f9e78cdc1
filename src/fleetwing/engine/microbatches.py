"""Scheduling for a pipeline, whose stages can only work at once on different requests."""

from itertools import count

from fleetwing.core.cache import Capacity
from fleetwing.scheduler.scheduler import Scheduler
from fleetwing.scheduler.sequence import Sequence


class PipelineScheduler(Scheduler):
    """A step takes one stage's share of the running requests: those that have waited longest.

    A request sits out while its newest token is still being drawn. Chunks of a prompt depend on
    no draw, so they follow one another down the pipeline.
    """

    def __init__(self, capacity: Capacity, prefix_caching: bool, stages: int) -> None:
        super().__init__(capacity, prefix_caching)
        self._stages, self._steps = stages, count()
        self._turns: dict[int, int] = {}  # By row: the step that last had it.

    def _continue_running(self, budget: int) -> dict[Sequence, int] | None:
        everyone = self.running
        ready = [
            row
            for row, seq in everyone.items()
            if not seq.finished and seq.planned < len(seq.prompt) + len(seq.output)
        ]
        ready.sort(key=lambda row: self._turns.get(row, -1))
        due = set(ready[: -(-len(everyone) // self._stages)])
        self.running = {row: seq for row, seq in everyone.items() if row in due}
        try:
            chosen = super()._continue_running(budget)
        finally:
            self.running = everyone
        self._turns |= dict.fromkeys((seq.row for seq in chosen or ()), next(self._steps))
        return chosen
