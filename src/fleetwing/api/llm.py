"""Offline generation, in the caller's own process."""

import itertools
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

from tqdm.auto import tqdm

from fleetwing.api.adapters import Adapters, LoRARequest
from fleetwing.api.assets import TextAssets
from fleetwing.api.intake import Intake
from fleetwing.api.job import Job
from fleetwing.api.outputs import RequestOutput
from fleetwing.api.results import Results
from fleetwing.api.router import Router
from fleetwing.core.config import Config
from fleetwing.core.errors import ConfigError, EngineError, RequestError
from fleetwing.core.logs import logger, show_logs
from fleetwing.core.output import Stats
from fleetwing.core.params import SamplingParams
from fleetwing.text.conversation import Conversation

if TYPE_CHECKING:
    from fleetwing.api.weights import NamedTensors

Lora = LoRARequest | Sequence[LoRARequest | None] | None
Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """A loaded model. Every flag of `fleetwing serve` that concerns the model is a keyword.

    `weights` is a state dict to load in place of the folder's checkpoint.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        weights: "NamedTensors | None" = None,
        **options: Any,
    ) -> None:
        self.config = Config.from_options(model, **options)
        show_logs()
        assets = TextAssets.load(self.config)
        from fleetwing.engine.engine import Engine

        config, tensors = self.config, {}
        if weights is not None:
            from fleetwing.api.weights import collect, loading_from

            tensors = collect(weights, config)
            config = loading_from(tensors, config)
        self._engine: Engine | None = Engine(config)
        tensors.clear()  # The engine keeps its config, and must not keep these alive.
        self._asleep = False
        self.info = self._engine.info
        self._intake = Intake(self.config, assets, self.info)
        self._adapters = Adapters(self.config, self._intake)
        self._router = Router()
        self._lock = threading.Lock()
        self._numbers = itertools.count()

    @property
    def stats(self) -> Stats:
        return self._running().stats

    def get_tokenizer(self) -> Any:
        """The model's Transformers tokenizer."""
        return self._intake.need_tokenizer("get_tokenizer").hf

    def get_default_sampling_params(self) -> SamplingParams:
        return SamplingParams(**self._intake.defaults)

    def generate(
        self,
        prompts: Any,
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: Lora = None,
    ) -> list[RequestOutput]:
        """Continue one prompt or a list of them, and return a result for each, in order.

        A prompt is a string, {"prompt_token_ids": [...]}, or {"prompt": ..., "multi_modal_data":
        {"image": ...}}. An invalid one raises RequestError before anything runs. One that fails
        later ends with finish_reason "error", and the others go on. `lora_request` is one adapter
        for all, or a list with an adapter or None for each prompt.
        """
        single = isinstance(prompts, str | bytes | Mapping) or not hasattr(prompts, "__iter__")
        prompts = [prompts] if single else list(prompts)
        if prompts and isinstance(prompts[0], int):
            prompts = [prompts]

        def prepare(intake: Intake, prompt: Any, params: SamplingParams) -> Job:
            return intake.completion([prompt], params)

        intakes = self._intakes(lora_request, len(prompts))
        return self._run(_prepare_all(intakes, prompts, sampling_params, prepare), use_tqdm)

    def chat(
        self,
        messages: Sequence[Any],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: Lora = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool = True,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answer one conversation, in OpenAI's shape, or a list of them."""
        many = isinstance(messages, list | tuple) and messages
        conversations = messages if many and isinstance(messages[0], list | tuple) else [messages]

        def prepare(intake: Intake, turns: Any, params: SamplingParams) -> Job:
            chat = Conversation(
                turns,
                tools,
                tool_choice,
                parallel_tool_calls,
                add_generation_prompt,
                continue_final_message,
                chat_template_kwargs or {},
            )
            return intake.chat(chat, params)

        params = SamplingParams(max_tokens=None) if sampling_params is None else sampling_params
        intakes = self._intakes(lora_request, len(conversations))
        return self._run(_prepare_all(intakes, conversations, params, prepare), use_tqdm)

    def update_weights(self, named_tensors: "NamedTensors") -> None:
        """Replace any of the weights in place, by their names in the checkpoint.

        All are checked before any is written, so a bad update changes nothing.
        """
        from fleetwing.api.weights import collect
        from fleetwing.runner import training

        tensors = collect(named_tensors, self.config)
        with self._lock:
            engine = self._resident("update_weights")
            engine.on_every_rank(training.check_weights, tensors)
            engine.scheduler.slots.tree.clear()
            engine.on_every_rank(training.update_weights, tensors)

    def sleep(self, level: int = 1) -> None:
        """Give the device's memory back: the weights move to the host, and the KV cache goes."""
        from fleetwing.runner import training

        if level != 1:
            raise ConfigError(f"sleep has only level 1, which keeps the weights; got {level!r}.")
        with self._lock:
            if not self._asleep:
                engine = self._resident("sleep")
                self._asleep = True
                engine.on_every_rank(training.sleep)
                engine.scheduler.slots.tree.clear()

    def wake_up(self) -> None:
        from fleetwing.runner import training

        with self._lock:
            engine, eager = self._running(), self.config.device.enforce_eager
            if self._asleep:
                engine.on_every_rank(training.wake_up, engine.capacity, eager)
                self._asleep = False

    def close(self) -> None:
        """Free the model and its cache."""
        with self._lock:
            engine, self._engine = self._engine, None
            if engine is not None:
                engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _running(self) -> Any:
        if self._engine is None:
            raise EngineError("This LLM has been closed.")
        return self._engine

    def _awake(self) -> Any:
        engine = self._running()
        if self._asleep:
            raise EngineError("This LLM is asleep.", fix="Call wake_up first.")
        return engine

    def _resident(self, action: str) -> Any:
        if self.config.parallel.cpu_offload_gb:
            raise ConfigError(f"{action} does not work with cpu_offload_gb.")
        return self._awake()

    def _intakes(self, lora: Lora, count: int) -> list[Intake]:
        requests: Sequence[Any] = lora if isinstance(lora, list | tuple) else [lora] * count
        if len(requests) != count:
            raise RequestError(f"There are {count} prompts but {len(requests)} LoRARequests.")
        intakes = {id(None): self._intake}
        for request in requests:
            if id(request) not in intakes:
                intake, trial = self._adapters.open(request)
                intakes[id(request)] = intake
                if trial is not None:
                    self._finish([trial], use_tqdm=False)
                    self._adapters.accept(request, intake, trial)
        return [intakes[id(request)] for request in requests]

    def _run(self, jobs: list[Job], use_tqdm: bool) -> list[RequestOutput]:
        self._finish(jobs, use_tqdm)
        for index, job in enumerate(jobs):
            if job.error is not None:
                logger.warning("Prompt %d failed: %s", index, job.error)
        return [Results(job, str(next(self._numbers))).current() for job in jobs]

    def _finish(self, jobs: list[Job], use_tqdm: bool) -> None:
        router = self._router
        progress = tqdm(
            total=len(jobs),
            unit="prompt",
            desc="Generating",
            disable=not use_tqdm,
            delay=1,
            miniters=0,
        )
        with self._lock, progress:
            engine, total = self._awake(), sum(len(job.choices) for job in jobs)
            tokens = router.tally.generation_tokens
            try:
                for job in jobs:
                    for request in router.admit(job):
                        engine.add(request)
                while engine.busy:
                    for request_id in router.route(engine.step()):
                        engine.abort(request_id)
                    if use_tqdm:
                        made = router.tally.generation_tokens - tokens
                        progress.set_postfix_str(f"{made:,} tokens", refresh=False)
                        progress.update(
                            (total - len(router.open)) * len(jobs) // total - progress.n
                        )
            finally:  # After Ctrl-C, the next call must not inherit these requests.
                for request_id in router.drop_all():
                    engine.abort(request_id)


def _prepare_all(
    intakes: list[Intake],
    prompts: Sequence[Any],
    params: Params,
    prepare: Callable[[Intake, Any, SamplingParams], Job],
) -> list[Job]:
    if not isinstance(params, Sequence):
        params = [params or SamplingParams()] * len(prompts)
    if len(params) != len(prompts):
        raise RequestError(f"There are {len(prompts)} prompts but {len(params)} SamplingParams.")
    jobs = []
    for index, (prompt, own) in enumerate(zip(prompts, params, strict=True)):
        try:
            jobs.append(prepare(intakes[index], prompt, own))
        except RequestError as error:
            if len(prompts) > 1:
                error.message = f"Prompt {index}: {error.message}"
            raise
    return jobs
