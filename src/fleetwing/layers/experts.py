"""The mixture-of-experts block."""

import torch
from torch import Tensor, nn

from fleetwing.layers.linear import Linear
from fleetwing.layers.mlp import Mlp
from fleetwing.layers.spec import ExpertsSpec
from fleetwing.layers.weights import Weights
from fleetwing.ops.experts import experts, route
from fleetwing.ops.norm import Norm


class ExpertStack(nn.Module):
    """The experts alone, for a caller that does its own routing."""

    def __init__(self, weights: Weights, name: str, hidden: int, spec: ExpertsSpec) -> None:
        super().__init__()
        self.spec = spec
        self.gate_up = weights.matrix(spec.count, 2 * spec.width, hidden)
        self.down = weights.matrix(spec.count, hidden, spec.width)
        stacks = self.gate_up[:, : spec.width], self.gate_up[:, spec.width :], self.down
        for projection, stack in zip(spec.projections, stacks, strict=True):
            for expert in range(spec.count):
                weights.fill_from(f"{name}.{expert}.{projection}.weight", stack[expert])

    def mix(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        norm: Norm | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        stacks, activation = (self.gate_up, self.down), self.spec.activation
        return experts(x, ids, weights, *stacks, activation, norm=norm, residual=residual)


class Experts(ExpertStack):
    """With the router, and any expert that all tokens share."""

    def __init__(self, weights: Weights, name: str, hidden: int, spec: ExpertsSpec) -> None:
        super().__init__(weights, f"{name}.experts", hidden, spec)
        self.router = Linear(weights, hidden, {f"{name}.gate": spec.count}, precision="exact")
        if spec.shared:
            self.shared = Mlp(weights, f"{name}.shared_expert", hidden, spec.shared)
            gate = {f"{name}.shared_expert_gate": 1}
            self.shared_gate = Linear(weights, hidden, gate, precision="exact")

    def forward(self, x: Tensor, norm: Norm, residual: Tensor) -> Tensor:
        spec = self.spec
        if spec.shared:
            gate = self.shared_gate(x, norm=norm).sigmoid()
            residual = torch.addcmul(residual, gate, self.shared(x, norm, None))
        ids, weights = route(self.router(x, norm=norm), spec.top_k, spec.renormalize)
        return self.mix(x, ids, weights, norm, residual)
