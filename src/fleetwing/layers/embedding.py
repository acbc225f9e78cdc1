"""The two ends of a model that face the vocabulary."""

from torch import Tensor, nn

from fleetwing.layers.linear import Linear
from fleetwing.layers.weights import Weights
from fleetwing.ops.table import embed


class Vocabulary(nn.Module):
    """The embedding and the output head. When they are tied, the head's weight serves both."""

    def __init__(
        self,
        weights: Weights,
        size: int,
        hidden: int,
        embedding: str,
        head: str | None,
        bias: bool = False,
    ) -> None:
        super().__init__()
        self.table = weights.tensor(f"{embedding}.weight", size, hidden) if head else None
        self.head = Linear(weights, hidden, {head or embedding: size}, bias, precision="wide")

    def forward(self, ids: Tensor) -> Tensor:
        return embed(ids, self.head.weight if self.table is None else self.table)
