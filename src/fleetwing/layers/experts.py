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
        mesh = weights.mesh  # Each rank has a slice of every expert.
        self.mesh = mesh if mesh.size > 1 else None
        shards = [mesh.shard(dim, spec.width, "units in an expert") for dim in (0, 0, 1)]
        width = spec.width // mesh.size
        gates, ups, downs = (
            [f"{name}.{expert}.{projection}.weight" for expert in range(spec.count)]
            for projection in spec.projections
        )
        self.gate_up = weights.matrix(spec.count, 2 * width, hidden, names=gates + ups)
        self.down = weights.matrix(spec.count, hidden, width, names=downs)
        stacks = self.gate_up[:, :width], self.gate_up[:, width:], self.down
        for names, stack, shard in zip((gates, ups, downs), stacks, shards, strict=True):
            for expert, tensor in enumerate(names):
                weights.fill_from(tensor, stack[expert], shard)

    def mix(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        norm: Norm | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        stacks, activation = (self.gate_up, self.down), self.spec.activation
        if self.mesh is None:
            return experts(x, ids, weights, *stacks, activation, norm=norm, residual=residual)
        residual = None if self.mesh.rank else residual
        share = experts(x, ids, weights, *stacks, activation, norm=norm, residual=residual)
        return self.mesh.peers.sum(share)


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
