"""What every twin works through: it finds kernels, runs them, and allocates their results."""

import functools
import struct
from array import array
from typing import Any

import torch
from torch import Tensor

from fleetwing.kernels.cpu.arena import Arena
from fleetwing.kernels.cpu.compiler import address
from fleetwing.kernels.cpu.isa import Isa
from fleetwing.kernels.cpu.recording import Buffers, Recording
from fleetwing.kernels.cpu.threads import HEADER, team

FLOATS = {torch.float32: "float32", torch.bfloat16: "bfloat16", torch.float16: "float16"}
SHARED_WORK = 2**17  # Bytes touched, roughly. Less is done sooner by one thread.
TASK_NUMBERS = 2**13  # What a task of light work should cover, to be worth claiming.
Argument = Tensor | int | float | None


class Launcher:
    def __init__(self, isa: Isa) -> None:
        self.isa = isa
        self.arena, self.buffers = Arena(), Buffers()
        self.recording: Recording | None = None

    def empty(self, dtype: torch.dtype, *shape: int) -> Tensor:
        if self.recording is None:
            return torch.empty(shape, dtype=dtype, device="cpu")
        return self.recording.empty(dtype, shape)

    def launch(self, kernel: tuple[Any, ...], tasks: int, work: int, *arguments: Argument) -> None:
        """Run `kernel`, which is a name and its options, for each task. `work` is in bytes."""
        if not tasks:
            return
        entry = address(self.isa, kernel[0], kernel[1:])
        stage = array("q", [entry, tasks, HEADER + len(arguments), *map(_word, arguments), 0])
        together = tasks > 1 and work >= SHARED_WORK
        team().run(stage, together)
        if self.recording is not None:
            self.recording.add(stage[:-1], together)


def same_float(x: Tensor, *others: Tensor | None) -> bool:
    """Whether kernels can read `x`, and those of the others that are given are of its type."""
    return x.dtype in FLOATS and all(t is None or t.dtype == x.dtype for t in others)


def indices(x: Tensor) -> Tensor:
    return (x if x.dtype == torch.int32 else x.int()).contiguous()


def contiguous(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()


def blocks(count: int, size: int) -> int:
    return -(-count // size)


def rows_in_task(width: int) -> int:
    return blocks(TASK_NUMBERS, max(width, 1))


def _word(argument: Argument) -> int:
    if isinstance(argument, int):
        return argument
    if argument is None:
        return 0
    return _bits(argument) if isinstance(argument, float) else argument.data_ptr()


@functools.lru_cache(256)
def _bits(number: float) -> int:
    return int.from_bytes(struct.pack("<f", number), "little")
