"""Quantized weights on their way from shared memory to Hopper's tensor cores, in Gluon.

A thread's share of a product's left side comes in pairs of neighbours, so codes are read in pairs:
a byte of 4-bit ones, or 16 bits of 8-bit ones. A few integer instructions then make two exact
16-bit floats of them. Scales wait until a group has been summed, and apply in float32.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

Groups = tuple[tuple[gl.tensor, gl.tensor], ...]  # For each, the rows' scales and zeros.


@gluon.constexpr_function
def _recipe(format: str, bfloat16: bool) -> str:
    """PTX that makes floats $0 and $1 of the pair $2. $3 is the zero point, in both halves."""
    kind = "bf16x2" if bfloat16 else "f16x2"
    # A float in which the lowest bits count whole numbers: 128, or 1,024.
    whole = "0x43004300" if bfloat16 else "0x64006400"
    extend = "prmt.b32 a, $2, 0, 0x9180;"  # Each byte gets its sign in the byte above it.
    if format == "int4":
        steps = f"""mul.lo.u32 a, $2, 0x1001; lop3.b32 a, a, 0x000F000F, {whole}, 0xEA;
            or.b32 b, $3, {whole}; sub.rn.{kind} a, a, b;"""
    elif format == "int8":  # The low seven bits, less the eighth.
        steps = f"""{extend} lop3.b32 b, a, 0x00800080, {whole}, 0xEA;
            lop3.b32 a, a, 0x007F007F, {whole}, 0xEA; sub.rn.{kind} a, a, b;"""
    else:  # Move the fields into place, and multiply to mend the exponent's bias.
        shift, fields, bias = (4, "87F0", "7B80") if bfloat16 else (7, "BF80", "5C00")
        steps = f"""{extend} shl.b32 a, a, {shift}; and.b32 a, a, 0x{fields * 2};
            mov.b32 b, 0x{bias * 2}; mul.rn.{kind} a, a, b;"""
    return "{ .reg .b32 a, b; " + steps + " mov.b32 {$0, $1}, a; }"


@gluon.jit
def _decode(
    codes: "Any", zeros: gl.tensor, FORMAT: gl.constexpr, dtype: gl.constexpr, product: gl.constexpr
) -> gl.tensor:
    layout: gl.constexpr = gl.DotOperandLayout(0, product, 1)
    pairs = codes.load(layout).to(gl.uint32)
    zeros = gl.convert_layout(zeros, gl.SliceLayout(1, layout), assert_trivial=True)
    even, odd = gl.inline_asm_elementwise(
        _recipe(FORMAT, dtype == gl.bfloat16),
        "=h,=h,r,r",
        [pairs, zeros.to(gl.uint32)[:, None] * 0x10001],
        (gl.int16, gl.int16),
        is_pure=True,
        pack=1,
    )
    numbers = gl.reshape(gl.join(even, odd), (pairs.shape[0], 2 * pairs.shape[1]))
    left: gl.constexpr = gl.DotOperandLayout(0, product, 2)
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
    """For BLOCK inputs from `first` on. Beyond the end of a row, they are its last block's."""
    groups: "Any" = ()  # noqa: UP037
    places = rows * (INPUTS // GROUP) + gl.minimum(first, INPUTS - BLOCK) // GROUP
    for i in gl.static_range(max(BLOCK // GROUP, 1)):
        origins = gl.zeros_like(rows) if zeros is None else gl.load(zeros + places + i)
        groups += ((gl.load(scales + places + i), origins),)
    return groups


@gluon.jit
def add_decoded(
    total: gl.tensor, codes: "Any", values: "Any", groups: "Groups", FORMAT: gl.constexpr
) -> gl.tensor:
    """total + weights @ values.T. Each part is decoded while the one before it is multiplied."""
    product: gl.constexpr = total.type.layout
    GROUPED: gl.constexpr = len(groups) > 0
    PARTS: gl.constexpr = len(groups) if GROUPED else values.shape[1] // 64
    PART: gl.constexpr = values.shape[1] // PARTS
    none = gl.zeros([total.shape[0]], gl.int32, gl.SliceLayout(1, product))
    adding, held = None, None
    for i in gl.static_range(PARTS + 1):
        if i < PARTS:
            pairs = codes.slice(i * PART // 2, PART // 2, dim=1)
            left = _decode(pairs, groups[i][1] if GROUPED else none, FORMAT, values.dtype, product)
        if i > 0:
            part, held = hopper.warpgroup_mma_wait(0, deps=[adding, held])
            total = total + part * groups[i - 1][0][:, None] if GROUPED else part
        if i < PARTS:
            right, held = values.slice(i * PART, PART, dim=1).permute((1, 0)), left
            start = gl.zeros_like(total) if GROUPED else total
            adding = hopper.warpgroup_mma(left, right, start, use_acc=not GROUPED, is_async=True)
    return total
