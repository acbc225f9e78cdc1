"""From a layer's projections to its queries and its cache entries."""

import torch
from torch import Tensor

from fleetwing.ops.norm import Norm, rms_norm
from fleetwing.ops.op import op
from fleetwing.ops.quantized import Rows


@op
def store_kv(k: Tensor, v: Tensor, cache: Rows, slots: Tensor) -> None:
    """Write keys and values, each [tokens, kv_heads, head_dim], to their slots."""
    cache[slots] = torch.stack([k, v], dim=2)


@op
def rope_and_store(
    qkv: Tensor,
    cache: Rows,
    slots: Tensor,
    positions: Tensor,
    rope: Tensor | None,
    q_norm: Norm | None = None,
    k_norm: Norm | None = None,
) -> Tensor:
    """Normalize and rotate each head, store keys and values, and return the queries.

    `qkv` is [tokens, (heads + 2 * kv_heads) * head_dim]. `rope` is [positions, rotary_dim] in
    float32: cosines, then sines. It turns the first `rotary_dim` values of a head, half against
    half. The two norms come together, and differ only in their weights.
    """
    _, kv_heads, _, head_dim = cache.shape
    heads = qkv.shape[1] // head_dim - 2 * kv_heads
    q, k, v = qkv.unflatten(1, (-1, head_dim)).split([heads, kv_heads, kv_heads], dim=1)
    if q_norm is not None and k_norm is not None:
        q, k = rms_norm(q, q_norm), rms_norm(k, k_norm)
    if rope is not None:
        cos, sin = rope[positions, None].chunk(2, dim=-1)
        q, k = _rotate(q, cos, sin), _rotate(k, cos, sin)
    store_kv(k, v, cache, slots)
    return q.contiguous()


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half = cos.shape[-1]
    a, b, rest = x.float().split([half, half, x.shape[-1] - 2 * half], dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=-1).to(x.dtype)
