"""The step loop."""

from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import msgspec

from fleetwing.core.config import Config
from fleetwing.core.output import EngineInfo, Finish, Stats, StepOutput
from fleetwing.core.request import Request
from fleetwing.core.step import UNKNOWN, StepPlan, StepResult
from fleetwing.engine.grammars import Grammars
from fleetwing.platforms import Platform, load_platform
from fleetwing.runner.sampler import Masks
from fleetwing.runner.startup import start_runner
from fleetwing.scheduler.scheduler import Scheduler
from fleetwing.scheduler.sequence import Drafts
from fleetwing.scheduler.speculator import Speculator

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
        drafting = config.speculation.drafting
        self.speculator = Speculator(drafting, capacity) if drafting else None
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
            stats = msgspec.structs.replace(stats, waiting=stats.waiting + len(self._compiling))
        if score := self.speculator:
            stats = msgspec.structs.replace(
                stats,
                drafts=score.tries,
                drafted_tokens=score.drafted,
                accepted_tokens=score.accepted,
            )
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
        drafts = self._drafts(self.speculator, out) if self.speculator else None
        if plan := self.scheduler.plan(drafts):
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

    def _drafts(self, speculator: Speculator, out: StepOutput) -> Drafts:
        """A draft follows from known tokens, and leaves lengths unknown until it is checked. So
        the host waits for the device before and after such a step, and otherwise works ahead."""
        running = self.scheduler.running.values()
        if (
            self._in_flight
            and not self._in_flight[-1][0].drafts
            and not speculator.propose(running)
        ):
            return {}
        while self._in_flight:
            self._commit_oldest(out)
        return speculator.propose(running)

    def _masks(self, plan: StepPlan, out: StepOutput) -> Masks | None:
        ids = [self.scheduler.running[plan.rows[entry]].request.id for entry in plan.sampled]
        if self._guided.isdisjoint(ids):
            return None
        # A mask follows from the tokens before it. The forward pass just queued hides this wait.
        while self._in_flight:
            self._commit_oldest(out)
        guesses = self.runner.drafts() if UNKNOWN in plan.drafts.values() else plan.drafts
        firsts: dict[int, int] = {}
        drafts: dict[int, list[int]] = {}
        for i, (entry, request_id) in enumerate(zip(plan.sampled, ids, strict=True)):
            if request_id in self._guided and firsts.setdefault(request_id, i) != i:
                drafts.setdefault(request_id, []).append(guesses[entry])
        # A draft that the grammar rules out cannot be drawn, so what follows it needs no mask.
        drafts = {r: new[: self.grammars.allowed(r, new)] for r, new in drafts.items()}
        index = [i + j for r, i in firsts.items() for j in range(1 + len(drafts.get(r, ())))]
        return (index, self.grammars.masks(list(firsts), drafts)) if index else None

    def _commit_oldest(self, out: StepOutput) -> None:
        plan, wait = self._in_flight[0]
        result = wait()  # After Ctrl-C here, the step is still there to be collected.
        self._in_flight.popleft()
        known = len(out.ids)
        if self.speculator:
            self.speculator.record(plan, result, self.scheduler.running)
        self.scheduler.commit(plan, result, out)
        if not self._guided:
            return
        errors = self.grammars.advance_all(out.ids[known:], out.tokens[known:])
        out.finished |= {request_id: Finish("error", why) for request_id, why in errors.items()}
        for request_id in self._guided.intersection(out.finished):
            self.abort(request_id)
