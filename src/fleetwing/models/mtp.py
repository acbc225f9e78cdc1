"""A checkpoint's multi-token-prediction head, as in Qwen3.5 and Qwen3-Next."""

from dataclasses import replace

from torch import Tensor

from fleetwing.core.errors import ConfigError
from fleetwing.layers.batch import Batch
from fleetwing.layers.embedding import Vocabulary
from fleetwing.layers.linear import Linear
from fleetwing.layers.norm import make_norm
from fleetwing.layers.spec import ExpertsSpec
from fleetwing.layers.weights import Weights
from fleetwing.models.decoder_layer import DecoderLayer
from fleetwing.models.loading.checkpoint import Tensors
from fleetwing.models.loading.stacked_experts import unstack
from fleetwing.models.model import Model
from fleetwing.models.spec import DecoderSpec, LayerSpec
from fleetwing.ops.linear import linear
from fleetwing.ops.norm import rms_norm
from fleetwing.ops.quantized import Quantized

PREFIX = "mtp"
LARGE_HEAD_BYTES = 2**29


class MTPHead(Model):
    """Predicts token i + 2 from the target's hidden state at i and token i + 1."""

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
        # Not named `vocabulary`, which LoraModel would replace: drafts use the base model's.
        self.base_vocabulary, hidden = vocabulary, spec.hidden_size
        self.embedding_norm, self.hidden_norm, self.norm = (
            make_norm(weights, f"{PREFIX}.{name}", hidden, spec.norm)
            for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
        )
        self.from_embedding, self.from_hidden = (
            Linear(weights, hidden, {f"{PREFIX}.fc.{half}": hidden})
            for half in ("embedding", "hidden")
        )
        self.block = DecoderLayer(weights, f"{PREFIX}.layers.0", spec, spec.predictor, 0, rope)
        assert self.block.mixer is not None
        self.cache_specs = self.block.mixer.cache_specs
        self.host_ops = self.block.mixer.host_ops
        self.int8_head = _int8_head(weights, vocabulary)
        self.weight_bytes = 0  # Its weights are counted in the target model's.
        self.capturable = weights.mesh.capturable

    def forward(self, batch: Batch) -> Tensor:
        x = self.from_embedding(self.base_vocabulary(batch.ids), norm=self.embedding_norm)
        x = self.from_hidden(batch.target_hidden_states, norm=self.hidden_norm, residual=x)
        return self.block(x, batch, batch.logits_indices)

    def logits(self, hidden: Tensor, out: Tensor) -> None:
        head = self.base_vocabulary.head
        if self.int8_head is None:
            head(hidden, norm=self.norm, out=out)
        else:
            linear(hidden, self.int8_head, head.bias, norm=self.norm, out=out)

    def hidden_states_for_mtp(self, hidden: Tensor) -> Tensor:
        return rms_norm(hidden, self.norm)


def _int8_head(weights: Weights, vocabulary: Vocabulary) -> Quantized | None:
    """A copy of a large 16-bit LM head, reading which is most of a draft's cost.

    Its rounding can change a draft, but never the output.
    """
    if weights.support.packs or weights.mesh.size > 1 or weights.dtype.itemsize != 2:
        return None
    head = vocabulary.head
    if isinstance(head.weight, Quantized) or head.weight.nbytes < LARGE_HEAD_BYTES:
        return None
    (name,) = head.parts
    return weights.int8_copy(f"{name}.weight")


def with_mtp_head(spec: DecoderSpec, wanted: bool) -> DecoderSpec:
    """Keep the spec's MTP head if it is wanted, and otherwise remove it."""
    if not wanted:
        return replace(spec, predictor=None)
    if spec.predictor is None:
        raise no_mtp_head("it has none of a kind that Fleetwing runs")
    return replace(spec, unused=tuple(name for name in spec.unused if name != PREFIX))


def no_mtp_head(reason: str) -> ConfigError:
    """The error for a request to draft with an MTP head that cannot be used."""
    return ConfigError(
        f"The model cannot draft with a prediction head, since {reason}.",
        fix="Choose another method in --speculative-config.",
    )


def mtp_names(layer: LayerSpec, hidden: int, tensors: Tensors) -> Tensors:
    """Map the checkpoint's MTP tensors to the head's names.

    `fc` takes two concatenated inputs. It is split into two linears, so that each can fuse its
    norm.
    """
    tensors = dict(tensors)
    if (fc := tensors.get(f"{PREFIX}.fc.weight")) and len(fc.shape) == 2:
        del tensors[f"{PREFIX}.fc.weight"]
        tensors[f"{PREFIX}.fc.embedding.weight"] = fc.view(lambda whole: whole[:, :hidden])
        tensors[f"{PREFIX}.fc.hidden.weight"] = fc.view(lambda whole: whole[:, hidden:])
    if isinstance(layer.mlp, ExpertsSpec):
        unstack(tensors, f"{PREFIX}.layers.0.mlp.experts", layer.mlp)
    return tensors
