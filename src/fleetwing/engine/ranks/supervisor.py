"""Holds the connections to an engine's workers, and ends them all as soon as one is lost."""

import contextlib
import os
import pickle
import queue
import socket
import struct
import threading
import time
from multiprocessing.connection import Connection, wait
from typing import Any, Protocol

from fleetwing.core.config import Config
from fleetwing.core.errors import EngineError, FleetwingError
from fleetwing.core.logs import logger
from fleetwing.engine.ranks.messages import HEARTBEAT, Failure, Reply, Seat, Start

LOADING_TIMEOUT = 300.0  # Seconds. An import or a compiler can hold up a worker's heartbeat.


def limit_reads(handle: socket.socket, seconds: float) -> None:
    """A read that waits longer raises BlockingIOError. Connection cannot use `settimeout`."""
    handle.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", round(seconds), 0))


class Launcher(Protocol):
    def launch(self, config: Config) -> list[tuple[socket.socket, Seat]]:
        """A connection to a new worker, for each rank."""

    def how_it_ended(self, rank: int) -> str: ...

    def stop(self) -> None:
        """Leave no worker behind, however far `launch` came."""


class Supervisor:
    def __init__(self, config: Config, launcher: Launcher) -> None:
        self._launcher, self._timeout = launcher, config.parallel.worker_timeout
        try:
            self._sockets, self.seats = zip(*launcher.launch(config), strict=True)
        except BaseException:
            launcher.stop()
            raise
        self.loading = True
        self._fault: FleetwingError | None = None
        self._stopping = threading.RLock()
        self._replies: list[queue.SimpleQueue[Reply | None]] = []
        self._connections: list[Connection] = []
        for own in self._sockets:
            limit_reads(own, self._timeout)  # For the rest of a message.
            self._connections.append(Connection(os.dup(own.fileno())))
            self._replies.append(queue.SimpleQueue())
        threading.Thread(target=self._watch, name="fleetwing-supervisor", daemon=True).start()

    def start(self, config: Config) -> None:
        for rank, seat in enumerate(self.seats):
            self._send(rank, pickle.dumps(Start(config, rank, seat, logger.getEffectiveLevel())))

    def tell_all(self, *command: Any) -> None:
        self.check()
        message = pickle.dumps(command, pickle.HIGHEST_PROTOCOL)
        for rank in range(len(self.seats)):
            self._send(rank, message)

    def reply(self, rank: int) -> Reply:
        self.check()
        reply = self._replies[rank].get()
        self.check()
        assert reply is not None
        return reply

    def check(self) -> None:
        if self._fault is not None:
            with self._stopping:  # By the time that anyone hears of it, no worker is left.
                raise self._fault

    def close(self) -> None:
        self._stop(EngineError("The engine has been shut down."))

    def _send(self, rank: int, message: bytes) -> None:
        with contextlib.suppress(OSError):  # `_watch` finds out why.
            self._connections[rank].send_bytes(message)

    def _watch(self) -> None:
        try:
            fault = self._first_fault()
        except Exception as error:
            fault = EngineError(f"A rank's message cannot be read: {error!r}.")
        if self._fault is None and isinstance(fault, EngineError):
            logger.error("%s Stopping every rank.", fault)
        self._stop(fault)

    def _first_fault(self) -> FleetwingError:
        silence, before = [0.0] * len(self.seats), time.monotonic()
        failure, grace = None, 2 * HEARTBEAT  # A rank that fails may only have lost its peer.
        while self._fault is None:
            ready = wait(self._connections, HEARTBEAT)
            now = time.monotonic()
            passed, before = min(now - before, 1.0), now  # More, and it was we who were paused.
            limit = max(self._timeout, LOADING_TIMEOUT) if self.loading else self._timeout
            for rank, connection in enumerate(self._connections):
                silence[rank] = 0 if connection in ready else silence[rank] + passed
                try:
                    message = connection.recv() if connection in ready else None
                except BlockingIOError:
                    message, silence[rank] = None, limit
                except (EOFError, OSError):
                    return self._blame(rank, self._launcher.how_it_ended(rank))
                if silence[rank] >= limit:
                    return self._blame(rank, f"has not answered for {limit:g} seconds")
                if isinstance(message, Reply):
                    self._replies[rank].put(message)
                elif isinstance(message, Failure) and failure is None:
                    failure = self._as_error(rank, message.error)
            if failure and (grace := grace - passed) < 0:
                return failure
        return self._fault

    def _as_error(self, rank: int, error: Exception) -> FleetwingError:
        if self.loading and isinstance(error, FleetwingError):
            return error
        return self._blame(rank, f"failed with {str(error).rstrip('.')}")

    def _blame(self, rank: int, what: str) -> EngineError:
        return EngineError(f"Rank {rank}, on {self.seats[rank].host}, {what}.")

    def _stop(self, fault: FleetwingError) -> None:
        with self._stopping:
            if self._fault is not None:
                return
            self._fault = fault
            for own in self._sockets:
                with own, contextlib.suppress(OSError):
                    own.shutdown(socket.SHUT_RDWR)  # Also frees a send that is blocked.
            try:
                self._launcher.stop()
            finally:
                for replies in self._replies:
                    replies.put(None)
