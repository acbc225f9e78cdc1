"""The messages between the front end and the engine's process, and the sockets that carry them."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import msgspec
import zmq
from msgspec import Struct
from msgspec.structs import replace

from fleetwing.core.output import EngineInfo, Stats, StepOutput
from fleetwing.core.request import Request

_SHARED = ("prompt", "images", "grammar")


class Add(Struct, tag=0, array_like=True):
    requests: list[Request]

    @classmethod
    def of(cls, requests: list[Request]) -> "Add":
        """Choices share a prompt, images and grammar, so those cross once; the rest get none."""
        packed = requests[:1]
        for before, request in pairwise(requests):
            same = all(getattr(request, name) is getattr(before, name) for name in _SHARED)
            packed.append(
                replace(request, prompt=[], images=None, grammar=None) if same else request
            )
        return cls(packed)

    def unpacked(self) -> Iterator[Request]:
        source = self.requests[0]
        for request in self.requests:
            if request.prompt:
                source = request
                yield request
            else:
                yield replace(
                    request, prompt=source.prompt, images=source.images, grammar=source.grammar
                )


class Abort(Struct, tag=1, array_like=True):
    ids: list[int]


class Ready(Struct, tag=2, array_like=True):
    info: EngineInfo
    stats: Stats


class Update(Struct, tag=3, array_like=True):
    """A step's output. An empty one carries fresh figures, or only shows that the engine lives."""

    step: StepOutput
    stats: Stats


class Failed(Struct, tag=4, array_like=True):
    """The engine's last words."""

    kind: str  # The name of a class in core.errors.
    message: str
    fix: str | None


Command = Add | Abort
Report = Ready | Update | Failed

_EVENTS, _READABLE, _NO_WAIT = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.NOBLOCK)


class Link:
    """One end of the connection: a socket each way, in a folder that only this user can enter."""

    def __init__(self, folder: str, *, front: bool) -> None:
        self._context = zmq.Context()
        self._context.setsockopt(zmq.SNDHWM, 0)  # Admission bounds the queues, so never block.
        self._context.setsockopt(zmq.RCVHWM, 0)
        self._out, self._in = self._context.socket(zmq.PUSH), self._context.socket(zmq.PULL)
        commands, reports = f"ipc://{folder}/commands", f"ipc://{folder}/reports"
        if front:
            self._out.bind(commands)
            self._in.bind(reports)
        else:
            self._in.connect(commands)
            self._out.connect(reports)
        self._encode = msgspec.msgpack.Encoder().encode
        self._decode = msgspec.msgpack.Decoder(Report if front else Command).decode

    def fileno(self) -> int:
        """Signals only a change: after it fires, receive until `pending` is false."""
        return self._in.fileno()

    @property
    def pending(self) -> bool:
        return bool(self._in.get(_EVENTS) & _READABLE)  # type: ignore[operator]

    def wait(self, seconds: float) -> bool:
        return bool(self._in.poll(int(seconds * 1000)))

    def receive(self) -> Any:
        """Blocks until there is a message."""
        return self._decode(self._in.recv())

    def send(self, message: Command | Report) -> bool:
        """False if the other end has gone."""
        try:
            self._out.send(self._encode(message), _NO_WAIT)
        except zmq.Again:
            return False
        return True

    def close(self, linger: float = 0) -> None:
        self._context.destroy(int(linger * 1000))
