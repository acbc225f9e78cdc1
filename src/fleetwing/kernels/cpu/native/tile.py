"""The heart of every product: a few rows of sums, each two registers wide, kept in registers."""

from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from fleetwing.kernels.cpu.isa import Isa
from fleetwing.kernels.cpu.native.memory import read, write
from fleetwing.kernels.cpu.native.types import (
    F32,
    I8,
    I16,
    I64,
    VectorType,
    advance,
    broadcast,
    call,
    constant,
    in_pieces,
    primitive,
)
from fleetwing.kernels.cpu.native.vector import FUSED


@primitive
def zero_tile(rows: Any, lanes: Any, operand: Any) -> Any:
    """zero_tile(rows, lanes, operand): sums of int8 products are integers, and others floats."""
    vector = VectorType(lanes.literal_value, words=operand.literal_value == "int8")
    count = rows.literal_value
    return types.UniTuple(vector, count), lambda *_: ir.ArrayType(vector.llvm, count)(None)


@primitive
def store_tile(pointer: Any, tile: Any) -> Any:
    """store_tile(pointer, tile): its rows, end to end."""

    def emit(builder: Any, address: Any, rows: Any) -> None:
        for row in cgutils.unpack_tuple(builder, rows):
            write(builder, address, row)
            address = advance(builder, address, "int32", I64(row.type.count))

    return types.void, emit


@primitive
def add_scaled(pointer: Any, tile: Any, notes: Any, zero: Any = None, scale: Any = None) -> Any:
    """add_scaled(out, tile, notes[, zero, scale]): add a tile to rows of floats, end to end.

    With (a, b) as row r's two notes, it gains tile[r] * a, or (tile[r] * a - zero * b) * scale.
    """
    lanes = tile.dtype.lanes
    floats = VectorType(lanes).llvm

    def emit(builder: Any, out: Any, rows: Any, noted: Any, *group: Any) -> None:
        def note(index: int) -> Any:
            value = read(builder, advance(builder, noted, "float32", I64(index)), F32)
            return broadcast(builder, value, lanes)

        for r, sums in enumerate(cgutils.unpack_tuple(builder, rows)):
            y = builder.fmul(builder.sitofp(sums, floats), note(2 * r), flags=FUSED)
            if group:
                shift = builder.fmul(group[0], note(2 * r + 1), flags=FUSED)
                y = builder.fmul(builder.fsub(y, shift, flags=FUSED), group[1], flags=FUSED)
            address = advance(builder, out, "float32", I64(r * lanes))
            write(builder, address, builder.fadd(read(builder, address, floats), y, flags=FUSED))

    return types.void, emit


def _floats(builder: Any, sums: Any, a: Any, b: Any) -> Any:
    return builder.fadd(sums, builder.fmul(a, b, flags=FUSED), flags=FUSED)


def _dot(family: str) -> Callable[..., Any]:
    # LLVM has changed these intrinsics' types, and upgrades the first ones as it reads them.
    def emit(builder: Any, sums: Any, a: Any, b: Any) -> Any:
        name = f"llvm.x86.{family}.{32 * sums.type.count}"
        return call(builder, name, sums.type, sums, b, a)

    return emit


def _byte_pairs(signed: bool) -> Callable[..., Any]:
    """Without VNNI, products are summed in pairs first, which must fit in 16 bits.

    They do if the unsigned side is at most 128, so signed weights hand their signs to the inputs.
    """

    def emit(builder: Any, sums: Any, a: Any, b: Any) -> Any:
        count = sums.type.count
        a, b = (builder.bitcast(x, ir.VectorType(I8, 4 * count)) for x in (a, b))
        if signed:
            negative = builder.icmp_signed("<", b, constant(b, 0))
            if count == 8:
                a = call(builder, "llvm.x86.avx2.psign.b", a.type, a, b)
            else:
                a = builder.select(negative, builder.sub(constant(a, 0), a), a)
            b = builder.select(negative, builder.sub(constant(b, 0), b), b)
        names = {8: ("avx2.pmadd.ub.sw", "avx2.pmadd.wd")}
        first, second = names.get(count, ("avx512.pmaddubs.w.512", "avx512.pmaddw.d.512"))
        pairs = call(builder, f"llvm.x86.{first}", ir.VectorType(I16, 2 * count), b, a)
        fours = call(builder, f"llvm.x86.{second}", sums.type, pairs, constant(pairs, 1))
        return builder.add(sums, fours)

    return emit


def products(isa: Isa, operand: str, storage: str) -> Any:
    """add_products(tile, a, stride, b): row r gains the word at a + r * stride, times b.

    A word is one float32, or stands for the dot product of two bfloat16s or of four bytes.
    """
    multiply: Callable[..., Any] = _floats
    if operand == "bfloat16":
        multiply = _dot("avx512bf16.dpbf16ps")
    elif operand == "int8":
        multiply = _dot("avx512.vpdpbusd") if isa.int8_dot else _byte_pairs(storage == "int8")

    def emit(builder: Any, rows: Any, address: Any, stride: Any, b: Any) -> Any:
        results = []
        for sums in cgutils.unpack_tuple(builder, rows):
            a = broadcast(builder, read(builder, address, b.type.element), isa.panel)
            if multiply is _floats:
                results.append(multiply(builder, sums, a, b))
            else:
                results.append(
                    in_pieces(builder, isa.lanes, partial(multiply, builder), sums, a, b)
                )
            address = advance(builder, address, operand, stride)
        return cgutils.pack_array(builder, results)

    return primitive(lambda tile, *_: (tile, emit))
