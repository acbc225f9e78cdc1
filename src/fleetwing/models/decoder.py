"""The one native decoder. It computes through ops alone, so that any platform can capture it."""

from torch import Tensor, nn

from fleetwing.layers.attention import Attention
from fleetwing.layers.batch import Batch
from fleetwing.layers.embedding import Vocabulary
from fleetwing.layers.experts import Experts
from fleetwing.layers.mlp import Mlp
from fleetwing.layers.norm import make_norm
from fleetwing.layers.rope import rope_table
from fleetwing.layers.spec import ExpertsSpec
from fleetwing.layers.weights import Weights
from fleetwing.models.model import Model
from fleetwing.models.spec import DecoderSpec
from fleetwing.ops.table import take_rows


class Block(nn.Module):
    def __init__(
        self, weights: Weights, spec: DecoderSpec, index: int, rope: Tensor | None
    ) -> None:
        super().__init__()
        name, hidden, layer = f"model.layers.{index}", spec.hidden_size, spec.layers[index]
        self.index = index
        self.attention_norm = make_norm(weights, f"{name}.input_layernorm", hidden, spec.norm)
        self.attention = Attention(weights, f"{name}.self_attn", hidden, layer.attention, rope)
        self.mlp_norm = make_norm(weights, f"{name}.post_attention_layernorm", hidden, spec.norm)
        self.mlp = (
            Experts(weights, f"{name}.{layer.mlp.block}", hidden, layer.mlp)
            if isinstance(layer.mlp, ExpertsSpec)
            else Mlp(weights, f"{name}.mlp", hidden, layer.mlp)
        )

    def forward(self, x: Tensor, batch: Batch, keep: Tensor | None) -> Tensor:
        attended = self.attention(x, self.attention_norm, batch, self.index)
        if keep is not None:
            x, attended = take_rows(x, keep), take_rows(attended, keep)
        x = self.attention.out(attended, residual=x)
        return self.mlp(x, self.mlp_norm, residual=x)


class Decoder(Model):
    impl = "native"

    def __init__(self, weights: Weights, spec: DecoderSpec, max_length: int) -> None:
        super().__init__()
        self.dtype = weights.dtype
        self.vocab_size, self.hidden_size = spec.vocab_size, spec.hidden_size
        self.max_length = max_length
        head = None if spec.tied else "lm_head"
        self.vocabulary = Vocabulary(
            weights, spec.vocab_size, spec.hidden_size, "model.embed_tokens", head
        )
        ropes = [layer.attention.rope for layer in spec.layers]
        tables = {r: rope_table(r, max_length, weights.device) if r else None for r in set(ropes)}
        blocks = [Block(weights, spec, i, tables[rope]) for i, rope in enumerate(ropes)]
        self.blocks = nn.ModuleList(blocks)
        self.norm = make_norm(weights, "model.norm", spec.hidden_size, spec.norm)
        self.cache_specs = [block.attention.cache_spec for block in blocks]
        self.weight_bytes = weights.nbytes

    def forward(self, batch: Batch) -> Tensor:
        x = self.vocabulary(batch.ids)
        *blocks, last = self.blocks
        for block in blocks:
            x = block(x, batch, None)
        # Once the last layer has stored their KV, tokens that nobody samples from are done.
        return last(x, batch, batch.keep)

    def logits(self, hidden: Tensor, out: Tensor) -> None:
        self.vocabulary.head(hidden, norm=self.norm, out=out)
