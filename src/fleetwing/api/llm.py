"""Offline generation, in the caller's own process."""

import itertools
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from tqdm.auto import tqdm

from fleetwing.api.assets import TextAssets
from fleetwing.api.intake import Intake
from fleetwing.api.job import Job
from fleetwing.api.outputs import RequestOutput
from fleetwing.api.results import Results
from fleetwing.api.router import Router
from fleetwing.core.config import Config
from fleetwing.core.errors import EngineError, RequestError
from fleetwing.core.logs import logger, show_logs
from fleetwing.core.output import Stats
from fleetwing.core.params import SamplingParams
from fleetwing.text.conversation import Conversation

Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """A loaded model. Every flag of `fleetwing serve` that concerns the model is a keyword."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        self.config = Config.from_options(model, **options)
        show_logs()
        assets = TextAssets.load(self.config)
        from fleetwing.engine.engine import Engine

        self._engine: Engine | None = Engine(self.config)
        self.info = self._engine.info
        self._intake = Intake(self.config, assets, self.info)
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
        self, prompts: Any, sampling_params: Params = None, *, use_tqdm: bool = True
    ) -> list[RequestOutput]:
        """Continue one prompt or a list of them, and return a result for each, in order.

        A prompt is a string, {"prompt_token_ids": [...]}, or {"prompt": ..., "multi_modal_data":
        {"image": ...}}. An invalid one raises RequestError before anything runs. One that fails
        later ends with finish_reason "error", and the others go on.
        """
        single = isinstance(prompts, str | bytes | Mapping) or not hasattr(prompts, "__iter__")
        prompts = [prompts] if single else list(prompts)
        if prompts and isinstance(prompts[0], int):
            prompts = [prompts]

        def prepare(prompt: Any, params: SamplingParams) -> Job:
            return self._intake.completion([prompt], params)

        return self._run(_prepare_all(prompts, sampling_params, prepare), use_tqdm)

    def chat(
        self,
        messages: Sequence[Any],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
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

        def prepare(turns: Any, params: SamplingParams) -> Job:
            chat = Conversation(
                turns,
                tools,
                tool_choice,
                parallel_tool_calls,
                add_generation_prompt,
                continue_final_message,
                chat_template_kwargs or {},
            )
            return self._intake.chat(chat, params)

        params = SamplingParams(max_tokens=None) if sampling_params is None else sampling_params
        return self._run(_prepare_all(conversations, params, prepare), use_tqdm)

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

    def _run(self, jobs: list[Job], use_tqdm: bool) -> list[RequestOutput]:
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
            engine, total = self._running(), sum(len(job.choices) for job in jobs)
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
        for index, job in enumerate(jobs):
            if job.error is not None:
                logger.warning("Prompt %d failed: %s", index, job.error)
        tokenizer = self._intake.tokenizer
        return [Results(job, str(next(self._numbers)), tokenizer).current() for job in jobs]


def _prepare_all(
    prompts: Sequence[Any], params: Params, prepare: Callable[[Any, SamplingParams], Job]
) -> list[Job]:
    if not isinstance(params, Sequence):
        params = [params or SamplingParams()] * len(prompts)
    if len(params) != len(prompts):
        raise RequestError(f"There are {len(prompts)} prompts but {len(params)} SamplingParams.")
    jobs = []
    for index, (prompt, own) in enumerate(zip(prompts, params, strict=True)):
        try:
            jobs.append(prepare(prompt, own))
        except RequestError as error:
            if len(prompts) > 1:
                error.message = f"Prompt {index}: {error.message}"
            raise
    return jobs
