"""MXFP4 weights, which are decoded in the registers that they were loaded into.

A thread loads 16 bytes of a row: a whole group, so it needs one scale. Those are 4 words, and codes
j and j + 4 of a word lie 16 bits apart, so they become two bfloat16s at once.
"""

import triton
import triton.language as tl

RUN = tl.constexpr(128)  # Inputs that `tile_product` takes at once, and that `spread` reorders.


@triton.jit
def _pair(words: tl.tensor, J: tl.constexpr) -> tl.tensor:
    """Codes J and J + 4 as bfloat16s, times 2 ** -126.

    The product makes two copies of each code: one with its sign in place, and one with the rest.
    """
    SHIFT: tl.constexpr = J % 2 * 4
    return (words >> J // 2 * 8 & 0x000F000F << SHIFT) * (0x1040 >> SHIFT) & 0x81C081C0


@triton.jit
def stack(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tl.tensor:
    """[m, n, o] -> [m, n, o, 4], within each thread."""
    both = tl.join(tl.join(a, c), tl.join(b, d))
    return tl.reshape(both, (a.shape[0], a.shape[1], a.shape[2], 4))


@triton.jit
def pairs_of(words: tl.tensor) -> tl.tensor:
    return stack(_pair(words, 0), _pair(words, 1), _pair(words, 2), _pair(words, 3))


@triton.jit
def widen(pairs: tl.tensor) -> tl.tensor:
    return tl.join(pairs << 16, pairs & 0xFFFF0000).to(tl.float32, bitcast=True)


@triton.jit
def power(exponents: tl.tensor) -> tl.tensor:
    """What a scale stands for, but for the two ends, which become 0 and infinity."""
    return (exponents.to(tl.int32) << 23).to(tl.float32, bitcast=True)


@triton.jit
def spread(x: tl.tensor) -> tl.tensor:
    """Reorder a vector for `tile_product`: by (word, j, group, half), not (group, word, half, j).

    A tensor core takes two inputs from each of four threads in turn, and each of those has a group.
    """
    runs = tl.reshape(x, (x.shape[0] // RUN, 4, 4, 2, 4))
    return tl.reshape(tl.permute(runs, (0, 2, 4, 1, 3)), x.shape)


@triton.jit
def before_spread(i: tl.tensor) -> tl.tensor:
    """The places that `spread` moves to these."""
    return i // RUN * RUN + i // 2 % 4 * 32 + i // 32 % 4 * 8 + i % 2 * 4 + i // 8 % 4


@triton.jit
def _swap_rows(x: tl.tensor, OUTER: tl.constexpr, INNER: tl.constexpr) -> tl.tensor:
    """[rows, columns] by (OUTER, INNER, 8) -> by (INNER, OUTER, 8)."""
    blocks = tl.reshape(x, (x.shape[0] // (OUTER * INNER * 8), OUTER, INNER, 8, x.shape[1]))
    return tl.reshape(tl.permute(blocks, (0, 2, 1, 3, 4)), x.shape)


@triton.jit
def _decode(words: tl.tensor, exponents: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """[rows, 16] and [rows, 4] -> [rows, RUN], spread. In bfloat16 it is too small by 2 ** 64."""
    ROWS: tl.constexpr = words.shape[0]
    pairs = pairs_of(tl.reshape(words, (ROWS, 4, 4)))
    if dtype == tl.bfloat16:
        # A scale beyond 2 ** 65 becomes infinite, and not small.
        steps = tl.minimum(exponents + 62, 255) * 0x00800080
        low, high = tl.inline_asm_elementwise(
            "{.reg .b32 t, z; mov.b32 z, 0x80008000;"
            " fma.rn.bf16x2 t, $2, $3, z; mov.b32 {$0, $1}, t;}",
            "=h,=h,r,r",
            [pairs, steps[:, :, None, None]],
            (tl.bfloat16, tl.bfloat16),
            is_pure=True,
            pack=1,
        )
        numbers = tl.join(low, high)
    else:
        numbers = (widen(pairs) * 2.0**126 * power(exponents)[:, :, None, None, None]).to(dtype)
    return tl.reshape(tl.permute(numbers, (0, 2, 3, 1, 4)), (ROWS, RUN))


@triton.jit
def tile_product(
    x: tl.tensor,
    real: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    INPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
    WARPS: tl.constexpr,
) -> tl.tensor:
    """[tokens] pointers to spread vectors, times rows of the weight -> [tokens, rows].

    The vectors are padded to whole runs, with finite numbers.
    """
    GROUPS: tl.constexpr = INPUTS // 32
    ROWS: tl.constexpr = rows.shape[0]
    # A load gives each warp 8 rows in turn, and a tensor core wants 16 from each.
    starts = tl.reshape(_swap_rows(rows[:, None], WARPS, 2), (ROWS,)).to(tl.int64) * GROUPS
    words = weight.to(tl.pointer_type(tl.uint32)) + starts[:, None] * 4
    w, groups = tl.arange(0, 16)[None, :], tl.arange(0, 4)[:, None]
    total = tl.zeros((ROWS, x.shape[0]), tl.float32)
    for done in range(0, GROUPS, BLOCK // 32):
        for run in tl.static_range(BLOCK // RUN):
            first = done + 4 * run
            codes = tl.load(words + first * 4 + w, first * 4 + w < GROUPS * 4, 0)
            # A scale is loaded with the word around it, since single bytes are not pipelined.
            at = starts[None, :] + tl.minimum(first + groups, GROUPS - 1)
            around = tl.load(scales.to(tl.pointer_type(tl.uint32)) + (at >> 2))
            exponents = (around >> (at.to(tl.uint32) & 3) * 8 & 0xFF).T
            i = first * 32 + tl.arange(0, RUN)[None, :]
            values = tl.load(x[:, None] + i, real[:, None] & (first < GROUPS), 0.0)
            block = _swap_rows(_decode(codes, exponents, values.dtype), 2, WARPS)
            total = tl.dot(block, values.T, total, input_precision="ieee")
    return total.T * (2.0**64 if x.dtype.element_ty == tl.bfloat16 else 1.0)
