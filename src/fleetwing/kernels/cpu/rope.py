"""From a layer's projections to its queries and its cache entries."""

import torch
from torch import Tensor

from fleetwing.kernels.cpu.cache import open_cache
from fleetwing.kernels.cpu.launcher import (
    FLOATS,
    Launcher,
    blocks,
    contiguous,
    indices,
    rows_in_task,
    same_float,
)
from fleetwing.kernels.cpu.norm import fits
from fleetwing.ops.norm import Norm
from fleetwing.ops.op import REFERENCES
from fleetwing.ops.quantized import Rows


def store_kv(cpu: Launcher, k: Tensor, v: Tensor, cache: Rows, slots: Tensor) -> None:
    _, kv_heads, _, dim = cache.shape
    opened, tokens, width = open_cache(cache), slots.shape[0], kv_heads * dim
    if opened is None or not same_float(k, v) or not k.shape == v.shape == (tokens, kv_heads, dim):
        return REFERENCES["store_kv"](k, v, cache, slots)
    kind, parts = opened
    block = rows_in_task(2 * width)
    cpu.launch(
        ("rope.rope_and_store", FLOATS[k.dtype], kind, dim, dim),
        blocks(tokens, block), 2 * k.nbytes,
        None, k.contiguous(), v.contiguous(), None, *parts, indices(slots),
        None, None, None, None, tokens, block, width, 0, kv_heads, False, 0.0, 0.0,
    )  # fmt: skip


def rope_and_store(
    cpu: Launcher,
    qkv: Tensor,
    cache: Rows,
    slots: Tensor,
    positions: Tensor,
    rope: Tensor | None,
    q_norm: Norm | None = None,
    k_norm: Norm | None = None,
) -> Tensor:
    (_, kv_heads, _, dim), (tokens, width) = cache.shape, qkv.shape
    opened = open_cache(cache)
    norms = [q_norm, k_norm] if q_norm is not None and k_norm is not None else []
    if (
        opened is None
        or not same_float(qkv)
        or not all(fits(norm, qkv, dim) for norm in norms)
        or (rope is not None and rope.dtype != torch.float32)
    ):
        return REFERENCES["rope_and_store"](qkv, cache, slots, positions, rope, q_norm, k_norm)
    kind, parts = opened
    heads, rotary_dim = width // dim - 2 * kv_heads, dim if rope is None else rope.shape[1]
    qkv, out, block = (
        qkv.contiguous(),
        cpu.empty(qkv.dtype, tokens, heads, dim),
        rows_in_task(width),
    )
    k, head_bytes = qkv.data_ptr() + out.nbytes // max(tokens, 1), dim * qkv.element_size()
    q_weight, k_weight = [contiguous(norm.weight) for norm in norms] or (None, None)
    eps, offset = norms[0][1:] if norms else (0.0, 0.0)
    cpu.launch(
        ("rope.rope_and_store", FLOATS[qkv.dtype], kind, dim, rotary_dim),
        blocks(tokens, block), 2 * qkv.nbytes,
        qkv, k, k + kv_heads * head_bytes, out, *parts, indices(slots), indices(positions),
        contiguous(rope), q_weight, k_weight,
        tokens, block, width, heads, kv_heads, bool(norms), float(eps), float(offset),
    )  # fmt: skip
    return out
