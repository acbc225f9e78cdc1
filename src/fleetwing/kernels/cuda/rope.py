"""QK-norm, RoPE and the KV cache write, fused into one kernel after the QKV projection."""

import triton
import triton.language as tl
from torch import Tensor

from fleetwing.kernels.cuda.attention.tile_sizes import fills_gpu
from fleetwing.kernels.cuda.device_info import DeviceInfo, ceil_div, power_of_two, wait_for_inputs
from fleetwing.kernels.cuda.quant.formats import (
    largest_magnitudes,
    quantize_rows,
    round_to_codes,
    scales_for,
    unpack,
)
from fleetwing.ops.norm import Norm
from fleetwing.ops.quantized import Rows
from fleetwing.ops.rope import Heads


@triton.jit
def _norm_scale(
    q_weight: tl.tensor | None,
    k_weight: tl.tensor | None,
    is_q: tl.tensor,
    i: tl.tensor,
    mask: tl.tensor,
    OFFSET: tl.constexpr,
) -> tl.tensor:
    """The norm's gain at columns `i`: from `q_weight` for query heads, else from `k_weight`."""
    scale = 1.0
    if q_weight is not None:
        weight = tl.where(is_q, tl.load(q_weight + i, mask), tl.load(k_weight + i, mask))
        scale = weight.to(tl.float32) + OFFSET
    return scale


@triton.jit
def _encode(
    x: tl.tensor, scales: tl.tensor, CALIBRATED: tl.constexpr, dtype: tl.constexpr
) -> tl.tensor:
    """x / scales as 8-bit codes. Calibrated scales may be too small, so those codes saturate."""
    if CALIBRATED:
        x = tl.minimum(tl.maximum(tl.div_rn(x, scales), -448.0), 448.0)
    else:
        x *= 1 / scales
    return round_to_codes(x, dtype)


