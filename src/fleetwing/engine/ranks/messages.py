"""What passes between an engine and its workers, as pickles on one connection for each."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from fleetwing.core.config import Config
from fleetwing.core.errors import FleetwingError

HEARTBEAT = 0.25  # Seconds between a worker's signs of life, which are None.


@dataclass(frozen=True)
class Seat:
    """Where a rank has been put."""

    host: str  # The address at which the other ranks reach it.
    place: int  # Among this engine's ranks on that machine.
    neighbours: int  # How many those are, itself included.
    device: str
    device_index: int
    store: str | tuple[str, int]  # Where the ranks first meet: a file, or the first one's port.


@dataclass(frozen=True)
class Start:
    config: Config
    rank: int
    seat: Seat
    log_level: int


class ModelFacts(NamedTuple):
    impl: str
    dtype: str
    vocab_size: int
    accepts_images: bool
    device: str
    weight_bytes: int  # On this rank's device.
    pid: int


class Reply(NamedTuple):
    value: Any
    error: FleetwingError | None = None  # Of a call that has harmed nothing.


class Failure(NamedTuple):
    """A worker cannot go on."""

    error: Exception
