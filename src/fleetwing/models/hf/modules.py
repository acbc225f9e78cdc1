"""Our layers, in the shapes that Transformers' code calls."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fleetwing.layers.embedding import Vocabulary
from fleetwing.layers.experts import ExpertStack
from fleetwing.layers.linear import Linear
from fleetwing.layers.mlp import Mlp
from fleetwing.models.hf.passes import Link, Scoring
from fleetwing.ops.norm import Norm, rms_norm
from fleetwing.ops.rope import rope_and_store


def _rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1]).contiguous()


def _like(y: Tensor, x: Tensor) -> Tensor:
    return y.view(*x.shape[:-1], y.shape[-1])


class Swapped(nn.Module):
    """`weight` answers questions of dtype and shape. Its values may be packed or quantized."""

    def __init__(self, old: nn.Module) -> None:
        super().__init__()
        if isinstance(weight := getattr(old, "weight", None), Tensor):
            self.weight = torch.empty_like(weight, device="meta")


class SwappedLinear(Swapped):
    def __init__(self, old: nn.Module, linear: Linear, style: str) -> None:
        super().__init__(old)
        self.linear, self.style = linear, style

    def forward(self, x: Tensor) -> Tensor:
        return _like(self.linear(_rows(x)), x)


class SwappedNorm(Swapped):
    def __init__(self, old: nn.Module, norm: Norm) -> None:
        super().__init__(old)
        self.norm = norm

    def forward(self, x: Tensor) -> Tensor:
        return _like(rms_norm(_rows(x), self.norm), x)


class SwappedMlp(nn.Module):
    def __init__(self, mlp: Mlp) -> None:
        super().__init__()
        self.mlp = mlp

    def forward(self, x: Tensor) -> Tensor:
        return _like(self.mlp(_rows(x), None, None), x)


class SwappedExperts(nn.Module):
    def __init__(self, stack: ExpertStack) -> None:
        super().__init__()
        self.stack = stack

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        return self.stack.mix(x.contiguous(), ids.int().contiguous(), weights.float().contiguous())


class SwappedAttention(nn.Module):
    """A whole attention block, where a probe found it to be the usual one."""

    def __init__(
        self,
        link: Link,
        qkv: Linear,
        out: Linear,
        kv_shape: tuple[int, int],
        norms: list[Norm],
        rotates: bool,
        scoring: Scoring,
    ) -> None:
        super().__init__()
        self.link, self.qkv, self.out, self.kv_shape = link, qkv, out, kv_shape
        self.norms, self.rotates, self.scoring = norms, rotates, scoring

    def forward(
        self, hidden_states: Tensor, attention_mask: Any, position_embeddings: Any = None, **_: Any
    ) -> tuple[Tensor, None]:
        current = self.link.current
        qkv = self.qkv(_rows(hidden_states))
        rope = current.rope(*position_embeddings) if self.rotates else None
        cache, slots = current.cache(*self.kv_shape, qkv.dtype)
        q = rope_and_store(qkv, cache, slots, current.index, rope, *self.norms)
        attended = current.attend(q, cache, attention_mask, self.scoring)
        return self.out(attended.flatten(1))[None], None


@dataclass(frozen=True)
class Table:
    """Stands for an embedding's weight, for models that read one token's row from it."""

    vocabulary: Vocabulary
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    def __getitem__(self, index: int | tuple[int, slice]) -> Tensor:
        token, columns = index if isinstance(index, tuple) else (index, slice(None))
        ids = torch.full((1,), token, dtype=torch.int32, device=self.device)
        return self.vocabulary(ids)[0, columns]


class SwappedEmbedding(nn.Module):
    def __init__(self, table: Table, link: Link, scale: float) -> None:
        super().__init__()
        self.weight, self.link, self.vocabulary, self.scale = table, link, table.vocabulary, scale
        # A model takes its device and dtype from its parameters, and may have no other left.
        self.anchor = nn.Parameter(torch.empty(0, dtype=table.dtype, device=table.device), False)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.vocabulary(ids.flatten().int())
        if self.scale != 1:
            x = x * self.scale
        current = self.link.current
        if current.embeddings is not None and len(x) == current.tokens:
            x.index_copy_(0, *current.embeddings)
        return x.view(*ids.shape, x.shape[-1])


class DeferredHead(Swapped):
    """Keeps its input and computes nothing: the runner asks for the logits that it needs."""

    def __init__(self, old: nn.Module, link: Link) -> None:
        super().__init__(old)
        self.link = link

    def forward(self, x: Tensor) -> Tensor:
        current = self.link.current
        current.hidden = _rows(x)
        return x[..., :0] if current.logits is None else current.logits.clone()
