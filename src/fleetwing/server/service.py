"""What every route shares: the model, its limits, and the threads that do slow work."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TypeVar

from fleetwing.api.adapters import Adapters, LoRARequest
from fleetwing.api.client import EngineClient, Ticket
from fleetwing.api.intake import Intake
from fleetwing.api.job import Job
from fleetwing.core.config import Config
from fleetwing.core.errors import ConfigError
from fleetwing.core.params import SamplingParams
from fleetwing.server import limits
from fleetwing.server.config import ServerConfig
from fleetwing.server.errors import HttpError
from fleetwing.text.conversation import Conversation

T = TypeVar("T")


class Service:
    def __init__(
        self, config: Config, settings: ServerConfig, client: EngineClient, intake: Intake
    ) -> None:
        self.settings, self.client, self.intake = settings, client, intake
        self.model = config.text.served_model_name or config.model.model
        self.library = Adapters(config, intake)
        self.adapters = {  # The engine has tried these as it started.
            name: self.library.open(LoRARequest(name, 0, path))[0]
            for name, path in config.lora.modules().items()
        }
        if self.model in self.adapters:
            raise ConfigError(f"--lora-modules gives an adapter the model's name, {self.model!r}.")
        self.created = int(time.time())
        self.speculates = config.speculation.drafting is not None
        self.draining = False
        self.capacity = client.info.max_num_seqs + settings.max_queued_requests
        # Huge bodies and downloads queue among themselves, so they delay nobody else.
        self._threads = ThreadPoolExecutor(16, thread_name_prefix="prepare")
        self._slow_threads = ThreadPoolExecutor(4, thread_name_prefix="prepare-slow")
        self._backlog = 0  # Bytes of bodies that wait for a thread.

    def intake_for(self, name: str | None) -> Intake:
        """The model's or an adapter's, by a request's `model`."""
        if not name or name == self.model:
            return self.intake
        if intake := self.adapters.get(name):
            return intake
        others = " and the adapters that /v1/models lists" if self.adapters else ""
        raise HttpError(
            404,
            f"The model {name[:200]!r} does not exist here; "
            f"this server has {self.model!r}{others}.",
            "model",
            "model_not_found",
        )

    def chat(self, intake: Intake, chat: Conversation, params: SamplingParams, salt: str) -> Job:
        limits.check_params(params, self.settings.max_logprobs)
        most = min(params.max_tokens or intake.info.max_model_len, intake.info.max_model_len)
        if (chat.reasoning_budget or 0) >= most:  # It cannot be passed, so it needs no masks.
            chat = replace(chat, reasoning_budget=None)
        return intake.chat(chat, params, salt=salt)

    def submit(self, job: Job) -> Ticket:
        if self.draining:
            raise HttpError(503, "The server is shutting down.")
        router = self.client.router
        held = len(router.open)
        crowded = held + len(job.choices) > self.capacity
        if held and (crowded or router.size + job.size > limits.MAX_QUEUED_BYTES):
            raise HttpError(429, f"The queue is full, with {held:,} sequences. Try again shortly.")
        return self.client.submit(job)

    async def off_loop(self, work: Callable[[], T], size: int = 0, *, slow: bool = False) -> T:
        """`size` is the bytes that `work` holds while it waits."""
        if size:
            limits.check_room(size, self._backlog + size, self.settings.max_body_bytes)
        threads = self._slow_threads if slow or size > limits.LARGE_BODY else self._threads
        self._backlog += size
        try:
            return await asyncio.get_running_loop().run_in_executor(threads, work)
        finally:
            self._backlog -= size
