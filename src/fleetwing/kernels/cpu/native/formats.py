"""Turning stored numbers into float32 vectors, and back."""

from typing import Any

from llvmlite import ir

from fleetwing.kernels.cpu.isa import Isa
from fleetwing.kernels.cpu.native.types import (
    BITS,
    F32,
    I8,
    I32,
    call,
    constant,
    in_pieces,
    lanes_of,
    shuffle,
)
from fleetwing.kernels.cpu.packing import MXFP4_ZERO
from fleetwing.ops.quantized import MXFP4_MAGNITUDES

SMALL_FLOATS = {"float16": (10, 15), "fp8": (3, 7)}  # Bits of mantissa, and the exponent's bias.
ROUNDER = 1.5 * 2**23  # Adding this leaves the nearest integer in a float32's low bits.


def stored_type(kind: str, count: int) -> Any:
    if BITS[kind] == 4:
        return ir.VectorType(I8, count // 2)
    return ir.VectorType(F32 if kind == "float32" else ir.IntType(BITS[kind]), count)


def nibbles(builder: Any, stored: Any) -> Any:
    """A byte for each half byte: all the low halves, then all the high ones."""
    low, high = (
        builder.and_(stored, constant(stored, 15)),
        builder.lshr(stored, constant(stored, 4)),
    )
    return shuffle(builder, low, high, range(2 * stored.type.count))


def unsigned_halves(builder: Any, codes: Any) -> Any:
    """Two registers of MXFP4 codes, one in each byte -> MXFP4_ZERO + twice their numbers. x86."""
    size = codes.type.count // 2
    name = "llvm.x86.avx2.pshuf.b" if size == 32 else "llvm.x86.avx512.pshuf.b.512"
    numbers = [MXFP4_ZERO + int(twice * n) for twice in (2, -2) for n in MXFP4_MAGNITUDES]
    table = ir.VectorType(I8, size)(numbers * (size // 16))
    return in_pieces(builder, size, lambda part: call(builder, name, part.type, table, part), codes)


def _halves(builder: Any, codes: Any) -> Any:
    """Twice the numbers, on any processor. Codes 0 to 7 become 0, 1, 2, 3, 4, 6, 8 and 12."""
    code = size = builder.and_(codes, constant(codes, 7))
    for beyond, more in (4, 1), (5, 1), (6, 3):
        larger = builder.icmp_signed(">", code, constant(codes, beyond))
        size = builder.select(larger, builder.add(size, constant(codes, more)), size)
    negative = builder.icmp_signed(">", codes, constant(codes, 7))
    return builder.select(negative, builder.sub(constant(codes, 0), size), size)


def widen(builder: Any, isa: Isa, kind: str, stored: Any) -> Any:
    """MXFP4's codes are read as twice their numbers, which are whole, and its scales as half."""
    if kind == "mxfp4":
        kind, stored = "int8", _halves(builder, nibbles(builder, stored))
    if kind == "int4":
        kind, stored = "uint8", nibbles(builder, stored)
    floats = lanes_of(F32, stored)
    if kind == "float32":
        return stored
    if kind in ("int8", "int32"):
        return builder.sitofp(stored, floats)
    if kind == "float16" and isa.halves:
        return builder.fpext(builder.bitcast(stored, lanes_of(ir.HalfType(), stored)), floats)
    if kind == "fp8" and isa.halves:
        # An fp8's bits, moved into a float16, stand for a 256th of its value.
        bits = builder.sext(stored, lanes_of(ir.IntType(16), stored))
        bits = builder.and_(builder.shl(bits, constant(bits, 7)), constant(bits, 0xBFFF))
        x = widen(builder, isa, "float16", bits)
        return builder.fmul(x, constant(x, 256.0))
    bits = builder.zext(stored, lanes_of(I32, stored))
    if kind == "uint8":
        return builder.sitofp(bits, floats)
    if kind == "mxfp4_scale":
        x = builder.bitcast(builder.shl(bits, constant(bits, 23)), floats)
        return builder.fmul(x, constant(x, 0.5))
    if kind == "bfloat16":
        return builder.bitcast(builder.shl(bits, constant(bits, 16)), floats)
    return _widen_small(builder, kind, bits)


def narrow(builder: Any, isa: Isa, kind: str, x: Any) -> Any:
    """Round to the nearest, and ties to even. For 8 bits, `x` must be within range."""
    result = stored_type(kind, x.type.count)
    if kind == "float32":
        return x
    if kind == "float16" and isa.halves:
        return builder.bitcast(builder.fptrunc(x, lanes_of(ir.HalfType(), x)), result)
    if kind == "bfloat16" and isa.bf16_dot and x.type.count % 16 == 0:
        name, piece = "llvm.x86.avx512bf16.cvtneps2bf16.512", stored_type(kind, 16)
        return in_pieces(builder, 16, lambda part: call(builder, name, piece, part), x)
    if kind == "int8":
        bits = _bits(builder, builder.fadd(x, constant(x, ROUNDER)))
    elif kind == "bfloat16":
        bits = _drop_bits(builder, _bits(builder, x), 16)
        bits = builder.select(builder.fcmp_unordered("uno", x, x), constant(bits, 0x7FC0), bits)
    else:
        bits = _narrow_small(builder, kind, x)
    return builder.trunc(bits, result)


def _bits(builder: Any, x: Any) -> Any:
    return builder.bitcast(x, lanes_of(I32, x))


def _drop_bits(builder: Any, bits: Any, count: int) -> Any:
    odd = builder.and_(builder.lshr(bits, constant(bits, count)), constant(bits, 1))
    raised = builder.add(builder.add(bits, odd), constant(bits, 2 ** (count - 1) - 1))
    return builder.lshr(raised, constant(bits, count))


def _widen_small(builder: Any, kind: str, bits: Any) -> Any:
    (mantissa, bias), top = SMALL_FLOATS[kind], BITS[kind] - 1
    size = builder.and_(bits, constant(bits, 2**top - 1))
    moved = builder.shl(size, constant(bits, 23 - mantissa))
    x = builder.bitcast(moved, lanes_of(F32, bits))
    result = _bits(builder, builder.fmul(x, constant(x, 2.0 ** (127 - bias))))
    if kind == "float16":
        special = builder.icmp_unsigned(">=", size, constant(bits, 0x7C00))
        result = builder.select(special, builder.or_(moved, constant(bits, 0x7F800000)), result)
    sign = builder.shl(builder.xor(bits, size), constant(bits, 31 - top))
    return builder.bitcast(builder.or_(result, sign), x.type)


def _narrow_small(builder: Any, kind: str, x: Any) -> Any:
    (mantissa, bias), top = SMALL_FLOATS[kind], BITS[kind] - 1
    bits = _bits(builder, x)
    size = builder.and_(bits, constant(bits, 2**31 - 1))
    rebased = builder.sub(size, constant(bits, (127 - bias) << 23))
    result = _drop_bits(builder, rebased, 23 - mantissa)
    # Adding a power of two whose last place is the smallest subnormal rounds to those.
    magnitude, anchor = builder.bitcast(size, x.type), constant(x, 2.0 ** (24 - bias - mantissa))
    steps = builder.sub(_bits(builder, builder.fadd(magnitude, anchor)), _bits(builder, anchor))
    subnormal = builder.fcmp_ordered("<", magnitude, constant(x, 2.0 ** (1 - bias)))
    result = builder.select(subnormal, steps, result)
    if kind == "float16":
        infinity = constant(bits, 0x7C00)
        result = builder.select(builder.icmp_unsigned(">", result, infinity), infinity, result)
        result = builder.select(builder.fcmp_unordered("uno", x, x), constant(bits, 0x7E00), result)
    return builder.or_(result, builder.lshr(builder.xor(bits, size), constant(bits, 31 - top)))
