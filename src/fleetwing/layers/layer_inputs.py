"""Per-layer embeddings: each layer gets a small input of its own for every token."""

from dataclasses import dataclass

from torch import Tensor, nn

from fleetwing.layers.linear import Linear
from fleetwing.layers.norm import make_norm
from fleetwing.layers.spec import NormSpec
from fleetwing.layers.weights import Weights
from fleetwing.ops.branches import add_normed, gate_values
from fleetwing.ops.pointwise import scaled
from fleetwing.ops.table import take_rows


@dataclass(frozen=True)
class LayerInputsSpec:
    vocab_size: int
    width: int  # For one layer.
    activation: str
    norm: NormSpec


class LayerInputs(nn.Module):
    """Makes them, from a table and from the token's ordinary embedding. Every rank has it all."""

    def __init__(self, weights: Weights, hidden: int, layers: int, spec: LayerInputsSpec) -> None:
        super().__init__()
        self.width, shape = spec.width, (spec.vocab_size, layers * spec.width)
        table = weights.tensor("model.embed_tokens_per_layer.weight", *shape)
        # As an Embedding, it tells adapters that the vocabulary cannot grow.
        self.table = nn.Embedding.from_pretrained(table)
        self.projection = Linear(weights, hidden, {"model.per_layer_model_projection": shape[1]})
        norm = make_norm(weights, "model.per_layer_projection_norm", spec.width, spec.norm)
        # The projection is to be divided by the root of `hidden`, which only eps can notice.
        self.norm = norm._replace(eps=norm.eps * hidden)

    def forward(self, x: Tensor, ids: Tensor) -> Tensor:
        """[tokens, layers, width]."""
        looked_up = scaled(take_rows(self.table.weight, ids), self.width**0.5)
        projected = self.projection(x).view(-1, self.width)
        total = add_normed(looked_up.view(-1, self.width), projected, self.norm)
        return scaled(total, 0.5**0.5).view(len(ids), -1, self.width)


class LayerInput(nn.Module):
    """Adds one layer's input to the residual stream, which also gates it."""

    def __init__(self, weights: Weights, name: str, hidden: int, spec: LayerInputsSpec) -> None:
        super().__init__()
        self.gate = Linear(weights, hidden, {f"{name}.per_layer_input_gate": spec.width})
        self.out = Linear(weights, spec.width, {f"{name}.per_layer_projection": hidden})
        self.norm = make_norm(weights, f"{name}.post_per_layer_input_norm", hidden, spec.norm)
        self.activation = spec.activation

    def forward(self, x: Tensor, own: Tensor, scale: Tensor | None) -> Tensor:
        gated = gate_values(self.gate(x), own, self.activation)
        return add_normed(x, self.out(gated), self.norm, scale)
