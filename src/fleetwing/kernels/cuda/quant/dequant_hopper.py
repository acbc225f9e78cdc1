"""Dequantizing weights between shared memory and Hopper's tensor cores, in Gluon.

A thread holds an MMA's left operand in adjacent pairs, so codes are read in pairs: a byte of int4,
or 16 bits of int8 or fp8. A few integer instructions turn a pair into two exact 16-bit floats.
Scales are applied in float32, after a group has been summed.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

Groups = tuple[tuple[gl.tensor, gl.tensor], ...]  # Each group's scales and zero points, by row.


@gluon.constexpr_function
def _dequant_ptx(format: str, bfloat16: bool) -> str:
    """PTX that converts the pair $2 to floats $0 and $1. $3 is the zero point, in both halves."""
    kind = "bf16x2" if bfloat16 else "f16x2"
    # The float whose lowest mantissa bit is worth 1: 128 in bfloat16, 1,024 in float16.
    magic = "0x43004300" if bfloat16 else "0x64006400"
    extend = "prmt.b32 a, $2, 0, 0x9180;"  # Sign-extend each byte to 16 bits.
    if format == "int4":
        steps = f"""mul.lo.u32 a, $2, 0x1001; lop3.b32 a, a, 0x000F000F, {magic}, 0xEA;
            or.b32 b, $3, {magic}; sub.rn.{kind} a, a, b;"""
    elif format == "int8":  # The low seven bits, minus the sign bit's 128.
        steps = f"""{extend} lop3.b32 b, a, 0x00800080, {magic}, 0xEA;
            lop3.b32 a, a, 0x007F007F, {magic}, 0xEA; sub.rn.{kind} a, a, b;"""
    else:  # fp8: shift the fields into place, and multiply to correct the exponent's bias.
        shift, fields, bias = (4, "87F0", "7B80") if bfloat16 else (7, "BF80", "5C00")
        steps = f"""{extend} shl.b32 a, a, {shift}; and.b32 a, a, 0x{fields * 2};
            mov.b32 b, 0x{bias * 2}; mul.rn.{kind} a, a, b;"""
    return "{ .reg .b32 a, b; " + steps + " mov.b32 {$0, $1}, a; }"


@gluon.jit
def _dequantize(
    codes: "Any",
    zeros: gl.tensor,
    FORMAT: gl.constexpr,
    dtype: gl.constexpr,
    mma_layout: gl.constexpr,
) -> gl.tensor:
    """Load pairs of codes from shared memory as an MMA's left operand, without their scales."""
    layout: gl.constexpr = gl.DotOperandLayout(0, mma_layout, 1)
    pairs = codes.load(layout).to(gl.uint32)
    zeros = gl.convert_layout(zeros, gl.SliceLayout(1, layout), assert_trivial=True)
    even, odd = gl.inline_asm_elementwise(
        _dequant_ptx(FORMAT, dtype == gl.bfloat16),
        "=h,=h,r,r",
        [pairs, zeros.to(gl.uint32)[:, None] * 0x10001],
        (gl.int16, gl.int16),
        is_pure=True,
        pack=1,
    )
    numbers = gl.reshape(gl.join(even, odd), (pairs.shape[0], 2 * pairs.shape[1]))
    left: gl.constexpr = gl.DotOperandLayout(0, mma_layout, 2)
    return gl.convert_layout(numbers, left, assert_trivial=True).to(dtype, bitcast=True)


@gluon.jit
def load_groups(
    scales: gl.tensor,
    zeros: gl.tensor | None,
    GROUP: gl.constexpr,
    rows: gl.tensor,
    first: gl.tensor,
    INPUTS: gl.constexpr,
    BLOCK: gl.constexpr,
) -> "Groups":
    """Scales and zero points for BLOCK inputs from `first`, clamped to the row's last block."""
    groups: "Any" = ()  # noqa: UP037
    offsets = rows * (INPUTS // GROUP) + gl.minimum(first, INPUTS - BLOCK) // GROUP
    for i in gl.static_range(max(BLOCK // GROUP, 1)):
        zero_points = gl.zeros_like(rows) if zeros is None else gl.load(zeros + offsets + i)
        groups += ((gl.load(scales + offsets + i), zero_points),)
    return groups


@gluon.jit
def dequantize_and_mma(
    acc: gl.tensor, codes: "Any", values: "Any", groups: "Groups", FORMAT: gl.constexpr
) -> gl.tensor:
    """acc + weights @ values.T. Each slice of K is dequantized during the previous one's MMA."""
    mma_layout: gl.constexpr = acc.type.layout
    GROUPED: gl.constexpr = len(groups) > 0
    PARTS: gl.constexpr = len(groups) if GROUPED else values.shape[1] // 64
    PART: gl.constexpr = values.shape[1] // PARTS
    none = gl.zeros([acc.shape[0]], gl.int32, gl.SliceLayout(1, mma_layout))
    adding, held = None, None
    for i in gl.static_range(PARTS + 1):
        if i < PARTS:
            pairs = codes.slice(i * PART // 2, PART // 2, dim=1)
            left = _dequantize(
                pairs, groups[i][1] if GROUPED else none, FORMAT, values.dtype, mma_layout
            )
        if i > 0:
            part, held = hopper.warpgroup_mma_wait(0, deps=[adding, held])
            acc = gl.fma(part, groups[i - 1][0][:, None], acc) if GROUPED else part
        if i < PARTS:
            right, held = values.slice(i * PART, PART, dim=1).permute((1, 0)), left
            start = gl.zeros_like(acc) if GROUPED else acc
            adding = hopper.warpgroup_mma(left, right, start, use_acc=not GROUPED, is_async=True)
    return acc
