"""The one linear layer."""

from torch import Tensor, nn

from fleetwing.layers.weights import Weights
from fleetwing.ops.linear import linear
from fleetwing.ops.norm import Norm


class Linear(nn.Module):
    """Checkpoint linears that read the same input, stacked. `parts` gives their outputs."""

    def __init__(
        self, weights: Weights, inputs: int, parts: dict[str, int], bias: bool = False
    ) -> None:
        super().__init__()
        sizes = list(parts.values())
        self.weight = weights.empty(sum(sizes), inputs)
        self.bias = weights.empty(sum(sizes)) if bias else None
        for kind, tensor in (("weight", self.weight), ("bias", self.bias)):
            if tensor is not None:
                for name, rows in zip(parts, tensor.split(sizes), strict=True):
                    weights.fill_from(f"{name}.{kind}", rows)

    def forward(
        self,
        x: Tensor,
        *,
        norm: Norm | None = None,
        gate: str | None = None,
        residual: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        return linear(x, self.weight, self.bias, norm=norm, gate=gate, residual=residual, out=out)
