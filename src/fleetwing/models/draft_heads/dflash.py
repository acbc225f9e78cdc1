"""DFlash: a head that drafts a block in one pass, by filling in mask tokens."""

from collections.abc import Sequence
from dataclasses import astuple

from torch import Tensor, nn

from fleetwing.core.errors import ModelError
from fleetwing.layers.attention import Attention
from fleetwing.layers.batch import Batch
from fleetwing.layers.block_cache import BlockCacheSpec
from fleetwing.layers.norm import make_norm
from fleetwing.layers.weights import Weights
from fleetwing.models.decoder import Decoder
from fleetwing.models.decoder_layer import DecoderLayer
from fleetwing.models.draft_heads.head import DraftHead
from fleetwing.models.draft_heads.spec import HeadSpec
from fleetwing.ops.norm import rms_norm
from fleetwing.ops.pointwise import scaled
from fleetwing.ops.quantized import Rows
from fleetwing.ops.rope import rope_and_store


class DFlashHead(DraftHead):
    """A block is a request's last token and a mask for each draft.

    It attends to itself and to the context, whose keys and values each layer projects straight
    from the target's auxiliary hidden states.
    """

    def __init__(self, weights: Weights, spec: HeadSpec, target: Decoder) -> None:
        super().__init__(weights, spec, target)
        decoder, config = spec.decoder, spec.config
        self.mask_token_id, self.block_size = config["mask_token_id"], config.get("block_size", 16)
        if self.mask_token_id not in range(self.vocab_size):
            raise ModelError(f"Its mask_token_id, {self.mask_token_id}, is not in the vocabulary.")
        if config.get("sample_from_anchor"):
            raise ModelError("Fleetwing runs no DFlash head with sample_from_anchor.")
        self.embedding_scale = config.get("input_embedding_scale") or 1.0
        self.hidden_norm = make_norm(weights, "hidden_norm", self.hidden_size, decoder.norm)
        self.blocks = nn.ModuleList(
            DecoderLayer(weights, f"layers.{index}", decoder, layer, index, self.rope)
            for index, layer in enumerate(decoder.layers)
        )
        self._attentions = [layer for layer in self.modules() if isinstance(layer, Attention)]

        # Unless the config says otherwise, only a layer with a window is causal.
        causal = config.get("is_causal")
        specs = [spec for layer in self._attentions for spec in layer.cache_specs]
        if any(spec.window for spec in specs) and (
            causal is False or config.get("sliding_window_non_causal")
        ):
            raise ModelError("Fleetwing runs no sliding window that is bidirectional.")
        self.cache_specs = [
            spec if causal or spec.window else BlockCacheSpec(*astuple(spec))  # type: ignore[call-overload]
            for spec in specs
        ]

    def store_context(
        self, aux_states: Tensor, caches: Sequence[Rows], slots: Tensor, positions: Tensor
    ) -> None:
        """Write each layer's keys and values for the tokens that the target has just computed."""
        # Apart from the linears, also so that `slots` is written before an early kernel reads it.
        normed = rms_norm(aux_states, self.hidden_norm)
        for layer, cache in zip(self._attentions, caches, strict=True):
            qkv = layer.qkv(normed)
            rope_and_store(qkv, cache, slots, positions, layer.rope, layer.q_norm, layer.k_norm)

    def forward(self, batch: Batch) -> Tensor:
        x = self.embed(batch.ids)
        if self.embedding_scale != 1:
            x = scaled(x, self.embedding_scale)
        for block in self.blocks:
            x = block(x, batch, batch.logits_indices if block is self.blocks[-1] else None)
        return x
