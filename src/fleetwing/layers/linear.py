"""The one linear layer."""

from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor, nn

from fleetwing.layers.mesh import Shard
from fleetwing.layers.quant.at_load import Precision
from fleetwing.layers.quant.kept import product_for
from fleetwing.layers.weights import Weights
from fleetwing.ops.norm import Norm


class Part(NamedTuple):
    rows: slice  # Of the stacked weight.
    shard: Shard | None  # What those hold of the checkpoint's weight.


class Linear(nn.Module):
    """Checkpoint linears that read the same input, stacked. `parts` gives their outputs.

    Sizes are the checkpoint's. `shards` says what this rank keeps of each part.
    """

    def __init__(
        self,
        weights: Weights,
        inputs: int,
        parts: dict[str, int],
        bias: bool = False,
        precision: Precision = "any",
        shards: Mapping[str, Shard | None] | None = None,
    ) -> None:
        super().__init__()
        self.parts: dict[str, Part] = {}
        outputs = 0
        for name, size in parts.items():
            if shard := shards[name] if shards else None:
                size, inputs = (size, shard.length) if shard.dim else (shard.length, inputs)
            self.parts[name] = Part(slice(outputs, outputs + size), shard)
            outputs += size
        names = [f"{name}.weight" for name in parts]
        self.weight = weights.matrix(outputs, inputs, precision=precision, names=names)
        # The `linear` op, or something with its signature, such as a product with adapters.
        self.product = product_for(weights.quantization, names, self.weight, weights.device)
        self.bias = weights.empty(outputs) if bias else None
        for name, (rows, shard) in self.parts.items():
            weights.fill_from(f"{name}.weight", self.weight[rows], shard)
            if self.bias is not None:
                by_output = shard if shard and shard.dim == 0 else None
                weights.fill_from(f"{name}.bias", self.bias[rows], by_output)

    def forward(
        self,
        x: Tensor,
        *,
        norm: Norm | None = None,
        gate: str | None = None,
        residual: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        return self.product(
            x, self.weight, self.bias, norm=norm, gate=gate, residual=residual, out=out
        )
