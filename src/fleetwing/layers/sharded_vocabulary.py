"""An embedding and an output head whose rows are divided among a stage's ranks."""

import torch
from torch import Tensor

from fleetwing.layers.linear import Linear
from fleetwing.layers.mesh import Mesh, Shard, Span
from fleetwing.layers.weights import Weights
from fleetwing.ops.norm import Norm
from fleetwing.ops.quantized import Rows
from fleetwing.ops.table import embed

PADDING = 32  # A rank's share of either vocabulary is a multiple of this.


def vocabulary_shard(size: int, added: int, rank: int, ranks: int) -> Shard:
    """The last `added` tokens are padded and divided on their own, so the others never move."""
    spans = []
    for first, end in ((0, size - added), (size - added, size)):
        if room := -(-(end - first) // (ranks * PADDING)) * PADDING:
            start = min(first + rank * room, end)
            spans.append(Span(start, min(start + room, end), room))
    return Shard(0, size, tuple(spans))


def embed_shard(ids: Tensor, weight: Rows, shard: Shard, mesh: Mesh) -> Tensor:
    rows, first = torch.full_like(ids, -1), 0
    for start, stop, room in shard.spans:
        rows = torch.where((ids >= start) & (ids < stop), ids + (first - start), rows)
        first += room
    x = embed(rows.clamp(min=0), weight)
    return mesh.peers.sum(x.masked_fill(rows[:, None] < 0, 0))


class ShardedHead(Linear):
    """Only real tokens' logits are passed on, so padding has none to be sampled or reported."""

    def __init__(
        self, weights: Weights, hidden: int, name: str, size: int, added: int, bias: bool
    ) -> None:
        mesh = weights.mesh
        shards = [vocabulary_shard(size, added, rank, mesh.size) for rank in range(mesh.size)]
        super().__init__(weights, hidden, {name: size}, bias, "wide", {name: shards[mesh.rank]})
        self.mesh, self.shards = mesh, shards

    def forward(  # type: ignore[override]
        self, x: Tensor, *, norm: Norm | None = None, out: Tensor
    ) -> Tensor:
        own = super().forward(x, norm=norm, out=out.new_empty(len(x), self.shards[0].length))
        for logits, shard in zip(self.mesh.peers.gather(own), self.shards, strict=True):
            first = 0
            for start, stop, room in shard.spans:
                out[:, start:stop] = logits[:, first : first + stop - start]
                first += room
        return out
