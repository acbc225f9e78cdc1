"""The heart of every product: a few rows of sums, each two registers wide, kept in registers."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from fleetwing.kernels.cpu.native.memory import read, write
from fleetwing.kernels.cpu.native.types import (
    F32,
    I32,
    I64,
    VectorType,
    advance,
    broadcast,
    call,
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


@primitive
def add_products(tile: Any, pointer: Any, stride: Any, vector: Any) -> Any:
    """add_products(tile, a, stride, b): row r gains the word at a + r * stride, times b.

    A word is one float32, or the dot product of two bfloat16s, or of four int8s with uint8s.
    """
    lanes = vector.lanes

    def multiply(builder: Any, sums: Any, a: Any, b: Any) -> Any:
        if pointer.kind == "float32":
            return builder.fadd(sums, builder.fmul(a, b, flags=FUSED), flags=FUSED)
        # LLVM has changed these intrinsics' types, and upgrades the first ones as it reads them.
        family = {"bfloat16": "avx512bf16.dpbf16ps", "int8": "avx512.vpdpbusd"}[pointer.kind]
        name = f"llvm.x86.{family}.{lanes * 16}"
        return in_pieces(
            builder, lanes // 2, lambda *v: call(builder, name, v[0].type, *v), sums, b, a
        )

    def emit(builder: Any, rows: Any, address: Any, step: Any, b: Any) -> Any:
        results = []
        for sums in cgutils.unpack_tuple(builder, rows):
            word = read(builder, address, I32 if vector.words else F32)
            results.append(multiply(builder, sums, broadcast(builder, word, lanes), b))
            address = advance(builder, address, pointer.kind, step)
        return cgutils.pack_array(builder, results)

    return tile, emit
