"""Loading, dequantizing and quantizing the int8, fp8 and int4 formats of ops/quantized.py.

A kernel takes a matrix as four arguments: values, scales, zeros and GROUP, the inputs for each
scale. Unquantized matrices have no scales, only int4 has zero points, and GROUP is 0 where one
scale serves a whole row. A *code* is a stored value, before its zero point and scale apply.
The formats of packed.py come as a `PackedWeight` in place of the values, and a GROUP of None.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fleetwing.kernels.cuda.device_info import DeviceInfo
from fleetwing.kernels.cuda.quant.codes import MAGIC, magic_float, widen
from fleetwing.kernels.cuda.quant.packed import PackedWeight, is_packed, packed_arguments
from fleetwing.ops import quantized
from fleetwing.ops.quantized import Rows

SMALLEST_SCALE = tl.constexpr(quantized.SMALLEST_SCALE)


def unpack(
    gpu: DeviceInfo, rows: Rows
) -> tuple[Tensor | PackedWeight, Tensor | None, Tensor | None, int | None]:
    """A matrix as a kernel's four arguments: values, scales, zeros and GROUP."""
    if isinstance(rows, Tensor):
        return rows, None, None, 0
    if is_packed(rows):
        return packed_arguments(gpu, rows)
    values = rows.values
    if values.dtype == torch.float8_e4m3fn and not gpu.hopper:
        values = values.view(torch.uint8)  # Ampere has no fp8, so `widen` converts the bits.
    whole_rows = rows.scales.shape[-1] == 1 and rows.zeros is None
    assert whole_rows or rows.group.bit_count() == 1
    return values, rows.scales, rows.zeros, 0 if whole_rows else rows.group


@triton.jit
def largest_magnitudes(x: tl.tensor) -> tl.tensor:
    """Each float32 row's largest magnitude, [rows, 1]. It is NaN if any is."""
    # As integers, magnitudes keep their order, with NaN above all.
    magnitudes = x.to(tl.int32, bitcast=True) & 0x7FFFFFFF
    return tl.max(magnitudes, 1, keep_dims=True).to(tl.float32, bitcast=True)


