"""The step loop."""

from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import msgspec

from fleetwing.core.config import Config
from fleetwing.core.output import EngineInfo, Finish, Stats, StepOutput
from fleetwing.core.request import Request
from fleetwing.core.step import StepPlan, StepResult
from fleetwing.engine.grammars import Grammars
from fleetwing.platforms import Platform, load_platform
from fleetwing.runner.sampler import Masks
from fleetwing.runner.startup import start_runner
from fleetwing.scheduler.scheduler import Scheduler

if TYPE_CHECKING:
    from fleetwing.engine.ranks.workers import Workers

GRAMMAR_WAIT = 0.005  # Seconds that a step with nothing else to do waits for a grammar.


class Engine:
    def __init__(self, config: Config, platform: Platform | None = None) -> None:
        self.runner: Any  # A Runner, or the workers that stand in for one.
        self.workers: Workers | None = None
        if config.parallel.has_workers:
            assert platform is None, "each worker loads its own"
            from fleetwing.engine.ranks import workers

            self.runner = self.workers = workers.Workers(config)
            capacity, cache_tokens = self.workers.capacity, self.workers.cache_tokens
            model: Any = self.workers.ranks[0]
            device = model.device
        else:
            platform = platform or load_platform(config.device.device)
            self.runner, capacity, cache_tokens = start_runner(config, platform)
            model, device = self.runner.model, str(platform.device)
        self.capacity = capacity
        self.scheduler = Scheduler(capacity, config.cache.enable_prefix_caching, config.lora)
        if (stages := config.parallel.pipeline_parallel_size) > 1:
            from fleetwing.engine.microbatches import PipelineScheduler

            self.scheduler = PipelineScheduler(capacity, config.cache.enable_prefix_caching, stages)
        self.grammars = Grammars(config, model.vocab_size)
        self.info = EngineInfo(
            model_impl=model.impl,
            world_size=config.parallel.world_size,
            device=device,
            dtype=str(model.dtype).removeprefix("torch."),
            vocab_size=model.vocab_size - config.lora.spare_tokens,
            max_model_len=capacity.max_length,
            max_num_seqs=capacity.rows,
            kv_cache_tokens=cache_tokens,
            accepts_images=model.accepts_images,
        )
        self._depth = capacity.depth
        self._in_flight: deque[tuple[StepPlan, Callable[[], StepResult]]] = deque()
        self._compiling: set[int] = set()  # Requests that wait for their grammar.
        self._guided: set[int] = set()  # Unfinished requests with a grammar, those included.

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting or self._compiling)

    @property
    def stats(self) -> Stats:
        stats = self.scheduler.stats()
        if self._compiling:
            return msgspec.structs.replace(stats, waiting=stats.waiting + len(self._compiling))
        return stats

    def add(self, request: Request) -> None:
        if request.grammar is None:
            self.scheduler.add(request)
        else:
            self.grammars.add(request)
            self._compiling.add(request.id)
            self._guided.add(request.id)

    def abort(self, request_id: int) -> None:
        self.scheduler.abort(request_id)
        if request_id in self._guided:
            self._guided.remove(request_id)
            self._compiling.discard(request_id)
            self.grammars.remove(request_id)

    def step(self) -> StepOutput:
        """Queue the next step, then collect what the device owes us."""
        out = StepOutput()
        if self._compiling:
            self._take_compiled(out)
        if plan := self.scheduler.plan():
            self.runner.forward(plan)
            masks = self._masks(plan, out) if self._guided else None
            self._in_flight.append((plan, self.runner.sample(plan, masks)))
        if self._in_flight and (plan is None or len(self._in_flight) == self._depth):
            self._commit_oldest(out)
        return out

    def on_every_rank(self, function: Callable[..., Any], *args: Any) -> list[Any]:
        """Each rank's `function(runner, *args)`. No request may be unfinished."""
        while self._in_flight:
            self._commit_oldest(StepOutput())
        if self.workers:
            return self.workers.call(function, *args)
        return [function(self.runner, *args)]

    def close(self) -> None:
        """Give the device's memory back."""
        if self.workers:
            self.workers.close()
            self._in_flight.clear()
        while self._in_flight:
            self._in_flight.popleft()[1]()
        self.__dict__.pop("runner", None)

    def _take_compiled(self, out: StepOutput) -> None:
        idle = not (self.scheduler.running or self.scheduler.waiting)
        for request, error in self.grammars.ready(GRAMMAR_WAIT if idle else 0):
            self._compiling.remove(request.id)
            if error is None:
                self.scheduler.add(request)
            else:
                self.abort(request.id)
                out.finished[request.id] = Finish("error", error, bad_request=True)

    def _masks(self, plan: StepPlan, out: StepOutput) -> Masks | None:
        ids = [self.scheduler.running[plan.rows[entry]].request.id for entry in plan.sampled]
        if self._guided.isdisjoint(ids):
            return None
        # A mask follows from the tokens before it. The forward pass just queued hides this wait.
        while self._in_flight:
            self._commit_oldest(out)
        index = [i for i, request_id in enumerate(ids) if request_id in self._guided]
        return (index, self.grammars.masks([ids[i] for i in index])) if index else None

    def _commit_oldest(self, out: StepOutput) -> None:
        plan, wait = self._in_flight[0]
        result = wait()  # After Ctrl-C here, the step is still there to be collected.
        self._in_flight.popleft()
        known = len(out.ids)
        self.scheduler.commit(plan, result, out)
        if not self._guided:
            return
        for request_id, token in zip(out.ids[known:], out.tokens[known:], strict=True):
            goes_on = request_id in self._guided and request_id not in out.finished
            if goes_on and (error := self.grammars.advance(request_id, token)):
                out.finished[request_id] = Finish("error", error)
        for request_id in self._guided.intersection(out.finished):
            self.abort(request_id)
