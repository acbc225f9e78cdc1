"""The feed-forward block."""

from torch import Tensor, nn

from fleetwing.layers.linear import Linear
from fleetwing.layers.sharded_linear import output_linear
from fleetwing.layers.spec import MlpSpec
from fleetwing.layers.weights import Weights
from fleetwing.ops.norm import Norm
from fleetwing.ops.pointwise import activate


class Mlp(nn.Module):
    def __init__(self, weights: Weights, name: str, hidden: int, spec: MlpSpec) -> None:
        super().__init__()
        projections = ("gate_proj", "up_proj") if spec.gated else ("up_proj",)
        parts = {f"{name}.{projection}": spec.width for projection in projections}
        shards = dict.fromkeys(parts, weights.mesh.shard(0, spec.width, "units in an MLP"))
        self.gate_up = Linear(weights, hidden, parts, spec.bias, shards=shards)
        self.down = output_linear(weights, f"{name}.down_proj", spec.width, hidden, spec.bias)
        self.activation, self.gated = spec.activation, spec.gated

    def forward(self, x: Tensor, norm: Norm | None, residual: Tensor | None) -> Tensor:
        if self.gated:
            inner = self.gate_up(x, norm=norm, gate=self.activation)
        else:
            inner = activate(self.gate_up(x, norm=norm), self.activation)
        return self.down(inner, residual=residual)
