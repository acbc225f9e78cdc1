"""The one native decoder. It computes through ops alone, so that any platform can capture it."""

from torch import Tensor, nn

from fleetwing.layers.attention import Attention
from fleetwing.layers.batch import Batch
from fleetwing.layers.embedding import Vocabulary
from fleetwing.layers.experts import Experts
from fleetwing.layers.mlp import Mlp
from fleetwing.layers.norm import make_input_norm, make_norm, normed
from fleetwing.layers.rope import rope_table
from fleetwing.layers.spec import ExpertsSpec
from fleetwing.layers.weights import Weights
from fleetwing.models.model import Model
from fleetwing.models.spec import DecoderSpec
from fleetwing.ops.norm import rms_norm
from fleetwing.ops.pointwise import add, cap_logits, scaled
from fleetwing.ops.table import take_rows


class Block(nn.Module):
    def __init__(
        self, weights: Weights, spec: DecoderSpec, index: int, cache: int, rope: Tensor | None
    ) -> None:
        super().__init__()
        name, hidden, layer = f"model.layers.{index}", spec.hidden_size, spec.layers[index]
        self.index, self.cache = index, cache  # Among the model's layers, and among the stage's.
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
        self.attention = Attention(weights, f"{name}.self_attn", hidden, layer.attention, rope)
        self.mlp = (
            Experts(weights, f"{name}.{layer.mlp.block}", hidden, layer.mlp)
            if isinstance(layer.mlp, ExpertsSpec)
            else Mlp(weights, f"{name}.mlp", hidden, layer.mlp)
        )

    def forward(self, x: Tensor, batch: Batch, keep: Tensor | None) -> Tensor:
        attended = self.attention(*normed(x, self.attention_norm), batch, self.cache)
        if keep is not None:
            x, attended = take_rows(x, keep), take_rows(attended, keep)
        if not self.output_norms:
            x = self.attention.out(attended, residual=x)
            return self.mlp(*normed(x, self.mlp_norm), residual=x)
        after_attention, after_mlp = self.output_norms
        x = add(x, rms_norm(self.attention.out(attended), after_attention))
        return add(x, rms_norm(self.mlp(*normed(x, self.mlp_norm), residual=None), after_mlp))


class Placeholder(nn.Module):
    """Stands for a layer of another stage."""

    def forward(self, x: Tensor, batch: Batch, keep: Tensor | None) -> Tensor:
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
        own = mesh.layers(len(spec.layers))
        ropes = {i: spec.layers[i].attention.rope for i in own}
        kinds = set(ropes.values())
        tables = {r: rope_table(r, max_length, weights.device) if r else None for r in kinds}
        blocks = {i: Block(weights, spec, i, i - own[0], tables[r]) for i, r in ropes.items()}
        self.blocks = nn.ModuleList(blocks.get(i) or Placeholder() for i in range(len(spec.layers)))
        self.norm = make_input_norm(weights, "model.norm", spec.hidden_size, spec.norm)
        self.cache_specs = [block.attention.cache_spec for block in blocks.values()]
        self.weight_bytes, self.offload = weights.device_bytes, weights.offload
        self.capturable = mesh.capturable

    def embed(self, batch: Batch) -> Tensor:
        x = self.vocabulary(batch.ids)
        if self.embedding_scale != 1:
            x = scaled(x, self.embedding_scale)
        if self.positions is not None:
            x = add(x, take_rows(self.positions, batch.positions))
        return x

    def forward(self, batch: Batch) -> Tensor:
        x = self.embed(batch)
        *blocks, last = self.blocks
        for block in blocks:
            x = block(x, batch, None)
        # Once the last layer has stored their KV, tokens that nobody samples from are done.
        return last(x, batch, batch.keep)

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
