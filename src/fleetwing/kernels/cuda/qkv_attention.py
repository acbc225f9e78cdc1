"""The `attend_qkv` op: fused for one token on Hopper, and otherwise RoPE and then attention."""

from torch import Tensor

from fleetwing.kernels.cuda.attention.dispatch import attend, attend_gated, attend_or_sink
from fleetwing.kernels.cuda.attention.one_token_hopper import attend_one_token
from fleetwing.kernels.cuda.device_info import DeviceInfo
from fleetwing.kernels.cuda.rope import prepare_heads
from fleetwing.ops.attention import CacheView
from fleetwing.ops.qkv_attention import AttentionParams, output_gates
from fleetwing.ops.quantized import Rows
from fleetwing.ops.rope import Heads

# Head size -> the most query heads for each KV head that the fused kernel's registers hold.
LARGEST_GROUP = {64: 16, 128: 16, 256: 8}


def attend_qkv(
    gpu: DeviceInfo,
    qkv: Tensor,
    cache: Rows,
    view: CacheView,
    rows: Tensor,
    positions: Tensor,
    params: AttentionParams,
) -> Tensor:
    rope, q_norm, k_norm, kind, scale, softcap, sinks = params
    if len(qkv) == 1 and isinstance(cache, Tensor) and can_fuse(gpu, cache, view, kind):
        return attend_one_token(gpu, qkv, cache, view, positions, params)
    q = prepare_heads(gpu, qkv, cache, view.slots, positions, rope, q_norm, k_norm, kind)
    if sinks is not None:
        return attend_or_sink(gpu, q, cache, view, rows, positions, scale, sinks)
    if kind.gated:
        return attend_gated(gpu, q, cache, view, scale, output_gates(qkv, q))
    return attend(gpu, q, cache, view, scale, softcap)


def can_fuse(gpu: DeviceInfo, cache: Tensor, view: CacheView, kind: Heads) -> bool:
    """Whether `attend_one_token` can run this layer. It sums in another order than `attend`."""
    spec, usual = view.spec, kind == Heads(gated=kind.gated) and cache.itemsize == 2
    fits = spec.heads <= LARGEST_GROUP.get(spec.head_dim, 0) * spec.kv_heads
    return gpu.gluon and not gpu.invariant and view.plain and usual and fits
