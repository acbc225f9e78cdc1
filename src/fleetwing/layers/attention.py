"""Self-attention."""

import torch
from torch import Tensor

from fleetwing.core.cache import CacheSpec
from fleetwing.layers.batch import Batch
from fleetwing.layers.caches import KVCache
from fleetwing.layers.chunked_cache import ChunkedCacheSpec
from fleetwing.layers.linear import Linear
from fleetwing.layers.mixer import Mixer
from fleetwing.layers.norm import make_norm
from fleetwing.layers.qk_norm import NormAcrossHeads
from fleetwing.layers.quant.prequantized import take_shard
from fleetwing.layers.sharded_linear import output_linear
from fleetwing.layers.spec import AttentionSpec
from fleetwing.layers.weights import Weights
from fleetwing.ops.calibrated_kv import prepare_heads_calibrated
from fleetwing.ops.heads import tune_temperature
from fleetwing.ops.images import attend_both_ways
from fleetwing.ops.norm import Norm
from fleetwing.ops.qkv_attention import (
    AttentionParams,
    attend_qkv,
    attend_queries,
    prepare_queries,
)
from fleetwing.ops.quantized import dense
from fleetwing.ops.rope import Heads


def head_layout(spec: AttentionSpec) -> Heads:
    """Describe how the QKV projection's output is laid out and post-processed."""
    stored = 0 if spec.kv_from is not None else 1 if spec.keys_as_values else 2
    spread = spec.rope is not None and spec.rope.kind == "proportional"
    return Heads(spec.gated, stored, spec.value_norm, spread)


def qkv_linear(
    weights: Weights, name: str, hidden: int, spec: AttentionSpec
) -> tuple[Linear, int, int]:
    """Build the fused QKV projection. Also returns this rank's query and KV head counts."""
    mesh, size = weights.mesh, spec.head_dim
    q, q_size = f"{name}.q_proj", 2 * size if spec.gated else size
    kv_names = [f"{name}.{part}_proj" for part in "kv"[: head_layout(spec).stored]]
    parts = {q: spec.heads * q_size} | dict.fromkeys(kv_names, spec.kv_heads * size)
    shards = {q: mesh.shard(0, spec.heads, "attention heads", q_size)}
    shards |= dict.fromkeys(kv_names, mesh.kv_shard(spec.kv_heads, size))
    qkv = Linear(weights, hidden, parts, spec.qkv_bias, shards=shards)
    local = _cache_spec(weights, spec)
    return qkv, local.heads, local.kv_heads


def _cache_spec(weights: Weights, spec: AttentionSpec) -> CacheSpec:
    """This rank's part of the layer's KV cache."""
    sizes = spec.heads, spec.kv_heads, spec.head_dim, weights.cache_dtype
    whole = ChunkedCacheSpec(*sizes, spec.chunk) if spec.chunk else CacheSpec(*sizes, spec.window)
    return KVCache.shard(whole, weights.mesh.size)


class Attention(Mixer):
    """Attention over the paged KV cache."""

    def __init__(
        self, weights: Weights, name: str, hidden: int, spec: AttentionSpec, rope: Tensor | None
    ) -> None:
        super().__init__()
        self.qkv, heads, _ = qkv_linear(weights, name, hidden, spec)
        q_size = spec.heads * spec.head_dim
        self.out = output_linear(weights, f"{name}.o_proj", q_size, hidden, spec.out_bias)
        self.rope, self.kind = rope, head_layout(spec)
        self.q_norm = self.k_norm = self.sinks = None
        if norm := spec.head_norm:
            self.q_norm = self.k_norm = make_norm(weights, f"{name}.q_norm", spec.head_dim, norm)
            if self.kind.stored:
                self.k_norm = make_norm(weights, f"{name}.k_norm", spec.head_dim, norm)
        across, self.temperature = spec.norm_across_heads, spec.temperature
        self.qk_norm = NormAcrossHeads(weights, name, spec, across) if across else None
        if spec.sinks:
            self.sinks = weights.empty(heads, dtype=torch.float32)
            shard = weights.mesh.shard(0, spec.heads, "attention heads")
            weights.fill_from(f"{name}.sinks", self.sinks, shard)
            self.host_ops = frozenset({"attend_or_sink"})
        self.scale = spec.scale or spec.head_dim**-0.5
        self.softcap = spec.softcap
        cache_spec = _cache_spec(weights, spec)
        self.cache_specs = [cache_spec] if spec.kv_from is None else []
        self.kv_scales = None
        if (scales := weights.kv_scales.get(name)) is not None:
            kv_shard = weights.mesh.kv_shard(spec.kv_heads)
            self.kv_scales = weights.empty(cache_spec.kv_heads, 2, dtype=torch.float32)
            self.kv_scales.copy_(dense(take_shard(kv_shard, scales)) if kv_shard else scales)

    def forward(self, x: Tensor, norm: Norm | None, batch: Batch, layer: int) -> Tensor:
        """[tokens, hidden] -> [tokens, heads * head_dim]. `layer` indexes `batch.caches`."""
        return self.attend(self.qkv(x, norm=norm), batch, layer)

    def attend(self, qkv: Tensor, batch: Batch, layer: int) -> Tensor:
        """All that follows the QKV projection."""
        cache, view = batch.caches[layer]
        if self.qk_norm is not None:
            self.qk_norm(qkv)
        rope = self.rope if batch.rope is None else batch.rope
        norms = self.q_norm, self.k_norm
        params = AttentionParams(rope, *norms, self.kind, self.scale, self.softcap, self.sinks)
        args = qkv, cache, view, batch.rows, batch.positions, params
        if self.kv_scales is None and not self.temperature and not batch.images:
            return attend_qkv(*args).flatten(1)

        if self.kv_scales is None:
            q = prepare_queries(qkv, cache, view, batch.positions, params)
        else:
            q = prepare_heads_calibrated(
                qkv, cache, view.slots, batch.positions, rope, *norms, self.kind, self.kv_scales
            )
        if self.temperature:
            q = tune_temperature(q, batch.positions, self.temperature)
        out = attend_queries(q, *args)
        if batch.images and self.sinks is None and not self.kind.gated:
            attend_both_ways(out, q, cache, view, batch.images, self.scale, self.softcap)
        return out.flatten(1)
