"""Multi-head latent attention (MLA), dense or sparse, with DeepSeek's tensor names."""

from dataclasses import dataclass

from torch import Tensor

from fleetwing.layers.batch import Batch
from fleetwing.layers.fused_linears import FusedLinears, Projection
from fleetwing.layers.latent_cache import LatentCache, LatentCacheSpec
from fleetwing.layers.mixer import Mixer
from fleetwing.layers.norm import make_norm
from fleetwing.layers.sharded_linear import output_linear
from fleetwing.layers.spec import NormSpec, RopeSpec
from fleetwing.layers.weights import Weights
from fleetwing.ops.indexer import KeyNorm, pick_keys
from fleetwing.ops.latent_attention import LatentShape, Rotation, attend_latent
from fleetwing.ops.norm import Norm, rms_norm

PICKS = "picks"  # In `Batch.handed_on`: the last indexer's positions, [tokens, top_k] in int32.


@dataclass(frozen=True)
class IndexerSpec:
    """The small attention that scores the keys for sparse attention."""

    heads: int
    head_dim: int  # RoPE turns as many of the first elements as in the layer's own heads.
    interleaved: bool = False
    eps: float = 1e-6  # Of the LayerNorm on its keys.


@dataclass(frozen=True)
class LatentAttentionSpec:
    """A query or key is `nope_dim` elements without RoPE, and then `rope.dim` with it."""

    heads: int
    q_rank: int | None  # Queries pass through a latent of this size too. None is one q_proj.
    kv_rank: int
    nope_dim: int
    value_dim: int
    rope: RopeSpec
    norm: NormSpec  # Of both latents.
    scale: float
    interleaved: bool = True  # RoPE pairs neighbouring elements, and not the two halves.
    bias: bool = False  # On the projections to the latents, and on o_proj.
    top_k: int = 0  # Sparse attention: a token attends to this many keys.
    indexer: IndexerSpec | None = None  # Without one, a sparse layer reuses the last one's picks.

    @property
    def reuses_picks(self) -> bool:
        return bool(self.top_k) and self.indexer is None


class LatentAttention(Mixer):
    """Under tensor parallelism the heads are split. The latents and the indexer are not."""

    def __init__(
        self, weights: Weights, name: str, hidden: int, spec: LatentAttentionSpec, rope: Tensor
    ) -> None:
        super().__init__()
        self.spec, self.rope, mesh = spec, rope, weights.mesh
        self._make_projections(weights, name, hidden)
        self.kv_norm = make_norm(weights, f"{name}.kv_a_layernorm", spec.kv_rank, spec.norm)
        # Absorbing multiplies by its transpose, head by head, so it is never quantized or packed.
        rows = spec.nope_dim + spec.value_dim
        shard = mesh.shard(0, spec.heads, "attention heads", rows)
        self.up = weights.empty(spec.heads // mesh.size, rows, spec.kv_rank)
        weights.fill_from(f"{name}.kv_b_proj.weight", self.up.flatten(0, 1), shard)
        values = spec.heads * spec.value_dim
        self.out = output_linear(weights, f"{name}.o_proj", values, hidden, spec.bias)

        index_dim = spec.indexer.head_dim if spec.indexer else 0
        self.host_ops = frozenset({"attend_latent"})
        if spec.indexer:
            weight, bias = (
                weights.tensor(f"{name}.indexer.k_norm.{part}", index_dim)
                for part in ("weight", "bias")
            )
            self.index_norm = KeyNorm(weight, bias, spec.indexer.eps)
            self.host_ops |= {"pick_keys"}
        sizes = spec.heads, spec.kv_rank, spec.rope.dim, spec.nope_dim, spec.value_dim, spec.top_k
        whole = LatentCacheSpec(LatentShape(*sizes), index_dim, weights.cache_dtype)
        self.cache_specs = [LatentCache.shard(whole, mesh.size)]

    def _make_projections(self, weights: Weights, name: str, hidden: int) -> None:
        """One GEMM reads the hidden state and another the queries' latent, if formats agree."""
        spec, indexer, size = self.spec, self.spec.indexer, self.spec.nope_dim + self.spec.rope.dim
        by_head = weights.mesh.shard(0, spec.heads, "attention heads", size)
        queries = Projection(f"{name}.q_proj", spec.heads * size, shard=by_head)
        kv = Projection(f"{name}.kv_a_proj_with_mqa", spec.kv_rank + spec.rope.dim, spec.bias)
        self.from_q_latent = None
        if spec.q_rank is None:
            self.from_hidden = FusedLinears(weights, hidden, [queries, kv])
            return
        first = [Projection(f"{name}.q_a_proj", spec.q_rank, spec.bias), kv]
        second = [queries._replace(name=f"{name}.q_b_proj")]
        if indexer:
            first += [
                Projection(f"{name}.indexer.wk", indexer.head_dim),
                # As in a router, a small error here picks another key.
                Projection(f"{name}.indexer.weights_proj", indexer.heads, precision="exact"),
            ]
            second += [Projection(f"{name}.indexer.wq_b", indexer.heads * indexer.head_dim)]
        self.from_hidden = FusedLinears(weights, hidden, first)
        self.q_norm = make_norm(weights, f"{name}.q_a_layernorm", spec.q_rank, spec.norm)
        self.from_q_latent = FusedLinears(weights, spec.q_rank, second)
        # Elsewhere a fused norm rounds differently, so that a token would depend on its batch.
        plain = weights.quantization is None and not weights.enable_lora
        self.fuses_q_norm = plain and weights.device.type != "cpu"

    def forward(self, x: Tensor, norm: Norm | None, batch: Batch, layer: int) -> Tensor:
        """[tokens, hidden] -> [tokens, heads * value_dim]."""
        spec, (cache, view) = self.spec, batch.caches[layer]
        q, kv, *index_inputs = self.from_hidden(x, norm)
        if self.from_q_latent is not None:
            # Several tokens' latents are strided, and the norm spares the GEMM a copy of them.
            fused = len(q) == 1 and self.fuses_q_norm
            normed = (q, self.q_norm) if fused else (rms_norm(q, self.q_norm), None)
            q, *index_q = self.from_q_latent(*normed)
        if spec.indexer:
            rotation = Rotation(self.rope, batch.positions, spec.indexer.interleaved)
            index_k, head_weights = index_inputs
            batch.handed_on[PICKS] = pick_keys(
                index_q[0], index_k, head_weights, cache.index_keys, view, rotation, self.index_norm
            )
        picks = batch.handed_on[PICKS] if spec.top_k else None
        rotation = Rotation(self.rope, batch.positions, spec.interleaved)
        return attend_latent(q, kv, cache, view, rotation, self.kv_norm, self.up, spec.scale, picks)
