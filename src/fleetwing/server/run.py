"""Serves until a signal or the engine's death, and then leaves in good order."""

import asyncio
import gc
import signal
import socket
import time
from types import FrameType

import uvicorn

from fleetwing.core.errors import EngineError
from fleetwing.core.logs import logger
from fleetwing.server.app import build_app
from fleetwing.server.connection import Connection
from fleetwing.server.listener import refusal, url_of
from fleetwing.server.service import Service

_BACKLOG = 4096
_LINGER = 15  # Seconds of failing /health after the engine's death, before the server exits.


def http_config(service: Service) -> uvicorn.Config:
    settings = service.settings
    return uvicorn.Config(
        build_app(service),
        http=Connection,
        lifespan="off",
        ws="none",
        log_config=None,
        log_level="error",
        access_log=False,
        server_header=False,
        proxy_headers=False,
        backlog=_BACKLOG,
        timeout_keep_alive=75,  # Above the clients' own, so that they hang up first.
        ssl_certfile=settings.ssl_certfile,
        ssl_keyfile=settings.ssl_keyfile,
    )


class _Server(uvicorn.Server):
    def __init__(self, service: Service) -> None:
        super().__init__(http_config(service))
        self._service = service
        self._deadline = float("inf")  # For the requests in flight.
        self.signalled = False

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """SIGTERM lets requests finish. Ctrl-C, or a second signal, ends them now."""
        patient = sig == signal.SIGTERM and not self.signalled
        grace = self._service.settings.shutdown_timeout if patient else 0
        self._deadline = time.monotonic() + grace
        self.should_exit = self.signalled = True

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        assert sockets is not None
        client = self._service.client
        loop = client.attach()
        client.on_death = lambda: loop.call_later(_LINGER, setattr, self, "should_exit", True)
        await super().startup(sockets)
        gc.collect()
        gc.freeze()
        gc.set_threshold(20_000, 20, 20)
        url = url_of(sockets[0], self._service.settings)
        logger.info("Serving %s at %s (the chat page is there too).", self._service.model, url)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        client = self._service.client
        if client.router.open:
            logger.info("Stopping, with %d sequences in flight.", len(client.router.open))
        if not self.signalled:
            self._deadline = time.monotonic()
        closing = asyncio.create_task(super().shutdown(sockets))
        while not closing.done() and time.monotonic() < self._deadline:
            await asyncio.wait([closing], timeout=0.05)
        self._service.draining = True
        client.fail_all("The server is shutting down.")
        await asyncio.wait([closing], timeout=1)
        for connection in list(self.server_state.connections):  # Those that will not read or send.
            connection.transport.abort()
        await asyncio.wait([closing], timeout=1)


def run(service: Service, listener: socket.socket) -> None:
    server = _Server(service)
    try:
        listener.listen(_BACKLOG)
    except OSError as error:  # Another server claimed the port while the model loaded.
        raise refusal(service.settings, error) from None
    server.run([listener])
    if service.client.dead:
        raise EngineError(service.client.fault or "The engine stopped.")
