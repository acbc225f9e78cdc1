"""The mixture-of-experts block."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor, nn

from fleetwing.layers.linear import Linear
from fleetwing.layers.mesh import Shard, Span
from fleetwing.layers.mlp import Mlp
from fleetwing.layers.quant.at_load import choose_format
from fleetwing.layers.spec import ExpertsSpec
from fleetwing.layers.weights import Weights
from fleetwing.ops.experts import add_gated, clamped_experts, experts, route, route_and_weigh
from fleetwing.ops.norm import Norm

# The shared expert's gate is one more output of the router. Zeros after it keep the rows of logits
# aligned, as the fastest products need.
PADDED_GATE = Shard(0, 1, (Span(0, 1, 8),))


class ExpertStack(nn.Module):
    """The experts alone, for a caller that does its own routing.

    Each rank has a slice of every expert. `more` names experts that follow the numbered ones.
    """

    def __init__(
        self, weights: Weights, name: str, hidden: int, spec: ExpertsSpec, more: Sequence[str] = ()
    ) -> None:
        super().__init__()
        self.spec = spec
        self.mesh = weights.mesh if weights.mesh.size > 1 else None
        modules = [*_numbered(name, spec), *more]
        gates, ups, downs = (_tensors(modules, [projection]) for projection in spec.projections)
        units = _share(weights, spec.width, downs)
        count, width = len(modules), units.length if units else spec.width
        self.gate_up = weights.matrix(count, 2 * width, hidden, names=gates + ups)
        self.down = weights.matrix(count, hidden, width, names=downs)
        parts = [
            (gates, self.gate_up, slice(width), units),
            (ups, self.gate_up, slice(width, None), units),
            (downs, self.down, slice(None), units and replace(units, dim=1)),
        ]
        for names, stack, rows, shard in parts:
            for expert, tensor in enumerate(names):
                weights.fill_from(tensor, stack[expert, rows], shard, stack)
        if spec.clamped:
            self.biases = weights.empty(count, 2 * width), weights.empty(count, hidden)
            for module, first, last in zip(modules, *self.biases, strict=True):
                gate, up, down = _tensors([module], spec.projections, "bias")
                weights.fill_from(gate, first[:width], units)
                weights.fill_from(up, first[width:], units)
                weights.fill_from(down, last)

    def mix(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        norm: Norm | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        first = self.mesh is None or self.mesh.rank == 0  # It alone adds bias and residual.
        args, residual = (x, ids, weights, self.gate_up, self.down), residual if first else None
        if self.spec.clamped:
            biases = self.biases[0], self.biases[1] if first else None
            y = clamped_experts(*args, *biases, norm=norm, residual=residual)
        else:
            y = experts(*args, self.spec.activation, norm=norm, residual=residual)
        return y if self.mesh is None else self.mesh.peers.sum(y)


class Experts(ExpertStack):
    """With the router, and any expert that all tokens share."""

    def __init__(self, weights: Weights, name: str, hidden: int, spec: ExpertsSpec) -> None:
        routed, shared = f"{name}.experts", f"{name}.shared_expert"
        joins = _can_join(weights, routed, shared, hidden, spec)
        super().__init__(weights, routed, hidden, spec, [shared] if joins else [])
        self.shared = (
            Mlp(weights, shared, hidden, spec.shared) if spec.shared and not joins else None
        )
        parts = {f"{name}.gate": spec.count} | ({f"{shared}_gate": 1} if spec.shared else {})
        shards = {f"{name}.gate": None, f"{shared}_gate": PADDED_GATE}
        self.router = Linear(weights, hidden, parts, spec.clamped, "exact", shards)

    def forward(self, x: Tensor, norm: Norm, residual: Tensor) -> Tensor:
        spec, logits = self.spec, self.router(x, norm=norm)
        if self.shared is not None:
            residual = add_gated(residual, self.shared(x, norm, None), logits[:, spec.count])
        if spec.shared:
            choosing = spec.count, spec.top_k, spec.renormalize
            ids, weights = route_and_weigh(logits, *choosing, None, self.shared is None)
        else:
            ids, weights = route(logits, spec.top_k, spec.renormalize)
        return self.mix(x, ids, weights, norm, residual)


class ScaledExperts(ExpertStack):
    """As in Gemma 4: the router has a norm of its own, and a scale for each expert's result."""

    def __init__(
        self, weights: Weights, name: str, hidden: int, spec: ExpertsSpec, eps: float
    ) -> None:
        super().__init__(weights, f"{name}.experts", hidden, spec)
        self.router = Linear(
            weights, hidden, {f"{name}.router.proj": spec.count}, precision="exact"
        )
        self.scales = weights.tensor(f"{name}.router.per_expert_scale", spec.count)
        scale, key = weights.tensor(f"{name}.router.scale", hidden), f"{name}.router.scale"
        weights.targets[key] = replace(
            weights.targets[key], put=lambda saved: scale.copy_(saved.float() * hidden**-0.5)
        )
        self.router_norm = Norm(scale, eps)

    def forward(self, x: Tensor, norm: Norm) -> Tensor:
        spec, logits = self.spec, self.router(x, norm=self.router_norm)
        choosing = spec.count, spec.top_k, spec.renormalize
        return self.mix(x, *route_and_weigh(logits, *choosing, self.scales, False), norm)


def _numbered(name: str, spec: ExpertsSpec) -> list[str]:
    return [f"{name}.{expert}" for expert in range(spec.count)]


def _tensors(modules: Sequence[str], projections: Sequence[str], kind: str = "weight") -> list[str]:
    return [f"{module}.{projection}.{kind}" for module in modules for projection in projections]


def _share(weights: Weights, width: int, downs: Sequence[str]) -> Shard | None:
    """A rank's units. If even shares would cut through published groups, the last are padded."""
    mesh = weights.mesh
    even = mesh.shard(0, width, "units in an expert")
    if even is None or not callable(weights.quantization):
        return even
    _, group = choose_format(weights.quantization, "any", width, downs) or (None, None)
    if group is None or group == width:
        return even
    room = even.length + -even.length % group
    start, stop = (min(rank * room, width) for rank in (mesh.rank, mesh.rank + 1))
    return Shard(0, width, (Span(start, stop, room),))


def _can_join(weights: Weights, routed: str, shared: str, hidden: int, spec: ExpertsSpec) -> bool:
    """Whether the shared expert can run as one more of the stack, with no kernels of its own."""
    mlp = spec.shared
    if mlp is None or weights.adapted or mlp.bias or not mlp.gated:
        return False
    if (mlp.width, mlp.activation) != (spec.width, spec.activation):
        return False
    if spec.projections != ExpertsSpec.projections:
        return False
    others, (gate, up, down) = _numbered(routed, spec), spec.projections
    for projections, inputs in ((gate, up), hidden), ((down,), spec.width):
        formats = {
            choose_format(weights.quantization, "any", inputs, _tensors(modules, projections))
            for modules in (others, [shared], [*others, shared])
        }
        if len(formats) > 1:
            return False
    return True
