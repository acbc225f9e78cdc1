"""Self-attention."""

from torch import Tensor, nn

from fleetwing.core.cache import CacheSpec
from fleetwing.layers.batch import Batch
from fleetwing.layers.linear import Linear
from fleetwing.layers.norm import make_norm
from fleetwing.layers.sharded_linear import output_linear
from fleetwing.layers.spec import AttentionSpec
from fleetwing.layers.weights import Weights
from fleetwing.ops.attention import attend
from fleetwing.ops.norm import Norm
from fleetwing.ops.rope import rope_and_store


def qkv_linear(
    weights: Weights, name: str, hidden: int, spec: AttentionSpec
) -> tuple[Linear, int, int]:
    """The three projections, and how many query heads and key-value heads this rank has."""
    mesh, size = weights.mesh, spec.head_dim
    q, k, v = (f"{name}.{part}_proj" for part in "qkv")
    parts = {q: spec.heads * size, k: spec.kv_heads * size, v: spec.kv_heads * size}
    shards = {q: mesh.shard(0, spec.heads, "attention heads", size)}
    shards[k] = shards[v] = mesh.kv_shard(spec.kv_heads, size)
    qkv = Linear(weights, hidden, parts, spec.qkv_bias, shards=shards)
    return qkv, spec.heads // mesh.size, max(spec.kv_heads // mesh.size, 1)


class Attention(nn.Module):
    """The caller applies `out`, so that it can first drop the tokens that it has no use for."""

    def __init__(
        self, weights: Weights, name: str, hidden: int, spec: AttentionSpec, rope: Tensor | None
    ) -> None:
        super().__init__()
        self.qkv, heads, kv_heads = qkv_linear(weights, name, hidden, spec)
        q_size = spec.heads * spec.head_dim
        self.out = output_linear(weights, f"{name}.o_proj", q_size, hidden, spec.out_bias)
        self.head_norms = [
            make_norm(weights, f"{name}.{norm}", spec.head_dim, spec.head_norm)
            for norm in ("q_norm", "k_norm")
            if spec.head_norm
        ]
        self.rope = rope
        self.scale = spec.scale or spec.head_dim**-0.5
        self.softcap = spec.softcap
        dtype = str(weights.dtype).removeprefix("torch.")
        self.cache_spec = CacheSpec(heads, kv_heads, spec.head_dim, dtype, spec.window)

    def forward(self, x: Tensor, norm: Norm | None, batch: Batch, layer: int) -> Tensor:
        cache, view = batch.caches[layer]
        qkv = self.qkv(x, norm=norm)
        q = rope_and_store(qkv, cache, view.slots, batch.positions, self.rope, *self.head_norms)
        return attend(q, cache, view, self.scale, self.softcap).flatten(1)
