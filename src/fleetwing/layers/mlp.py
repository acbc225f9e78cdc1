"""The gated feed-forward block."""

from torch import Tensor, nn

from fleetwing.layers.linear import Linear
from fleetwing.layers.spec import MlpSpec
from fleetwing.layers.weights import Weights
from fleetwing.ops.norm import Norm


class Mlp(nn.Module):
    def __init__(self, weights: Weights, name: str, hidden: int, spec: MlpSpec) -> None:
        super().__init__()
        parts = {f"{name}.gate_proj": spec.width, f"{name}.up_proj": spec.width}
        self.gate_up = Linear(weights, hidden, parts, spec.bias)
        self.down = Linear(weights, spec.width, {f"{name}.down_proj": hidden}, spec.bias)
        self.activation = spec.activation

    def forward(self, x: Tensor, norm: Norm, residual: Tensor | None) -> Tensor:
        return self.down(self.gate_up(x, norm=norm, gate=self.activation), residual=residual)
