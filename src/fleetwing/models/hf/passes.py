"""One forward pass through a converted model: where its keys go, and how it attends to them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fleetwing.layers.batch import Batch
from fleetwing.layers.mesh import ALONE, Mesh
from fleetwing.ops.attention import attend
from fleetwing.ops.masked_attention import attend_masked
from fleetwing.ops.quantized import Rows
from fleetwing.ops.rope import store_kv
from fleetwing.ops.sink_attention import attend_or_sink

# Names for Transformers' attention interface. Only the second has masks built for it.
PAGED, WHOLE = "fleetwing", "fleetwing_whole"


class Unconvertible(Exception):
    """The model does something that our engine would not reproduce. The message says what."""


@dataclass(frozen=True)
class Mask:
    """Not a tensor, so that a model that edits its mask fails instead of losing the edit."""

    visible: Tensor  # [tokens, tokens]
    rule: Callable[..., Tensor]  # (batch, head, query, key) -> visible
    stated_window: int | None

    def window(self, length: int) -> int | None:
        """The window that it applies within a context of `length`, if it is causal at all."""
        zero, keys, found = torch.tensor(0), torch.arange(length + 1), set()
        for query in (length - 1, length - 2):
            try:
                seen = self.rule(zero, zero, torch.tensor(query), keys)
            except IndexError:  # The rule looks up this pass's own tokens, to find its images.
                return self.stated_window
            count = int(seen.sum())
            if not seen[query + 1 - count : query + 1].all() or count > query + 1:
                raise Unconvertible("its attention is not causal")
            found.add(None if count == query + 1 else count)
        if len(found - {None}) > 1:
            raise Unconvertible("it attends within fixed chunks")
        return next(iter(found - {None}), None)


class Scoring(NamedTuple):
    scale: float
    softcap: float = 0.0
    sinks: Tensor | None = None


class Pass(ABC):
    """Layers are told apart by the order of their calls, so a looped layer has a cache a turn."""

    attention: str

    def __init__(self, tokens: int, device: torch.device) -> None:
        self.tokens, self.device = tokens, device
        self.embeddings: tuple[Tensor, Tensor] | None = None  # Tokens, and what they become.
        self.hidden: Tensor | None = None  # What the output head was given.
        self.logits: Tensor | None = None  # What it is to answer, in a probe.
        self._ropes: dict[Tensor, Tensor] = {}

    @cached_property
    def index(self) -> Tensor:
        return torch.arange(self.tokens, dtype=torch.int32, device=self.device)

    def rope(self, cos: Tensor, sin: Tensor) -> Tensor:
        """Transformers' angles for this step as a table of ours, with a row for each token."""
        if cos not in self._ropes:
            half = cos.shape[-1] // 2
            self._ropes[cos] = torch.cat([cos[0, :, :half], sin[0, :, :half]], dim=1).float()
        return self._ropes[cos]

    @abstractmethod
    def cache(self, kv_heads: int, head_dim: int, dtype: torch.dtype) -> tuple[Rows, Tensor]:
        """The next layer's cache, and the slots in it for this pass."""

    @abstractmethod
    def attend(self, q: Tensor, cache: Any, mask: Any, scoring: Scoring) -> Tensor:
        """Attend for that layer, once its keys and values are stored."""


class PagedPass(Pass):
    """A step of the engine."""

    attention = PAGED

    def __init__(self, batch: Batch) -> None:
        super().__init__(len(batch.ids), batch.ids.device)
        self.batch, self.layer = batch, 0
        # Tokens whose keys and values were computed beforehand, and those, layer by layer.
        self.known: list[tuple[slice, list[Tensor]]] = []

    def cache(self, kv_heads: int, head_dim: int, dtype: torch.dtype) -> tuple[Rows, Tensor]:
        cache, view = self.batch.caches[self.layer]
        return cache, view.slots

    def attend(self, q: Tensor, cache: Any, mask: Any, scoring: Scoring) -> Tensor:
        if mask is not None:
            raise Unconvertible("it builds an attention mask of its own")
        _, view = self.batch.caches[self.layer]
        for tokens, layers in self.known:
            k, v = layers[self.layer].unbind(2)
            store_kv(k, v, cache, view.slots[tokens].clone())
        self.layer += 1
        if scoring.sinks is None:
            return attend(q, cache, view, scoring.scale, scoring.softcap)
        places = self.batch.rows, self.batch.positions
        return attend_or_sink(q, cache, view, *places, scoring.scale, scoring.sinks)


class Call(NamedTuple):
    heads: int
    kv: Tensor
    mask: Mask
    scoring: Scoring


class WholePass(Pass):
    """One sequence from its start, under the model's own masks. It notes each layer's call."""

    attention = WHOLE

    def __init__(self, tokens: int, device: torch.device) -> None:
        super().__init__(tokens, device)
        self.calls: list[Call] = []
        self.extras: set[str] = set()  # Tensors that attention was handed, and did not use.
        self.last: tuple[Tensor, Tensor] | None = None  # The last call's queries and result.

    def cache(self, kv_heads: int, head_dim: int, dtype: torch.dtype) -> tuple[Rows, Tensor]:
        shape = (self.tokens, kv_heads, 2, head_dim)
        return torch.empty(shape, dtype=dtype, device=self.device), self.index

    def attend(self, q: Tensor, cache: Any, mask: Any, scoring: Scoring) -> Tensor:
        if not isinstance(mask, Mask):
            raise Unconvertible("it builds an attention mask of its own")
        self.calls.append(Call(q.shape[1], cache, mask, scoring))
        self.last = q, attend_masked(q, cache, mask.visible, *scoring)
        return self.last[1]


@dataclass
class Link:
    """Held by every module of one model, since not all models hand keywords down their layers."""

    configs: list[Any] = field(default_factory=list)
    current: Any = None  # The Pass.
    mesh: Mesh = ALONE
