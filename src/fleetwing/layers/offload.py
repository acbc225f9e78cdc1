"""Weights that stay in the host's memory, and visit the device just before they are used.

One buffer holds two ops' weights, one at each end. While an op runs on one end, the next op's
weights arrive at the other. A pass begins and ends with nothing under way, so it can be captured.
"""

from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fleetwing.ops.copier import Copier
from fleetwing.ops.op import REFERENCES, Twins
from fleetwing.ops.quantized import Rows

ALIGNMENT = 1024  # Bytes. A kernel must find a weight as well aligned as an allocation of its own.
READERS = ("linear", "experts", "clamped_experts")
Key = tuple[int, ...]  # The identities of the offloaded weights that one op reads.


class _Visit(NamedTuple):
    key: Key
    at_end: bool
    weights: dict[int, Rows]  # On the device, by the identities of the host's.
    wait: Callable[[], None]


class Offload:
    def __init__(self, budget: int, copier: Copier, device: torch.device) -> None:
        self._budget, self._copier, self._device = budget, copier, device
        self.nbytes = 0  # On the host.
        self._weights: dict[int, Rows] = {}
        self._buffer: Tensor | None = None
        self._places: dict[tuple[Key, bool], tuple[dict[int, Rows], list[Any]]] = {}
        self._sizes: dict[Key, int] = {}
        self._following: dict[Key, Key] = {}  # As learned from the first pass.
        self._newest: Key | None = None
        self._arriving: _Visit | None = None

    def blank(self, device: torch.device) -> "Offload":
        return Offload(self._budget, self._copier, device)

    def keep(self, pattern: Rows) -> Rows | None:
        """Host memory for a weight like this one, if the budget has room for it."""
        if self.nbytes + pattern.nbytes > self._budget:
            return None
        self.nbytes += pattern.nbytes
        counting = self._device.type == "meta"
        weight = pattern if counting else _remade(pattern, self._copier.empty_like)
        self._weights[id(weight)] = weight
        return weight

    @property
    def buffer_bytes(self) -> int:
        sizes = [_room(weight) for weight in self._weights.values()]
        return max((a + b for a, b in pairwise([0, *sizes])), default=0)

    def around(self, twins: Twins) -> Twins:
        """The same ops, able to read the weights that are kept here."""
        readers = {name: self._reader(twins.get(name, REFERENCES[name])) for name in READERS}
        return {**twins, **readers}

    def _reader(self, op: Callable[..., Any]) -> Callable[..., Any]:
        def read(*args: Any, **kwargs: Any) -> Any:
            key = tuple(id(arg) for arg in args if id(arg) in self._weights)
            if key:
                fetched = self._fetch(key)
                args = tuple(fetched.get(id(arg), arg) for arg in args)
            return op(*args, **kwargs)

        return read

    def _fetch(self, key: Key) -> dict[int, Rows]:
        if key not in self._sizes:
            self._sizes[key] = sum(_room(self._weights[i]) for i in key)
            if self._newest is not None:
                self._following[self._newest] = key
            self._newest = key
        if self._buffer is None:
            self._buffer = torch.empty(self.buffer_bytes, dtype=torch.uint8, device=self._device)
        visit, self._arriving = self._arriving, None
        if visit is None or visit.key != key:
            visit = self._start(key, at_end=False)
        following = self._following.get(key)
        if following and self._sizes[key] + self._sizes[following] <= len(self._buffer):
            self._arriving = self._start(following, not visit.at_end)
        visit.wait()
        return visit.weights

    def _start(self, key: Key, at_end: bool) -> _Visit:
        if (key, at_end) not in self._places:
            self._places[key, at_end] = self._place(key, at_end)
        weights, copies = self._places[key, at_end]
        return _Visit(key, at_end, weights, self._copier.start(copies))

    def _place(self, key: Key, at_end: bool) -> tuple[dict[int, Rows], list[Any]]:
        assert self._buffer is not None
        rest, copies = self._buffer[-self._sizes[key] if at_end else 0 :], []

        def view(host: Tensor) -> Tensor:
            nonlocal rest
            there = rest[: host.nbytes].view(host.dtype).view(host.shape)
            rest = rest[_aligned(host.nbytes) :]
            copies.append((there, host))
            return there

        return {i: _remade(self._weights[i], view) for i in key}, copies


def _tensors(weight: Rows) -> dict[str, Tensor]:
    if isinstance(weight, Tensor):
        return {"": weight}
    return {name: part for name, part in vars(weight).items() if isinstance(part, Tensor)}


def _remade(weight: Rows, make: Callable[[Tensor], Tensor]) -> Rows:
    parts: dict[str, Any] = {name: make(part) for name, part in _tensors(weight).items()}
    return parts[""] if isinstance(weight, Tensor) else replace(weight, **parts)


def _room(weight: Rows) -> int:
    return sum(_aligned(part.nbytes) for part in _tensors(weight).values())


def _aligned(size: int) -> int:
    return size + -size % ALIGNMENT
