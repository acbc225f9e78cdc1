"""Runs jobs on an engine in another process, from an asyncio loop."""

import asyncio
import time
from collections.abc import Callable
from typing import Self

from fleetwing.api.job import Job
from fleetwing.api.router import Router
from fleetwing.core.errors import EngineError
from fleetwing.core.logs import logger
from fleetwing.engine.process import EngineProcess
from fleetwing.engine.transport import Abort, Add, Failed, Ready

_BURST = 64  # Messages read before other tasks get a turn.


class EngineUnavailable(EngineError):
    """The engine has died, is stuck or is shutting down. The request itself may be sound."""


class EngineClient:
    def __init__(self, process: EngineProcess, ready: Ready, watchdog_timeout: float) -> None:
        self.process, self.info, self.stats = process, ready.info, ready.stats
        self.router = Router()
        self.fault: str | None = None  # Why no request can run now.
        self.dead = False
        self.on_death: Callable[[], object] = lambda: None
        self._link, self._timeout = process.link, watchdog_timeout
        self._loop: asyncio.AbstractEventLoop | None = None
        self._heard_at = 0.0
        self._watchdog: asyncio.TimerHandle | None = None

    def attach(self) -> asyncio.AbstractEventLoop:
        """Listen on the running loop. A later loop may take over once this one has stopped."""
        loop = asyncio.get_running_loop()
        if loop is not self._loop and not self.dead:
            if self._loop is not None and self._loop.is_running():
                raise EngineError("One AsyncLLM cannot serve two running event loops.")
            self._detach()
            self._loop = loop
            loop.add_reader(self._link.fileno(), self._receive)
            loop.add_reader(self.process.sentinel, self._died)
            loop.call_soon(self._receive)
            self._heard_at = time.monotonic()
            self._watch()
        return loop

    def submit(self, job: Job) -> "Ticket":
        loop = self.attach()
        if self.fault is not None:
            raise EngineUnavailable(self.fault)
        if not self.router.open:
            self._heard_at = time.monotonic()
        if not self._link.send(Add.of(self.router.admit(job))):
            self.router.drop(job, EngineUnavailable("The engine's process has ended."))
        return Ticket(self, job, loop)

    def abort(self, job: Job) -> None:
        if job.unfinished:
            self._abort(self.router.drop(job))

    def fail_all(self, reason: str) -> None:
        self._abort(self.router.drop_all(EngineUnavailable(reason)))

    def close(self) -> None:
        if not self.dead:
            self._stop("The engine has been shut down.")
        self.process.close()

    def _abort(self, ids: list[int]) -> None:
        if ids and not self.dead:
            self._link.send(Abort(ids))

    def _receive(self) -> None:
        for _ in range(_BURST):
            if self.dead or not self._link.pending:
                return
            report = self._link.receive()
            if isinstance(report, Failed):
                return self._mourn(report.message)
            self.stats, self._heard_at = report.stats, time.monotonic()
            if self.fault is not None:
                self.fault = None
                logger.warning("The engine answers again.")
            self._abort(self.router.route(report.step))
        asyncio.get_running_loop().call_soon(self._receive)

    def _watch(self) -> None:
        assert self._loop is not None
        self._watchdog = self._loop.call_later(min(1.0, self._timeout / 4), self._watch)
        if self.router.open and time.monotonic() - self._heard_at > self._timeout:
            self._receive()  # The delay may have been our own.
        if self.router.open and time.monotonic() - self._heard_at > self._timeout:
            self.fault = f"The engine has made no progress for {self._timeout:g} seconds."
            logger.error("%s", self.fault)
            self.fail_all(self.fault)

    def _died(self) -> None:
        self._receive()
        if not self.dead:
            self._mourn(self.process.cause_of_death())

    def _mourn(self, cause: str) -> None:
        logger.error("%s", cause)
        self._stop(cause)
        self.on_death()

    def _stop(self, reason: str) -> None:
        self.dead, self.fault = True, reason
        self._detach()
        self.fail_all(reason)

    def _detach(self) -> None:
        if self._watchdog is not None:
            self._watchdog.cancel()
        if self._loop is not None and not self._loop.is_closed():
            self._loop.remove_reader(self._link.fileno())
            self._loop.remove_reader(self.process.sentinel)
        self._loop = None


class Ticket:
    """A submitted job. Leaving its `with` block aborts whatever still runs."""

    def __init__(self, client: EngineClient, job: Job, loop: asyncio.AbstractEventLoop) -> None:
        self._client, self._job, self._loop = client, job, loop
        self._waiter: asyncio.Future[None] | None = None
        self._woken = not job.unfinished
        job.wake = self._wake

    async def news(self) -> None:
        """Wait for tokens if the job streams, else for its end or its first error."""
        if not self._woken:
            self._waiter = self._loop.create_future()
            await self._waiter
        self._woken = False

    def _wake(self) -> None:
        self._woken = True
        if self._waiter is not None and not self._waiter.done() and not self._loop.is_closed():
            self._waiter.set_result(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._client.abort(self._job)