@triton.jit
def scales_for(largest: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The scales that make `largest` the largest 8-bit code, or NaN where it is not finite."""
    scales = largest / (127.0 if dtype == tl.int8 else 448.0) + largest * 0
    return tl.where(scales < SMALLEST_SCALE, SMALLEST_SCALE, scales)


@triton.jit
def round_to_codes(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Round float32 numbers within the range of an 8-bit format. uint8 stands for fp8's bits."""
    if dtype == tl.int8:
        codes = (x + 1.5 * MAGIC).to(tl.int32, bitcast=True).to(tl.int8)
    elif dtype == tl.uint8:
        # Adding 1.5 * 2 ** (exponent + 20) leaves 3 bits of mantissa. E4M3's least exponent is -6.
        exponent = tl.maximum(x.to(tl.int32, bitcast=True) >> 23 & 0xFF, 127 - 6)
        magic = ((exponent + 20) << 23 | 0x400000).to(tl.float32, bitcast=True)
        # float16's exponent bias is 8 more than E4M3's, and its mantissa is 7 bits longer.
        half = (((x + magic) - magic) * (1 / 256)).to(tl.float16)
        bits = half.to(tl.uint16, bitcast=True).to(tl.int32)
        codes = (bits >> 7 & 0x7F | bits >> 8 & 0x80).to(tl.uint8)
    else:
        codes = x.to(dtype)
    return codes


@triton.jit
def quantize_rows(x: tl.tensor, dtype: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Float32 rows -> 8-bit codes and [rows, 1] scales. A non-finite row gets a NaN scale."""
    scales = scales_for(largest_magnitudes(x), dtype)
    return round_to_codes(x * (1 / scales), dtype), scales


@triton.jit
def _load_rows(
    start: tl.tensor,
    rows: tl.tensor,
    first: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    STREAM: tl.constexpr,
) -> tl.tensor:
    POLICY: tl.constexpr = "evict_first" if STREAM else ""
    i = first + tl.arange(0, BLOCK)[None, :]
    if SIZE % BLOCK == 0:
        block = tl.load(start + rows[:, None] * SIZE + i, eviction_policy=POLICY)
    else:
        block = tl.load(start + rows[:, None] * SIZE + i, i < SIZE, 0.0, eviction_policy=POLICY)
    return block


@triton.jit
def _gather(start: tl.tensor, rows: tl.tensor, columns: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Gather [rows, columns]. It loads the transpose, so that threads spread over the columns."""
    return tl.load(start + rows[None, :] * SIZE + columns[:, None], eviction_policy="evict_first").T


@triton.jit
def _load_eights(
    values: tl.tensor, rows: tl.tensor, eights: tl.tensor, INPUTS: tl.constexpr, PACK: tl.constexpr
) -> tl.tensor:
    """Load each 8 codes as one word. Otherwise the compiler would give each thread 16 bytes."""
    words = values.to(tl.pointer_type(tl.int64 if PACK == 1 else tl.int32))
    x = _gather(words, rows, eights, INPUTS // 8)
    if PACK == 1:
        x = tl.interleave(x.to(tl.int32), (x >> 32).to(tl.int32))
    x = tl.interleave(x, x >> 16)
    return tl.interleave(x, x >> 8).to(tl.uint8).to(values.dtype.element_ty, bitcast=True)


@triton.jit
def load_weights(
    values: tl.tensor,
    scales: tl.tensor | None,
    zeros: tl.tensor | None,
    GROUP: tl.constexpr,
    rows: tl.tensor,
    first: tl.tensor,
    INPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
    STREAM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Load BLOCK inputs of each row as (codes, group scales, zero points), for `dequantize`.

    `first` is a multiple of BLOCK. STREAM loads with evict_first, and gives each thread 8 adjacent
    inputs in every format. Values beyond the end of a row are finite but arbitrary.
    """
    PACK: tl.constexpr = 1 if zeros is None else 2
    # Placeholders, since a Triton tuple cannot hold None.
    group_scales, zero_points = tl.zeros((1,), tl.float32), tl.zeros((1,), tl.float32)
    if STREAM and scales is not None and INPUTS % 8 == 0 and GROUP % 8 == 0:
        eights = tl.minimum(first // 8 + tl.arange(0, BLOCK // 8), INPUTS // 8 - 1)
        codes = _load_eights(values, rows, eights, INPUTS, PACK)
        if GROUP:
            groups = eights // (GROUP // 8)
    else:
        codes = _load_rows(values, rows, first // PACK, INPUTS // PACK, BLOCK // PACK, STREAM)
        if GROUP:
            groups = first // GROUP + tl.arange(0, (BLOCK + GROUP - 1) // GROUP)
            groups = tl.minimum(groups, INPUTS // GROUP - 1)
    if GROUP:
        group_scales = _gather(scales, rows, groups, INPUTS // GROUP)
        if zeros is not None:
            zero_points = _gather(zeros, rows, groups, INPUTS // GROUP)
    return codes, group_scales, zero_points


@triton.jit
def dequantize(
    fetched: "tuple[tl.tensor, tl.tensor, tl.tensor]", GROUP: tl.constexpr, dtype: tl.constexpr
) -> tl.tensor:
    """Convert what `load_weights` returned to `dtype`. Per-row scales are left to `scale_rows`."""
    codes, group_scales, zero_points = fetched
    if GROUP:
        INT4: tl.constexpr = zero_points.dtype == tl.uint8
        x = magic_float(tl.interleave(codes & 15, codes >> 4)) if INT4 else widen(codes, tl.float32)
        groups = tl.reshape(
            x, (x.shape[0], group_scales.shape[1], x.shape[1] // group_scales.shape[1])
        )
        if INT4:
            groups -= magic_float(zero_points)[:, :, None]
        numbers = tl.reshape(groups * group_scales[:, :, None], x.shape).to(dtype)
    else:
        numbers = widen(codes, dtype)
    return numbers


@triton.jit
def scale_rows(
    y: tl.tensor, scales: tl.tensor | None, GROUP: tl.constexpr, rows: tl.tensor
) -> tl.tensor:
    """Apply per-row scales, if the weight has them, to the result of a K loop."""
    if scales is not None and GROUP == 0:
        y *= tl.load(scales + rows)
    return y
