"""One layer of the native decoder."""

from torch import Tensor, nn

from fleetwing.layers.attention import Attention
from fleetwing.layers.batch import Batch
from fleetwing.layers.delta import Delta
from fleetwing.layers.experts import Experts, ScaledExperts
from fleetwing.layers.layer_inputs import LayerInput
from fleetwing.layers.mlp import Mlp
from fleetwing.layers.norm import make_input_norm, make_norm, normed
from fleetwing.layers.spec import ExpertsSpec
from fleetwing.layers.weights import Weights
from fleetwing.models.spec import DecoderSpec, LayerSpec
from fleetwing.ops.branches import add_normed
from fleetwing.ops.norm import rms_norm
from fleetwing.ops.table import take_rows


class Block(nn.Module):
    """`cache` is its place among a batch's caches, or among the states if it is recurrent."""

    def __init__(
        self,
        weights: Weights,
        name: str,
        spec: DecoderSpec,
        layer: LayerSpec,
        cache: int,
        rope: Tensor | None,
    ) -> None:
        super().__init__()
        hidden, self.cache = spec.hidden_size, cache
        before_mlp = "pre_feedforward" if spec.norm.sandwich else "post_attention"
        self.attention_norm, self.mlp_norm = (
            make_input_norm(weights, f"{name}.{place}_layernorm", hidden, spec.norm)
            for place in ("input", before_mlp)
        )
        self.output_norms = [
            make_norm(weights, f"{name}.post_{place}_layernorm", hidden, spec.norm)
            for place in ("attention", "feedforward")
            if spec.norm.sandwich
        ]
        self.attention = (
            Delta(weights, f"{name}.linear_attn", hidden, layer.recurrent)
            if layer.recurrent
            else Attention(weights, f"{name}.self_attn", hidden, layer.attention, rope)
        )
        self.mlp = (
            Experts(weights, f"{name}.{layer.mlp.block}", hidden, layer.mlp)
            if isinstance(layer.mlp, ExpertsSpec)
            else Mlp(weights, f"{name}.mlp", hidden, layer.mlp)
        )
        self.experts, inputs = None, spec.layer_inputs
        if layer.side_experts:
            self.experts = ScaledExperts(weights, name, hidden, layer.side_experts, spec.norm.eps)
            self.branch_norms = [
                make_norm(weights, f"{name}.{place}_feedforward_layernorm_{n}", hidden, spec.norm)
                for place, n in (("post", 1), ("pre", 2), ("post", 2))
            ]
        self.own_input = LayerInput(weights, name, hidden, inputs) if inputs else None
        self.scale = weights.tensor(f"{name}.layer_scalar", 1) if layer.scaled else None

    def forward(
        self, x: Tensor, batch: Batch, keep: Tensor | None, own: Tensor | None = None
    ) -> Tensor:
        """`own` is this layer's input for each token, if the model has such."""
        attended = self.attention(*normed(x, self.attention_norm), batch, self.cache)
        if keep is not None:
            x, attended = take_rows(x, keep), take_rows(attended, keep)
            own = None if own is None else take_rows(own, keep)
        if not self.output_norms:
            x = self.attention.out(attended, residual=x)
            return self.mlp(*normed(x, self.mlp_norm), residual=x)

        after_attention, after_mlp = self.output_norms
        x = add_normed(x, self.attention.out(attended), after_attention)
        y = self.mlp(*normed(x, self.mlp_norm), residual=None)
        if self.experts is not None:
            after_dense, before_experts, after_experts = self.branch_norms
            y = add_normed(rms_norm(y, after_dense), self.experts(x, before_experts), after_experts)
        if self.own_input is None:
            return add_normed(x, y, after_mlp, self.scale)
        return self.own_input(add_normed(x, y, after_mlp), own, self.scale)
