"""A linear's product with LoRA adapters, and a vocabulary that adapters may replace."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fleetwing.layers.embedding import Vocabulary
from fleetwing.layers.linear import Linear
from fleetwing.ops.lora import add_lora, own_logits
from fleetwing.ops.norm import Norm, rms_norm
from fleetwing.ops.quantized import Rows

MIN_RANK = 16  # The least depth of a tensor core's product.
BLOCK = 64  # Rows of the identity that are multiplied at once, to read the output layer back.


@dataclass
class Choices:
    """Each token's slots in the pass that is running, which one model's layers share."""

    adapters: Tensor | None = None
    vocabularies: Tensor | None = None


class LoraProduct:
    """Stands in for a linear's own product. A slot holds zeros wherever its adapter has nothing."""

    def __init__(
        self, layer: Linear, choices: Choices, like: Tensor, slots: int, rank: int
    ) -> None:
        self.base, self.choices, inputs = layer.product, choices, layer.weight.shape[1]
        self.sizes = sizes = tuple(rows.stop - rows.start for rows, _ in layer.parts.values())
        self.rank = max(1 << (rank - 1).bit_length(), MIN_RANK)
        self.a = like.new_zeros(slots, len(sizes) * self.rank, inputs)
        self.b = like.new_zeros(slots, sum(sizes), self.rank)
        self.adapter_tensors = (self.a, self.b)  # For moving them off the device.
        self.by_token = True  # Until it is seen to get rows that are something else.

    def clear(self, slot: int) -> None:
        self.a[slot - 1].zero_()
        self.b[slot - 1].zero_()

    def fill(self, slot: int, part: int, a: Tensor, b: Tensor) -> None:
        self.a[slot - 1].narrow(0, part * self.rank, len(a)).copy_(a)
        self.b[slot - 1].narrow(0, sum(self.sizes[:part]), len(b))[:, : len(a)].copy_(b)

    def __call__(
        self,
        x: Tensor,
        weight: Rows,
        bias: Tensor | None = None,
        *,
        norm: Norm | None = None,
        gate: str | None = None,
        residual: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        slots = self.choices.adapters
        if slots is None or len(slots) != len(x):
            self.by_token &= slots is None
            return self.base(x, weight, bias, norm=norm, gate=gate, residual=residual, out=out)
        assert gate is None or (residual is None and out is None)
        x = x if norm is None else rms_norm(x, norm)
        y = self.base(x, weight, bias, residual=residual, out=out)
        return add_lora(y, x, slots, self.a, self.b, self.sizes, gate)


class AdaptedVocabulary(nn.Module):
    """Stands in for a `Vocabulary`. Each slot holds a whole embedding and a whole output layer."""

    def __init__(
        self, base: Vocabulary, choices: Choices, like: Tensor, shape: tuple[int, ...], size: int
    ) -> None:
        """`shape` is [slots, most tokens, hidden], and `size` the tokens that `base` has."""
        super().__init__()
        self.base, self.choices, self.size = base, choices, size
        self.tables, self.heads = like.new_empty(shape), like.new_empty(shape)

    def forward(self, ids: Tensor) -> Tensor:
        x, slots = self.base(ids.clamp(max=self.size - 1)), self.choices.vocabularies
        if slots is None or len(slots) != len(ids):
            return x
        return torch.where(slots[:, None] > 0, self.tables[slots - 1, ids], x)

    def head(self, x: Tensor, *, norm: Norm | None = None, out: Tensor) -> None:
        """Logits beyond a row's own vocabulary are left undefined."""
        x = x if norm is None else rms_norm(x, norm)
        out[:, : self.size] = self.base.head(x, out=out.new_empty(len(x), self.size))
        assert self.choices.vocabularies is not None
        own_logits(out, x, self.choices.vocabularies, self.heads)

    def read_embedding(self, into: Tensor) -> None:
        """The base's, however it is packed, quantized or sharded."""
        for ids in torch.arange(self.size, dtype=torch.int32, device=into.device).split(4096):
            into[ids] = self.base(ids)

    def read_head(self, into: Tensor) -> None:
        identity = torch.eye(into.shape[1], dtype=into.dtype, device=into.device)
        for rows, columns in zip(identity.split(BLOCK), into.split(BLOCK, dim=1), strict=True):
            out = torch.empty(len(rows), self.size, dtype=torch.float32, device=into.device)
            columns.copy_(self.base.head(rows, out=out).T)
