"""Self-attention."""

import torch
from torch import Tensor, nn

from fleetwing.core.cache import CacheSpec
from fleetwing.layers.batch import Batch
from fleetwing.layers.linear import Linear
from fleetwing.layers.norm import make_norm
from fleetwing.layers.sharded_linear import output_linear
from fleetwing.layers.spec import AttentionSpec
from fleetwing.layers.weights import Weights
from fleetwing.ops.attention import attend, attend_gated
from fleetwing.ops.images import attend_both_ways
from fleetwing.ops.norm import Norm
from fleetwing.ops.rope import Heads, prepare_heads, rope_and_store
from fleetwing.ops.sink_attention import attend_or_sink


def kind_of_heads(spec: AttentionSpec) -> Heads:
    stored = 0 if spec.kv_from is not None else 1 if spec.keys_as_values else 2
    spread = spec.rope is not None and spec.rope.kind == "proportional"
    return Heads(spec.gated, stored, spec.value_norm, spread)


def qkv_linear(
    weights: Weights, name: str, hidden: int, spec: AttentionSpec
) -> tuple[Linear, int, int]:
    """The projections, and how many query heads and key-value heads this rank has."""
    mesh, size = weights.mesh, spec.head_dim
    q, q_size = f"{name}.q_proj", 2 * size if spec.gated else size
    others = [f"{name}.{part}_proj" for part in "kv"[: kind_of_heads(spec).stored]]
    parts = {q: spec.heads * q_size} | dict.fromkeys(others, spec.kv_heads * size)
    shards = {q: mesh.shard(0, spec.heads, "attention heads", q_size)}
    shards |= dict.fromkeys(others, mesh.kv_shard(spec.kv_heads, size))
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
        self.rope, self.kind = rope, kind_of_heads(spec)
        self.q_norm = self.k_norm = self.sinks = None
        if norm := spec.head_norm:
            self.q_norm = self.k_norm = make_norm(weights, f"{name}.q_norm", spec.head_dim, norm)
            if self.kind.stored:
                self.k_norm = make_norm(weights, f"{name}.k_norm", spec.head_dim, norm)
        if spec.sinks:
            self.sinks = weights.empty(heads, dtype=torch.float32)
            own = weights.mesh.shard(0, spec.heads, "attention heads")
            weights.fill_from(f"{name}.sinks", self.sinks, own)
        self.scale = spec.scale or spec.head_dim**-0.5
        self.softcap = spec.softcap
        dtype = str(weights.dtype).removeprefix("torch.")
        self.cache_spec = CacheSpec(heads, kv_heads, spec.head_dim, dtype, spec.window)

    def forward(self, x: Tensor, norm: Norm | None, batch: Batch, layer: int) -> Tensor:
        cache, view = batch.caches[layer]
        qkv = self.qkv(x, norm=norm)
        rope = self.rope if batch.rope is None else batch.rope
        given = qkv, cache, view.slots, batch.positions, rope, self.q_norm, self.k_norm
        q = rope_and_store(*given) if self.kind == Heads() else prepare_heads(*given, self.kind)
        if self.sinks is not None:
            out = attend_or_sink(
                q, cache, view, batch.rows, batch.positions, self.scale, self.sinks
            )
        elif self.kind.gated:
            gate = qkv.unflatten(1, (-1, q.shape[2]))[:, 1 : 2 * q.shape[1] : 2]
            out = attend_gated(q, cache, view, self.scale, gate)
        else:
            out = attend(q, cache, view, self.scale, self.softcap)
            if batch.images:
                attend_both_ways(out, q, cache, view, batch.images, self.scale, self.softcap)
        return out.flatten(1)
