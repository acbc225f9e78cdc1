"""Our end of Transformers' attention interface."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

from fleetwing.layers.mesh import Indivisible, Mesh, Shard
from fleetwing.models.hf.passes import (
    PAGED,
    WHOLE,
    Link,
    Mask,
    Pass,
    Scoring,
    Unconvertible,
    WholePass,
)
from fleetwing.models.hf.skeleton import HfModel, set_attention, text_configs, text_modules
from fleetwing.ops.rope import store_kv


def attach(model: HfModel) -> Link:
    AttentionInterface.register(PAGED, _attention)
    AttentionInterface.register(WHOLE, _attention)
    AttentionMaskInterface.register(WHOLE, _mask)
    link = Link(text_configs(model))
    for module in text_modules(model).values():
        module.__dict__["fleetwing_link"] = link
    return link


def run(model: HfModel, link: Link, current: Pass, ids: Tensor, **inputs: Any) -> Any:
    set_attention(link.configs, current.attention)
    link.current = current
    try:
        return model(input_ids=ids[None], use_cache=False, **inputs)
    finally:
        link.current = None


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """[1, heads, tokens, head_dim] -> [1, tokens, heads, the values' head_dim]."""
    link = module.__dict__["fleetwing_link"]
    current = link.current
    if len(query) != 1 or not query.shape[2] == key.shape[2] == current.tokens:
        raise Unconvertible("it attends to something other than its tokens")
    if isinstance(current, WholePass):
        current.extras |= {name for name, other in others.items() if isinstance(other, Tensor)}
    scale = query.shape[-1] ** -0.5 if scaling is None else float(scaling)
    heads, kv_heads = _own_heads(link.mesh, query.shape[1], key.shape[1])
    if heads and kv_heads:
        query, key, value = heads.of(query[0]), kv_heads.of(key[0]), kv_heads.of(value[0])
        query, key, value = query[None], key[None], value[None]
        s_aux = None if s_aux is None else heads.of(s_aux.flatten())
    scoring = Scoring(scale, softcap or 0.0, s_aux)
    width = max(key.shape[-1], value.shape[-1])  # Our cache has one width for both.
    q, k, v = (_by_token(x, width) for x in (query, key, value))
    cache, slots = current.cache(k.shape[1], width, v.dtype)
    store_kv(k.to(v.dtype), v, cache, slots)
    out = current.attend(q.to(v.dtype).contiguous(), cache, attention_mask, scoring)
    if heads:
        out = torch.cat(link.mesh.peers.gather(out), dim=1)
    return out[None, :, :, : value.shape[-1]].contiguous(), None


def _own_heads(mesh: Mesh, heads: int, kv_heads: int) -> tuple[Shard | None, Shard | None]:
    """The model's own code has computed every head. Each rank caches and attends for its share."""
    try:
        return mesh.shard(0, heads, "attention heads"), mesh.kv_shard(kv_heads)
    except Indivisible:  # A layer that differs from what the config states.
        return None, None


def _by_token(x: Tensor, width: int) -> Tensor:
    x = x[0].transpose(0, 1)
    if x.shape[-1] < width:
        x = F.pad(x, (0, width - x.shape[-1]))
    return x if x.stride(-1) == 1 else x.contiguous()


def _mask(mask_function: Callable[..., Tensor], **options: Any) -> Mask:
    options |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    visible = sdpa_mask(mask_function=mask_function, **options)[0, 0]
    return Mask(visible, mask_function, options.get("local_size"))
