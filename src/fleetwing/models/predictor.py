"""A checkpoint's multi-token-prediction head, as in Qwen3.5 and Qwen3-Next."""

from dataclasses import replace

from torch import Tensor

from fleetwing.core.errors import ConfigError
from fleetwing.layers.attention import Attention
from fleetwing.layers.batch import Batch
from fleetwing.layers.embedding import Vocabulary
from fleetwing.layers.linear import Linear
from fleetwing.layers.norm import make_norm
from fleetwing.layers.spec import ExpertsSpec
from fleetwing.layers.weights import Weights
from fleetwing.models.block import Block
from fleetwing.models.checkpoint import Tensors
from fleetwing.models.model import Model
from fleetwing.models.spec import DecoderSpec, LayerSpec
from fleetwing.models.stacked_experts import unstack
from fleetwing.ops.norm import rms_norm

PREFIX = "mtp"


class Predictor(Model):
    """From the hidden state at a position and the token after it, to the token after that."""

    impl = "native"

    def __init__(
        self,
        weights: Weights,
        spec: DecoderSpec,
        max_length: int,
        vocabulary: Vocabulary,
        rope: Tensor | None,
    ) -> None:
        super().__init__()
        assert spec.predictor is not None
        self.dtype, self.max_length = weights.dtype, max_length
        self.vocab_size, self.hidden_size = spec.vocab_size, spec.hidden_size
        self.ends, hidden = vocabulary, spec.hidden_size
        self.embedding_norm, self.previous_norm, self.norm = (
            make_norm(weights, f"{PREFIX}.{name}", hidden, spec.norm)
            for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
        )
        self.from_embedding, self.from_previous = (
            Linear(weights, hidden, {f"{PREFIX}.fc.{half}": hidden})
            for half in ("embedding", "hidden")
        )
        self.block = Block(weights, f"{PREFIX}.layers.0", spec, spec.predictor, 0, rope)
        assert isinstance(self.block.attention, Attention)
        self.cache_specs = [self.block.attention.cache_spec]
        self.weight_bytes = 0  # They count as its target's.
        self.capturable = weights.mesh.capturable

    def forward(self, batch: Batch) -> Tensor:
        x = self.from_embedding(self.ends(batch.ids), norm=self.embedding_norm)
        x = self.from_previous(batch.previous, norm=self.previous_norm, residual=x)
        return self.block(x, batch, batch.keep)

    def logits(self, hidden: Tensor, out: Tensor) -> None:
        self.ends.head(hidden, norm=self.norm, out=out)

    def hand_on(self, hidden: Tensor) -> Tensor:
        return rms_norm(hidden, self.norm)


def with_predictor(spec: DecoderSpec, wanted: bool) -> DecoderSpec:
    """The spec has a head after this only if it is to be loaded."""
    if not wanted:
        return replace(spec, predictor=None)
    if spec.predictor is None:
        raise no_predictor("it has none of a kind that Fleetwing runs")
    return replace(spec, unused=tuple(name for name in spec.unused if name != PREFIX))


def no_predictor(reason: str) -> ConfigError:
    return ConfigError(
        f"The model cannot draft with a prediction head, since {reason}.",
        fix="Choose another method in --speculative-config.",
    )


def predictor_names(layer: LayerSpec, hidden: int, tensors: Tensors) -> Tensors:
    """`fc` reads two inputs end to end. As two linears, each half has its norm fused in."""
    tensors = dict(tensors)
    if (fc := tensors.get(f"{PREFIX}.fc.weight")) and len(fc.shape) == 2:
        del tensors[f"{PREFIX}.fc.weight"]
        tensors[f"{PREFIX}.fc.embedding.weight"] = fc.view(lambda whole: whole[:, :hidden])
        tensors[f"{PREFIX}.fc.hidden.weight"] = fc.view(lambda whole: whole[:, hidden:])
    if isinstance(layer.mlp, ExpertsSpec):
        unstack(tensors, f"{PREFIX}.layers.0.mlp.experts", layer.mlp)
    return tensors
