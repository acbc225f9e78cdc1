"""Reading and writing the formats of ops/quantized.py.

A kernel takes a matrix as four arguments: values, scales, zeros and GROUP. Plain numbers have no
scales, only 4-bit ones have zeros, and GROUP is 0 where one scale serves a whole row.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fleetwing.kernels.cuda.card import Card
from fleetwing.ops import quantized
from fleetwing.ops.quantized import Rows

SMALLEST_SCALE = tl.constexpr(quantized.SMALLEST_SCALE)
WHOLE = tl.constexpr(2.0**23)  # From here on, the low bits of a float32 count whole numbers.


def unpack(card: Card, rows: Rows) -> tuple[Tensor, Tensor | None, Tensor | None, int]:
    if isinstance(rows, Tensor):
        return rows, None, None, 0
    values = rows.values
    if values.dtype == torch.float8_e4m3fn and not card.hopper:
        values = values.view(torch.uint8)  # Ampere has no such type: `widen` moves the bits.
    whole_rows = rows.scales.shape[-1] == 1 and rows.zeros is None
    assert whole_rows or rows.group.bit_count() == 1
    return values, rows.scales, rows.zeros, 0 if whole_rows else rows.group


@triton.jit
def widen(codes: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Plain or 8-bit numbers, unscaled. Every 8-bit one is exact in any wider type."""
    if codes.dtype == tl.uint8:
        bits = codes.to(tl.uint16)
        half = ((bits & 0x7F) << 7 | (bits & 0x80) << 8).to(tl.uint16).to(tl.float16, bitcast=True)
        wide = (half.to(tl.float32) * 256).to(dtype)
    elif codes.dtype == tl.int8 and dtype == tl.float32:
        wide = _count(codes.to(tl.uint8, bitcast=True) ^ 0x80) - (WHOLE + 128)
    elif codes.dtype == tl.float8e4nv:
        wide = codes.to(tl.float16).to(dtype)
    else:
        wide = codes.to(dtype)
    return wide


@triton.jit
def _count(codes: tl.tensor) -> tl.tensor:
    """WHOLE + codes, without the conversion instruction, which runs at an eighth of the speed."""
    return (codes.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True)


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Rows of float32 -> 8-bit codes, and [rows, 1] scales: NaN unless a row is finite."""
    # As integers, magnitudes keep their order, with NaN above all.
    magnitudes = x.to(tl.int32, bitcast=True) & 0x7FFFFFFF
    largest = tl.max(magnitudes, 1, keep_dims=True).to(tl.float32, bitcast=True)
    scales = largest / (127.0 if dtype == tl.int8 else 448.0) + largest * 0
    scales = tl.where(scales < SMALLEST_SCALE, SMALLEST_SCALE, scales)
    x *= 1 / scales
    if dtype == tl.int8:
        codes = (x + 1.5 * WHOLE).to(tl.int32, bitcast=True).to(tl.int8)
    elif dtype == tl.uint8:
        bits = (x / 256).to(tl.float16).to(tl.uint16, bitcast=True).to(tl.int32)
        rounded = ((bits & 0x7FFF) + 0x3F + (bits >> 7 & 1)) >> 7
        codes = (rounded & 0x7F | bits >> 8 & 0x80).to(tl.uint8)
    else:
        codes = x.to(dtype)
    return codes, scales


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
    """[rows, columns]. Where nothing is contiguous, Triton spreads threads over the first axis."""
    return tl.load(start + rows[None, :] * SIZE + columns[:, None], eviction_policy="evict_first").T


@triton.jit
def _load_eights(
    values: tl.tensor, rows: tl.tensor, eights: tl.tensor, INPUTS: tl.constexpr, PACK: tl.constexpr
) -> tl.tensor:
    """Load each 8 numbers as one word, or the compiler would give a thread 16 bytes of them."""
    words = values.to(tl.pointer_type(tl.int64 if PACK == 1 else tl.int32))
    x = _gather(words, rows, eights, INPUTS // 8)
    if PACK == 1:
        x = tl.interleave(x.to(tl.int32), (x >> 32).to(tl.int32))
    x = tl.interleave(x, x >> 16)
    return tl.interleave(x, x >> 8).to(tl.uint8).to(values.dtype.element_ty, bitcast=True)


@triton.jit
def fetch(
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
    """Load BLOCK inputs of each row, for `decode`. `first` is a multiple of BLOCK.

    STREAM spares the cache, and gives a thread 8 neighbours in every format. Beyond the end of a
    row, the numbers are finite but mean nothing.
    """
    PACK: tl.constexpr = 1 if zeros is None else 2
    # Stand-ins, since a tuple cannot hold None.
    steps, origins = tl.zeros((1,), tl.float32), tl.zeros((1,), tl.float32)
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
        steps = _gather(scales, rows, groups, INPUTS // GROUP)
        if zeros is not None:
            origins = _gather(zeros, rows, groups, INPUTS // GROUP)
    return codes, steps, origins


@triton.jit
def decode(
    fetched: "tuple[tl.tensor, tl.tensor, tl.tensor]", GROUP: tl.constexpr, dtype: tl.constexpr
) -> tl.tensor:
    """The numbers of a `fetch`. Scales of whole rows are left for `scale_rows`."""
    codes, steps, origins = fetched
    if GROUP:
        NIBBLES: tl.constexpr = origins.dtype == tl.uint8
        x = _count(tl.interleave(codes & 15, codes >> 4)) if NIBBLES else widen(codes, tl.float32)
        groups = tl.reshape(x, (x.shape[0], steps.shape[1], x.shape[1] // steps.shape[1]))
        if NIBBLES:
            groups -= _count(origins)[:, :, None]
        numbers = tl.reshape(groups * steps[:, :, None], x.shape).to(dtype)
    else:
        numbers = widen(codes, dtype)
    return numbers


@triton.jit
def scale_rows(
    y: tl.tensor, scales: tl.tensor | None, GROUP: tl.constexpr, rows: tl.tensor
) -> tl.tensor:
    if scales is not None and GROUP == 0:
        y *= tl.load(scales + rows)
    return y
