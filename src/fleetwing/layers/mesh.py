"""A rank's place among the others, and which part of a tensor is therefore its own."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, Self

import torch
from torch import Tensor


class Span(NamedTuple):
    start: int
    stop: int
    room: int  # What it takes on the rank. Anything beyond stop - start is zeros.


@dataclass(frozen=True)
class Shard:
    """Spans of one dimension of a checkpoint's tensor, laid end to end."""

    dim: int  # Of a linear's weight: 0 for outputs, 1 for inputs.
    size: int  # Of that dimension in the checkpoint.
    spans: tuple[Span, ...]

    @property
    def length(self) -> int:
        return sum(span.room for span in self.spans)

    def of(self, tensor: Tensor) -> Tensor:
        """A view where it can be, so that the rest of a mapped file is never read."""
        pieces = []
        for start, stop, room in self.spans:
            pieces.append(tensor.narrow(self.dim, start, stop - start))
            if padding := room - (stop - start):
                shape = (*tensor.shape[: self.dim], padding, *tensor.shape[self.dim + 1 :])
                pieces.append(tensor.new_zeros(shape))
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces, self.dim)


class Collectives(Protocol):
    """The first three are among a stage's ranks; the others, between neighbouring stages."""

    capturable: bool  # A captured step may call them.

    def sum(self, x: Tensor) -> Tensor:
        """May overwrite `x`."""

    def gather(self, x: Tensor) -> list[Tensor]: ...

    def broadcast(self, x: Tensor) -> None:
        """Overwrite `x` with the first rank's."""

    def send(self, x: Tensor) -> None: ...

    def receive(self, like: Tensor) -> Tensor:
        """A new tensor, with the shape, dtype and device of `like`."""


class Indivisible(Exception):
    """The count of ranks does not divide something that is to be split among them."""


@dataclass(frozen=True)
class Mesh:
    rank: int = 0  # Within the stage.
    size: int = 1  # Ranks in each stage.
    stage: int = 0
    stages: int = 1
    collectives: Collectives | None = None  # A mesh without them can only lay weights out.

    @property
    def world_size(self) -> int:
        return self.size * self.stages

    @property
    def first(self) -> bool:
        return self.stage == 0

    @property
    def last(self) -> bool:
        return self.stage == self.stages - 1

    @property
    def peers(self) -> Collectives:
        assert self.collectives is not None
        return self.collectives

    @property
    def capturable(self) -> bool:
        if self.world_size == 1 or self.collectives is None:
            return True
        return self.stages == 1 and self.collectives.capturable

    def pipeline_only(self) -> Self:
        return replace(self, rank=0, size=1)

    def layers(self, count: int) -> range:
        """This stage's. The last one has the output head, so it is the last to get a spare."""
        each, spare = divmod(count, self.stages)
        first = self.stage * each + min(self.stage, spare)
        return range(first, first + each + (self.stage < spare))

    def shard(self, dim: int, count: int, what: str, unit: int = 1) -> Shard | None:
        """An even share of `count` things that are each `unit` wide, or None for the whole."""
        if self.size == 1:
            return None
        if count % self.size:
            raise Indivisible(f"{count:,} {what}")
        width = count // self.size * unit
        return Shard(dim, count * unit, (Span(self.rank * width, (self.rank + 1) * width, width),))

    def kv_shard(self, kv_heads: int, head_dim: int = 1) -> Shard | None:
        """With fewer heads than ranks, neighbours each keep a copy of the same one."""
        if self.size > kv_heads and self.size % kv_heads == 0:
            first = self.rank // (self.size // kv_heads) * head_dim
            return Shard(0, kv_heads * head_dim, (Span(first, first + head_dim, head_dim),))
        return self.shard(0, kv_heads, "key-value heads", head_dim)


ALONE = Mesh()
