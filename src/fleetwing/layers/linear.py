"""The one linear layer."""

from torch import Tensor, nn

from fleetwing.layers.quant.at_load import Precision
from fleetwing.layers.weights import Weights
from fleetwing.ops.linear import linear
from fleetwing.ops.norm import Norm


class Linear(nn.Module):
    """Checkpoint linears that read the same input, stacked. `parts` gives their outputs."""

    def __init__(
        self,
        weights: Weights,
        inputs: int,
        parts: dict[str, int],
        bias: bool = False,
        precision: Precision = "any",
    ) -> None:
        super().__init__()
        outputs = sum(parts.values())
        self.weight = weights.matrix(outputs, inputs, precision=precision)
        self.bias = weights.empty(outputs) if bias else None
        first = 0
        for name, size in parts.items():
            weights.fill_from(f"{name}.weight", self.weight[first : first + size])
            if self.bias is not None:
                weights.fill_from(f"{name}.bias", self.bias[first : first + size])
            first += size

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
