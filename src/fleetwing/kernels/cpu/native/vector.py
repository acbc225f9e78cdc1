"""Arithmetic on vectors. A number beside a vector stands for all of its lanes."""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types

from fleetwing.kernels.cpu.native.formats import ROUNDER
from fleetwing.kernels.cpu.native.types import (
    F32,
    I32,
    VectorType,
    broadcast,
    call,
    constant,
    define,
    lanes_of,
    primitive,
    shuffle,
)

LOG2_E = math.log2(math.e)
FUSED = ("contract",)  # A product and a sum may become one instruction.


def _spread(builder: Any, value: Any, lanes: int) -> Any:
    if isinstance(value.type, ir.VectorType):
        return value
    return broadcast(builder, value if value.type == F32 else builder.sitofp(value, F32), lanes)


def _lanewise(emit: Callable[..., Any]) -> Callable[..., Any]:
    def typer(*operands: Any) -> Any:
        (vector,) = {operand for operand in operands if isinstance(operand, VectorType)}
        return vector, lambda b, *values: emit(b, *(_spread(b, v, vector.lanes) for v in values))

    return typer


def _add(builder: Any, a: Any, b: Any) -> Any:
    return builder.fadd(a, b, flags=FUSED)


def _where_less(builder: Any, a: Any, b: Any, yes: Any, no: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", a, b), yes, no)


def _larger(builder: Any, a: Any, b: Any) -> Any:
    return _where_less(builder, a, b, b, a)


def _exp2(builder: Any, x: Any) -> Any:
    """2 ** x, to about one part in five million. It is 0 below -126.5."""
    x = _larger(builder, x, constant(x, -127.0))
    x = _where_less(builder, constant(x, 128.0), x, constant(x, 128.0), x)
    rounder = constant(x, ROUNDER + 127)
    rounded = builder.fadd(x, rounder)
    rest = builder.fsub(x, builder.fsub(rounded, rounder))
    series, *terms = (constant(x, math.log(2) ** n / math.factorial(n)) for n in range(6, -1, -1))
    for term in terms:
        series = _add(builder, builder.fmul(series, rest, flags=FUSED), term)
    bits = builder.bitcast(rounded, lanes_of(I32, x))
    return builder.fmul(series, builder.bitcast(builder.shl(bits, constant(bits, 23)), x.type))


def _reduction(combine: Callable[..., Any]) -> Any:
    def emit(builder: Any, x: Any) -> Any:
        odd_ones = []
        while (count := x.type.count) > 1:
            half = count // 2
            if count % 2:
                odd_ones.append(builder.extract_element(x, I32(count - 1)))
            halves = (shuffle(builder, x, x, range(first, first + half)) for first in (0, half))
            x = combine(builder, *halves)
        result = builder.extract_element(x, I32(0))
        for value in odd_ones:
            result = combine(builder, result, value)
        return result

    return primitive(lambda vector: (types.float32, emit))


@primitive
def full(number: Any, lanes: Any) -> Any:
    size = lanes.literal_value
    return VectorType(size), lambda builder, value, _: _spread(builder, value, size)


@primitive
def arange(lanes: Any) -> Any:
    result = VectorType(lanes.literal_value)
    return result, lambda *_: result.llvm([float(lane) for lane in range(result.lanes)])


def _absolute(builder: Any, x: Any) -> Any:
    return call(builder, f"llvm.fabs.v{x.type.count}f32", x.type, x)


where_less = primitive(_lanewise(_where_less))  # (a, b, yes, no): yes if a < b else no
larger = primitive(_lanewise(_larger))  # (a, b): a, if either is NaN
absolute = primitive(_lanewise(_absolute))
exp2 = primitive(_lanewise(_exp2))
total = _reduction(_add)
largest = _reduction(_larger)

for _operations, _emit in (
    ([operator.add, operator.iadd], _add),
    ([operator.sub, operator.isub], lambda builder, a, b: builder.fsub(a, b, flags=FUSED)),
    ([operator.mul, operator.imul], lambda builder, a, b: builder.fmul(a, b, flags=FUSED)),
    ([operator.truediv], lambda builder, a, b: builder.fdiv(a, b)),
):
    for _pair in (VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType):
        define(_operations, _pair, _lanewise(_emit))
