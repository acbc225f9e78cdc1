"""Recording a step's kernels as one program, and noticing a step that does anything else."""

import math
import weakref
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

ALIGNMENT = 64
# Torch calls that depend on no tensor's values, and change none.
DESCRIPTIONS = {"__get__", "__len__", "data_ptr", "dim", "element_size", "is_contiguous", "numel"}
DESCRIPTIONS |= {"size", "stride"}
# The same holds for these, if what they return shares its memory with what they were given.
VIEWS = {"__getitem__", "chunk", "contiguous", "flatten", "float", "narrow", "permute", "reshape"}
VIEWS |= {"split", "squeeze", "to", "transpose", "unbind", "unflatten", "unsqueeze", "view"}


class Buffers:
    """Memory for activations. An engine runs one program at a time, so they all share it."""

    def __init__(self) -> None:
        self._free: defaultdict[int, list[np.ndarray]] = defaultdict(list)
        self.lent = 0

    def lend(self, size: int) -> np.ndarray:
        """Bytes that come back by themselves, once nothing refers to them."""
        free = self._free[(size - 1).bit_length()]
        whole = free.pop() if free else np.zeros(2 ** (size - 1).bit_length() + ALIGNMENT, np.uint8)
        start = -whole.ctypes.data % ALIGNMENT
        part = whole[start : start + size]
        self.lent += 1
        weakref.finalize(part, self._take_back, free, whole).atexit = False
        return part

    def _take_back(self, free: list[np.ndarray], whole: np.ndarray) -> None:
        free.append(whole)
        self.lent -= 1


class Recording(TorchFunctionMode):
    """While it is entered, it sees every torch call that this thread makes."""

    def __init__(self, buffers: Buffers) -> None:
        super().__init__()
        self.program = array("q")
        self.together = False
        self.obstacle: str | None = None  # The first call that a replay would leave out.
        self._buffers = buffers
        self._allocating = False

    def add(self, stage: "array[int]", together: bool) -> None:
        self.program += stage
        self.together |= together

    def empty(self, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        self._allocating = True
        try:
            return torch.from_numpy(self._buffers.lend(size)).view(dtype).view(shape)
        finally:
            self._allocating = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", repr(func))
        if self._allocating or self.obstacle or name in DESCRIPTIONS:
            return result
        given = list(_tensors((*args, *(kwargs or {}).values())))
        if (
            name not in VIEWS
            or len(given) != 1
            or any(_memory(view) != _memory(given[0]) for view in _tensors(result))
        ):
            self.obstacle = name
        return result


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, slice):
        yield from _tensors((value.start, value.stop, value.step))
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _tensors(item)


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
