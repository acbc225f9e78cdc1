"""Linears of which each rank holds a part, and whose results are whole on every rank."""

from typing import Any

import torch
from torch import Tensor

from fleetwing.layers.linear import Linear
from fleetwing.layers.mesh import Shard
from fleetwing.layers.weights import Weights


class RowLinear(Linear):
    """Reads this rank's share of the inputs. The first rank alone adds bias and residual."""

    def __init__(self, weights: Weights, name: str, outputs: int, bias: bool, shard: Shard) -> None:
        mesh = weights.mesh
        if bias and mesh.rank:
            weights.leave(f"{name}.bias")
        super().__init__(
            weights, shard.size, {name: outputs}, bias and not mesh.rank, shards={name: shard}
        )
        self.mesh, self.shard = mesh, shard

    def forward(self, x: Tensor, *, residual: Tensor | None = None, **options: Any) -> Tensor:
        residual = None if self.mesh.rank else residual
        return self.mesh.peers.sum(super().forward(x, residual=residual, **options))


class SplitInputLinear(RowLinear):
    """For a caller that knows nothing of ranks, and so hands it all of the inputs."""

    def forward(self, x: Tensor, **options: Any) -> Tensor:
        return super().forward(self.shard.of(x).contiguous(), **options)


class GatheredLinear(Linear):
    """Computes this rank's share of the outputs, for a caller that wants them all."""

    def __init__(self, weights: Weights, name: str, inputs: int, bias: bool, shard: Shard) -> None:
        super().__init__(weights, inputs, {name: shard.size}, bias, shards={name: shard})
        self.mesh = weights.mesh

    def forward(self, x: Tensor, **options: Any) -> Tensor:
        return torch.cat(self.mesh.peers.gather(super().forward(x, **options)), dim=1)


def output_linear(weights: Weights, name: str, inputs: int, outputs: int, bias: bool) -> Linear:
    """The linear that ends a block, whose heads or width are divided among the ranks."""
    if shard := weights.mesh.shard(1, inputs, f"inputs of {name}"):
        return RowLinear(weights, name, outputs, bias, shard)
    return Linear(weights, inputs, {name: outputs}, bias)
