"""The KV cache: where it lives, and how kernels find their way in it."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from fleetwing.core.cache import CacheSpec
from fleetwing.kernels.cpu.launcher import FLOATS, Launcher
from fleetwing.ops.op import REFERENCES
from fleetwing.ops.quantized import Rows

MAX_HEAD_DIM = 512  # Kernels keep blocks of heads on the stack.


class Parts(NamedTuple):
    """A key's place is slot * slot_stride + head * head_stride, and its value's is the next."""

    values: Tensor
    scales: Tensor | None
    slot_stride: int
    head_stride: int


def empty_cache(
    cpu: Launcher, spec: CacheSpec, slots: int, dtype: torch.dtype, device: torch.device
) -> Rows:
    """Head by head in memory, so that attention reads a run of slots as one stream."""

    def allocate(like: Tensor) -> Tensor:
        return cpu.arena.empty(like.dtype, spec.kv_heads, slots, *like.shape[2:]).transpose(0, 1)

    outline = REFERENCES["empty_cache"](spec, slots, dtype, torch.device("meta"))
    if device.type == "meta":
        return outline
    if isinstance(outline, Tensor):
        return allocate(outline)
    return replace(outline, values=allocate(outline.values), scales=allocate(outline.scales))


def open_cache(cache: Rows) -> tuple[str, Parts] | None:
    """What the cache holds, and its parts. None if the kernels cannot use it."""
    dim = cache.shape[-1]
    if isinstance(cache, Tensor):
        kind, values, scales = FLOATS.get(cache.dtype), cache, None
    elif cache.zeros is None and cache.group == dim:
        kind, values, scales = cache.format, cache.values, cache.scales
    else:
        return None
    slot, head, side, number = values.stride()
    if (
        kind is None
        or dim > MAX_HEAD_DIM
        or (side, number, slot % dim, head % dim) != (dim, 1, 0, 0)
    ):
        return None
    if scales is not None and scales.stride()[:3] != (slot // dim, head // dim, 1):
        return None
    return kind, Parts(values, scales, slot // dim, head // dim)
