"""One rank's process. It obeys its engine, and ends as soon as their connection does."""

import contextlib
import logging
import os
import queue
import shutil
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any, NoReturn

from fleetwing.core.errors import FleetwingError
from fleetwing.core.logs import logger, show_logs
from fleetwing.core.step import StepPlan
from fleetwing.engine.ranks.messages import HEARTBEAT, Failure, Reply, Start

if TYPE_CHECKING:
    from fleetwing.runner.rank import RankRunner


class Worker:
    def __init__(self, connection: Connection, store_fd: int | None = None) -> None:
        self._connection, self._store_fd = connection, store_fd
        self._sending = threading.Lock()
        self._start: Start = connection.recv()
        self._commands: queue.SimpleQueue[tuple[Any, ...]] = queue.SimpleQueue()
        self._replies: queue.SimpleQueue[Callable[[], Reply]] = queue.SimpleQueue()

    def run(self) -> NoReturn:
        # The engine never waits to send, and hears of a result without delaying the next step.
        for task in (self._listen, self._beat, self._answer):
            threading.Thread(target=self._guarded, args=[task], daemon=True).start()
        self._guarded(self._work)

    def _guarded(self, task: Callable[[], None]) -> NoReturn:
        try:
            task()
        except FleetwingError as error:
            self._send(Failure(error))
        except Exception as error:
            self._send(Failure(RuntimeError(f"{type(error).__name__}: {error}")))
            time.sleep(HEARTBEAT)  # If the cause is a lost peer, the engine ends us before this.
            logger.exception("Rank %d failed.", self._start.rank)
        while True:  # The engine takes an exit for the cause, and not for a consequence.
            time.sleep(60)

    def _work(self) -> None:
        start = self._start
        show_logs(max(start.log_level, logging.ERROR) if start.rank else start.log_level)
        from fleetwing.engine.ranks.joining import join  # Slow, so the heartbeat starts first.

        runner, *facts = join(start, self._store_fd)
        self._reply(facts)
        plan = StepPlan()
        while True:
            match self._commands.get():
                case "forward", plan, drawn:
                    if drawn:
                        runner.feed(drawn)
                    runner.forward(plan)
                case "sample", masks:
                    result = runner.sample(plan, masks)
                    if runner.draws:
                        self._replies.put(lambda wait=result: Reply(wait()))  # type: ignore[misc]
                case "call", function, args:
                    self._call(runner, function, args)

    def _call(self, runner: "RankRunner", function: Callable[..., Any], args: Any) -> None:
        try:
            self._reply(function(runner, *args))
        except FleetwingError as error:
            self._reply(None, error)

    def _reply(self, value: Any, error: FleetwingError | None = None) -> None:
        self._replies.put(lambda: Reply(value, error))

    def _answer(self) -> None:
        while True:
            self._send(self._replies.get()())

    def _beat(self) -> None:
        while True:
            self._send(None)
            time.sleep(HEARTBEAT)

    def _listen(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                self._commands.put(self._connection.recv())
        if isinstance(store := self._start.seat.store, str):
            shutil.rmtree(os.path.dirname(store), ignore_errors=True)
        os._exit(0)

    def _send(self, message: Reply | Failure | None) -> None:
        with self._sending, contextlib.suppress(OSError):
            self._connection.send(message)


if __name__ == "__main__":
    with contextlib.suppress(EOFError):  # The engine has left already.
        Worker(Connection(int(sys.argv[1]))).run()
