"""The one native decoder. It computes through ops alone, so that any platform can capture it."""

from torch import Tensor, nn

from fleetwing.core.cache import StateSpec
from fleetwing.layers.batch import Batch
from fleetwing.layers.delta import Delta
from fleetwing.layers.embedding import Vocabulary
from fleetwing.layers.layer_inputs import LayerInputs
from fleetwing.layers.norm import make_input_norm, normed
from fleetwing.layers.rope import rope_table
from fleetwing.layers.spec import RopeSpec
from fleetwing.layers.weights import Weights
from fleetwing.models.block import Block
from fleetwing.models.model import Model
from fleetwing.models.predictor import Predictor
from fleetwing.models.spec import DecoderSpec
from fleetwing.ops.norm import rms_norm
from fleetwing.ops.pointwise import add, cap_logits, scaled
from fleetwing.ops.table import take_rows


class Placeholder(nn.Module):
    """Stands for a layer of another stage."""

    def forward(self, x: Tensor, *_: object) -> Tensor:
        return x


class Decoder(Model):
    impl = "native"

    def __init__(self, weights: Weights, spec: DecoderSpec, max_length: int) -> None:
        super().__init__()
        self.dtype = weights.dtype
        self.vocab_size, self.hidden_size = spec.vocab_size, spec.hidden_size
        self.max_length = max_length
        self.embedding_scale, self.logit_softcap = spec.embedding_scale, spec.logit_softcap
        head = None if spec.tied else "lm_head"
        self.vocabulary = Vocabulary(
            weights, spec.vocab_size, spec.hidden_size, "model.embed_tokens", head
        )
        mesh = weights.mesh
        self.positions = (
            weights.tensor("model.embed_positions.weight", spec.max_length, spec.hidden_size)
            if spec.learned_positions and mesh.first
            else None
        )
        self.layer_inputs = None
        if spec.layer_inputs:
            sizes = spec.hidden_size, len(spec.layers)
            self.layer_inputs = LayerInputs(weights, *sizes, spec.layer_inputs)
        kinds = {spec.layers[i].attention.rope for i in mesh.layers(len(spec.layers))}
        tables = {r: rope_table(r, max_length, weights.device) if r else None for r in kinds}
        self.blocks = self._make_blocks(weights, spec, tables)
        self.norm = make_input_norm(weights, "model.norm", spec.hidden_size, spec.norm)
        if spec.predictor:
            rope = tables[spec.predictor.attention.rope]
            self.predictor = Predictor(weights, spec, max_length, self.vocabulary, rope)
        for name in spec.unused:
            weights.leave(name)
        self.weight_bytes, self.offload = weights.device_bytes, weights.offload
        self.capturable = mesh.capturable

    def _make_blocks(
        self, weights: Weights, spec: DecoderSpec, tables: dict[RopeSpec | None, Tensor | None]
    ) -> nn.ModuleList:
        """This stage's, and with them the specs of what they keep between steps."""
        blocks: dict[int, Block] = {}
        states: list[StateSpec] = []
        self.cache_specs, host_ops = [], set()
        for index in weights.mesh.layers(len(spec.layers)):
            layer = spec.layers[index]
            source, rope = layer.attention.kv_from, tables[layer.attention.rope]
            own = len(states if layer.recurrent else self.cache_specs)
            place = own if source is None else blocks[source].cache
            blocks[index] = block = Block(
                weights, f"model.layers.{index}", spec, layer, place, rope
            )
            if isinstance(block.attention, Delta):
                states.append(block.attention.state_spec)
                host_ops.add("gated_delta")
            elif source is None:
                self.cache_specs.append(block.attention.cache_spec)
            if layer.attention.sinks:
                host_ops.add("attend_or_sink")
        self.state_specs, self.host_ops = states, frozenset(host_ops)
        return nn.ModuleList(blocks.get(i) or Placeholder() for i in range(len(spec.layers)))

    def embed(self, batch: Batch) -> Tensor:
        x = self.vocabulary(batch.ids)
        if self.embedding_scale != 1:
            x = scaled(x, self.embedding_scale)
        if self.positions is not None:
            x = add(x, take_rows(self.positions, batch.positions))
        return x

    def forward(self, batch: Batch) -> Tensor:
        x = self.embed(batch)
        inputs = None if self.layer_inputs is None else self.layer_inputs(x, batch.ids)
        for index, block in enumerate(self.blocks):
            # Once the last layer has stored their KV, tokens that nobody samples from are done.
            keep = batch.keep if index == len(self.blocks) - 1 else None
            x = block(x, batch, keep, None if inputs is None else inputs[:, index])
        return x

    def hand_on(self, hidden: Tensor) -> Tensor:
        hidden, norm = normed(hidden, self.norm)
        return hidden if norm is None else rms_norm(hidden, norm)

    def logits(self, hidden: Tensor, out: Tensor) -> None:
        hidden, norm = normed(hidden, self.norm)
        self.vocabulary.head(hidden, norm=norm, out=out)
        if self.logit_softcap:
            cap_logits(out, 1.0, self.logit_softcap)


class DecoderStage(Decoder):
    """One stage of a pipeline."""

    def __init__(self, weights: Weights, spec: DecoderSpec, max_length: int) -> None:
        super().__init__(weights, spec, max_length)
        self.mesh = weights.mesh
        for index, block in enumerate(self.blocks):
            if isinstance(block, Placeholder):
                weights.leave(f"model.layers.{index}")
        if spec.learned_positions and not self.mesh.first:
            weights.leave("model.embed_positions")

    def embed(self, batch: Batch) -> Tensor:
        if self.mesh.first:
            return super().embed(batch)
        like = batch.ids.new_empty(len(batch.ids), self.hidden_size, dtype=self.dtype)
        return self.mesh.peers.receive(like)

    def forward(self, batch: Batch) -> Tensor:
        x = super().forward(batch)
        if self.mesh.last:
            return x
        self.mesh.peers.send(x)
        return x if batch.keep is None else take_rows(x, batch.keep)
