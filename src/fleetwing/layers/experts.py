"""The mixture-of-experts block."""

import torch
from torch import Tensor, nn

from fleetwing.layers.linear import Linear
from fleetwing.layers.mlp import Mlp
from fleetwing.layers.spec import ExpertsSpec
from fleetwing.layers.weights import Weights
from fleetwing.ops.experts import experts, route
from fleetwing.ops.norm import Norm


class Experts(nn.Module):
    def __init__(self, weights: Weights, name: str, hidden: int, spec: ExpertsSpec) -> None:
        super().__init__()
        self.spec = spec
        self.router = Linear(weights, hidden, {f"{name}.gate": spec.count})
        self.gate_up = weights.empty(spec.count, 2 * spec.width, hidden)
        self.down = weights.empty(spec.count, hidden, spec.width)
        gate, up = self.gate_up.chunk(2, dim=1)
        for projection, stack in zip(spec.projections, (gate, up, self.down), strict=True):
            for expert, tensor in enumerate(stack.unbind()):
                weights.fill_from(f"{name}.experts.{expert}.{projection}.weight", tensor)
        if spec.shared:
            self.shared = Mlp(weights, f"{name}.shared_expert", hidden, spec.shared)
            self.shared_gate = Linear(weights, hidden, {f"{name}.shared_expert_gate": 1})

    def forward(self, x: Tensor, norm: Norm, residual: Tensor) -> Tensor:
        spec = self.spec
        if spec.shared:
            gate = self.shared_gate(x, norm=norm).sigmoid()
            residual = torch.addcmul(residual, gate, self.shared(x, norm, None))
        ids, weights = route(self.router(x, norm=norm), spec.top_k, spec.renormalize)
        return experts(
            x, ids, weights, self.gate_up, self.down, spec.activation, norm=norm, residual=residual
        )
