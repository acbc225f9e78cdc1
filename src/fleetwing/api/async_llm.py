"""Streaming generation for asyncio programs, on an engine in a process of its own."""

import asyncio
import os
import uuid
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from typing import Any, Self

from fleetwing.api.adapters import Adapters, LoRARequest
from fleetwing.api.assets import TextAssets
from fleetwing.api.client import EngineClient
from fleetwing.api.intake import Intake
from fleetwing.api.job import Job
from fleetwing.api.outputs import RequestOutput
from fleetwing.api.results import Results
from fleetwing.core.config import Config
from fleetwing.core.errors import RequestError
from fleetwing.core.logs import show_logs
from fleetwing.core.output import Stats
from fleetwing.core.params import SamplingParams
from fleetwing.engine.process import EngineProcess
from fleetwing.text.conversation import Conversation

Stream = AsyncGenerator[RequestOutput, None]


def connect(
    config: Config, process: EngineProcess, watchdog_timeout: float = float("inf")
) -> tuple[EngineClient, Intake]:
    """Load the text side while the engine loads the model, then wait for the engine."""
    try:
        assets = TextAssets.load(config)
        ready = process.wait_until_ready()
        return EngineClient(process, ready, watchdog_timeout), Intake(config, assets, ready.info)
    except BaseException:
        process.close()
        raise


class AsyncLLM:
    """Takes the same keywords as `LLM`, and blocks until the model is loaded."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        self.config = Config.from_options(model, **options)
        show_logs()
        self._client, self._intake = connect(self.config, EngineProcess(self.config))
        self.info = self._client.info
        self._adapters = Adapters(self.config, self._intake)
        self._jobs: dict[str, Job | None] = {}  # None while it is being prepared.

    @property
    def stats(self) -> Stats:
        return self._client.stats

    def generate(
        self,
        prompt: Any,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: LoRARequest | None = None,
    ) -> Stream:
        """Yield the result so far whenever it grows. Closing or cancelling this aborts it."""
        params = sampling_params or SamplingParams()
        return self._stream(lambda i: i.completion([prompt], params), request_id, lora_request)

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: LoRARequest | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool = True,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Stream:
        """Like `generate`, for a conversation in OpenAI's shape."""
        chat = Conversation(
            messages,
            tools,
            tool_choice,
            parallel_tool_calls,
            add_generation_prompt,
            continue_final_message,
            chat_template_kwargs or {},
        )
        params = sampling_params or SamplingParams(max_tokens=None)
        return self._stream(lambda intake: intake.chat(chat, params), request_id, lora_request)

    async def abort(self, request_id: str) -> None:
        """End a request. Its stream's last result has the finish_reason "abort"."""
        if (job := self._jobs.pop(request_id, None)) is not None:
            self._client.abort(job)

    def close(self) -> None:
        """Stop the engine. Requests in flight raise EngineError."""
        self._client.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    async def _intake_for(self, lora: LoRARequest) -> Intake:
        intake, trial = await asyncio.to_thread(self._adapters.open, lora)
        if trial is not None:
            with self._client.submit(trial) as ticket:
                await ticket.news()
            self._adapters.accept(lora, intake, trial)
        return intake

    async def _stream(
        self, prepare: Callable[[Intake], Job], request_id: str | None, lora: LoRARequest | None
    ) -> Stream:
        request_id = uuid.uuid4().hex if request_id is None else request_id
        if request_id in self._jobs:
            raise RequestError(f"Request {request_id!r} is already running.", field="request_id")
        job = self._jobs[request_id] = None
        try:
            intake = self._intake if lora is None else await self._intake_for(lora)
            job = await asyncio.to_thread(prepare, intake)
            job.stream()
            results = Results(job, request_id)
            with self._client.submit(job) as ticket:
                if request_id in self._jobs:
                    self._jobs[request_id] = job
                else:
                    self._client.abort(job)
                while True:
                    await ticket.news()
                    if job.error is not None:
                        raise job.error
                    yield (result := results.current())
                    if result.finished:
                        return
        finally:
            if self._jobs.get(request_id) is job or self._jobs.get(request_id) is None:
                self._jobs.pop(request_id, None)