@triton.jit
def _rope_and_store(
    qkv: tl.tensor,
    q: tl.tensor,
    cache: tl.tensor,
    cache_scales: tl.tensor | None,
    calibrated: tl.tensor | None,
    slots: tl.tensor,
    positions: tl.tensor,
    rope: tl.tensor | None,
    q_weight: tl.tensor | None,
    k_weight: tl.tensor | None,
    EPS: tl.constexpr,
    OFFSET: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    GATED: tl.constexpr,
    STORED: tl.constexpr,
    VALUE_NORM: tl.constexpr,
    ROTARY_PAIRS: tl.constexpr,
    HALF: tl.constexpr,
    PADDED_HALF: tl.constexpr,
    PADDED_REST: tl.constexpr,
    ROWS: tl.constexpr,
    EARLY: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Normalize and rotate ROWS heads of one token. Queries go to `q`, keys and values to `cache`.

    `qkv` is [tokens, heads * DIM]: the queries (with GATED, each followed by its gate), then keys
    and values. STORED is 2 for both, 1 where the keys serve as values too, and 0 for neither. `q`
    is [tokens, HEADS, DIM], `cache` is [slots, KV_HEADS, 2, DIM], and `rope` is
    [positions, cos | sin]. An 8-bit cache has `cache_scales`, which are computed here or copied
    from `calibrated`, [KV_HEADS, 2].

    A head is two halves of HALF elements and an unrotated rest, which may be empty. Element i of
    the first half rotates with element i of the second, for i below ROTARY_PAIRS.
    """
    ALL: tl.constexpr = HEADS + (2 * KV_HEADS if STORED else 0)
    GIVEN: tl.constexpr = (1 + GATED) * HEADS + STORED * KV_HEADS
    BLOCKS: tl.constexpr = (ALL + ROWS - 1) // ROWS
    token = (tl.program_id(0) // BLOCKS).to(tl.int64)
    head = tl.program_id(0) % BLOCKS * ROWS + tl.arange(0, ROWS)[:, None]
    is_q, is_v = head < HEADS, head >= HEADS + KV_HEADS
    i, j = tl.arange(0, PADDED_HALF)[None, :], 2 * HALF + tl.arange(0, PADDED_REST)[None, :]
    in_half, in_rest = (head < ALL) & (i < HALF), (head < ALL) & (j < DIM)
    a_scale = _norm_scale(q_weight, k_weight, is_q, i, in_half, OFFSET)
    b_scale = _norm_scale(q_weight, k_weight, is_q, HALF + i, in_half, OFFSET)
    if 2 * HALF < DIM:
        rest_scale = _norm_scale(q_weight, k_weight, is_q, j, in_rest, OFFSET)
    # Only `qkv` comes from the previous kernel, so everything else is loaded before the wait.
    slot = tl.load(slots + token).to(tl.int64)
    entry = tl.where(is_v, 2 * (head - HEADS - KV_HEADS) + 1, 2 * (head - HEADS))
    is_kv = ~is_q & (head < ALL)
    if calibrated is not None:
        scales = tl.load(calibrated + entry, is_kv, 1.0)
    if rope is not None:
        angles = rope + tl.load(positions + token).to(tl.int64) * (2 * ROTARY_PAIRS) + i + 0 * head
        cos, sin = (
            tl.load(angles, i < ROTARY_PAIRS, 1.0),
            tl.load(angles + ROTARY_PAIRS, i < ROTARY_PAIRS, 0.0),
        )
    wait_for_inputs(PDL, EARLY)

    given = head + GATED * tl.minimum(head, HEADS)
    if STORED == 1:
        given -= tl.where(is_v, KV_HEADS, 0)
    source = qkv + (token * GIVEN + given) * DIM
    a = tl.load(source + i, in_half, 0.0).to(tl.float32)
    b = tl.load(source + HALF + i, in_half, 0.0).to(tl.float32)
    if 2 * HALF < DIM:
        rest = tl.load(source + j, in_rest, 0.0).to(tl.float32)
    if EPS is not None:
        squares = tl.sum(a * a + b * b, 1, keep_dims=True)
        if 2 * HALF < DIM:
            squares += tl.sum(rest * rest, 1, keep_dims=True)
        inverse = tl.rsqrt(squares / DIM + EPS)
        for_v = inverse if VALUE_NORM else 1.0
        a *= tl.where(is_v, for_v, inverse * a_scale)
        b *= tl.where(is_v, for_v, inverse * b_scale)
        if 2 * HALF < DIM:
            rest *= tl.where(is_v, for_v, inverse * rest_scale)
    if rope is not None:
        a, b = tl.where(is_v, a, a * cos - b * sin), tl.where(is_v, b, b * cos + a * sin)

    to_q = q + (token * HEADS + head) * DIM
    to_cache = cache + (slot * 2 * KV_HEADS + entry) * DIM
    target = tl.where(is_q, to_q, to_cache) if cache_scales is None else to_q
    unquantized = (head < ALL) if cache_scales is None else is_q
    tl.store(target + i, a, in_half & unquantized)
    tl.store(target + HALF + i, b, in_half & unquantized)
    if 2 * HALF < DIM:
        tl.store(target + j, rest, in_rest & unquantized)
    if cache_scales is not None and tl.program_id(0) % BLOCKS >= HEADS // ROWS:
        dtype: tl.constexpr = q.dtype.element_ty
        codes: tl.constexpr = cache.dtype.element_ty
        CALIBRATED: tl.constexpr = calibrated is not None
        a, b = a.to(dtype).to(tl.float32), b.to(dtype).to(tl.float32)
        largest = tl.maximum(largest_magnitudes(a), largest_magnitudes(b), tl.PropagateNan.ALL)
        if 2 * HALF < DIM:
            rest = rest.to(dtype).to(tl.float32)
            largest = tl.maximum(largest, largest_magnitudes(rest), tl.PropagateNan.ALL)
        own = scales + largest * 0 if CALIBRATED else scales_for(largest, codes)
        tl.store(cache_scales + slot * 2 * KV_HEADS + entry, own, is_kv)
        tl.store(to_cache + i, _encode(a, own, CALIBRATED, codes), in_half & is_kv)
        tl.store(to_cache + HALF + i, _encode(b, own, CALIBRATED, codes), in_half & is_kv)
        if 2 * HALF < DIM:
            tl.store(to_cache + j, _encode(rest, own, CALIBRATED, codes), in_rest & is_kv)


@triton.jit
def _store_kv(
    k: tl.tensor,
    v: tl.tensor,
    cache: tl.tensor,
    scales: tl.tensor | None,
    slots: tl.tensor,
    k_token: int,
    k_head: int,
    v_token: int,
    v_head: int,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Write ROWS heads of one token's `k` and `v` to its cache slot, quantized if there are scales.

    `k_token`, `k_head`, `v_token` and `v_head` are strides, in elements.
    """
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    i = tl.arange(0, BLOCK)[None, :]
    mask = (head < KV_HEADS) & (i < DIM)
    wait_for_inputs(PDL)
    entry = 2 * (tl.load(slots + token).to(tl.int64) * KV_HEADS + head)
    keys = tl.load(k + token * k_token + head * k_head + i, mask, 0.0)
    values = tl.load(v + token * v_token + head * v_head + i, mask, 0.0)
    if scales is not None:
        keys, key_scales = quantize_rows(keys.to(tl.float32), cache.dtype.element_ty)
        values, value_scales = quantize_rows(values.to(tl.float32), cache.dtype.element_ty)
        tl.store(scales + entry, key_scales, head < KV_HEADS)
        tl.store(scales + entry + 1, value_scales, head < KV_HEADS)
    tl.store(cache + entry * DIM + i, keys, mask)
    tl.store(cache + (entry + 1) * DIM + i, values, mask)


def rope_and_store(
    gpu: DeviceInfo,
    qkv: Tensor,
    cache: Rows,
    slots: Tensor,
    positions: Tensor,
    rope: Tensor | None,
    q_norm: Norm | None = None,
    k_norm: Norm | None = None,
) -> Tensor:
    return prepare_heads(gpu, qkv, cache, slots, positions, rope, q_norm, k_norm, Heads())


def prepare_heads(
    gpu: DeviceInfo,
    qkv: Tensor,
    cache: Rows,
    slots: Tensor,
    positions: Tensor,
    rope: Tensor | None,
    q_norm: Norm | None,
    k_norm: Norm | None,
    kind: Heads,
) -> Tensor:
    return prepare_heads_calibrated(
        gpu, qkv, cache, slots, positions, rope, q_norm, k_norm, kind, None
    )


def prepare_heads_calibrated(
    gpu: DeviceInfo,
    qkv: Tensor,
    cache: Rows,
    slots: Tensor,
    positions: Tensor,
    rope: Tensor | None,
    q_norm: Norm | None,
    k_norm: Norm | None,
    kind: Heads,
    scales: Tensor | None,
) -> Tensor:
    count, (_, kv_heads, _, dim) = len(qkv), cache.shape
    heads = (qkv.shape[1] // dim - kind.stored * kv_heads) // (1 + kind.gated)
    all_heads = heads + (2 * kv_heads if kind.stored else 0)
    q = qkv.new_empty(count, heads, dim)
    rotary_pairs = (dim if rope is None else rope.shape[1]) // 2
    half = dim // 2 if kind.spread else rotary_pairs
    rows = max(2048 // power_of_two(dim), 1)
    k_norm = k_norm if kind.stored else q_norm
    norms = (q_norm.weight, *k_norm) if q_norm and k_norm else (None,) * 4
    calibrated = None if scales is None else scales.contiguous()
    # An early launch lets attention prefetch its first keys. With few rows or small heads, though,
    # attention does not fill the GPU, and its programs would crowd onto the SMs that are idle.
    early = fills_gpu(count, kv_heads) and dim > 64
    gpu.launch(
        _rope_and_store,
        (count * ceil_div(all_heads, rows),),
        *(qkv.contiguous(), q, *unpack(gpu, cache)[:2], calibrated, slots),
        *(positions, rope, *norms, heads, kv_heads, dim),
        *(int(kind.gated), kind.stored, kind.value_norm, rotary_pairs),
        *(half, power_of_two(half), power_of_two(max(dim - 2 * half, 1)), rows),
        early,
    )
    return q


def store_kv(gpu: DeviceInfo, k: Tensor, v: Tensor, cache: Rows, slots: Tensor) -> None:
    k, v = (t if t.stride(2) == 1 else t.contiguous() for t in (k, v))
    count, kv_heads, dim = k.shape
    rows = max(1024 // power_of_two(dim), 1)
    gpu.launch(
        _store_kv,
        (count, ceil_div(kv_heads, rows)),
        *(k, v, *unpack(gpu, cache)[:2], slots, *k.stride()[:2], *v.stride()[:2]),
        *(kv_heads, dim, rows, power_of_two(dim)),
    )
