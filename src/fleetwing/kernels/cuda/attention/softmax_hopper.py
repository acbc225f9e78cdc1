"""The online softmax between the two MMAs of prefill_hopper.py, in as few instructions as possible.

Tensors are in an MMA's layout, where four threads share a row and each holds pairs of its columns.
Every row is computed on its own: none affects the rounding of another.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

# A row keeps its old maximum until a score exceeds it by this, in base 2. The accumulator then
# seldom needs rescaling, and probabilities stay below 2 ** SLACK.
SLACK = gl.constexpr(6.0)


@gluon.jit
def mask_and_max(
    scores: gl.tensor,
    row_max: gl.tensor,
    last_key: gl.tensor | None,
    SCALE: gl.constexpr,
    WINDOW: gl.constexpr = 0,
) -> tuple[gl.tensor, gl.tensor]:
    """A block's masked scores, and each row's new maximum.

    `last_key` is the last key of the block that each row may see. None means no masking.
    """
    if last_key is not None:
        keys = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))[None, :]
        visible = keys <= last_key[:, None]
        if WINDOW:
            visible &= keys > last_key[:, None] - WINDOW
        scores = gl.where(visible, scores, float("-inf"))
    new_max = gl.maximum(row_max, gl.max(scores, 1) * SCALE)
    return scores, gl.where(new_max > row_max + SLACK, new_max, row_max)


@gluon.jit
def exponentiate(
    scores: gl.tensor, row_max: gl.tensor, SCALE: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """A block's probabilities, and their [rows, 4] sums: one for each thread, to save shuffles."""
    probs = gl.exp2(scores * SCALE - row_max[:, None])
    by_thread = gl.reshape(probs, (probs.shape[0], probs.shape[1] // 8, 4, 2))
    return probs, gl.sum(gl.sum(by_thread, 3), 1)


@gluon.constexpr_function
def _rescale_ptx(count: int) -> str:
    """PTX that multiplies `count` registers in place, unless all of the warp's factors are 1.

    The factors follow the outputs and the inputs. Their first and third are for its two rows.
    """
    products = " ".join(f"mul.f32 ${i}, ${i}, ${2 * count + i};" for i in range(count))
    return f"""{{ .reg .pred p;
        setp.neu.f32 p, ${2 * count}, 1.0; setp.neu.or.f32 p, ${2 * count + 2}, 1.0, p;
        vote.sync.any.pred p, p, -1; @!p bra.uni KEPT; {products} KEPT: }}"""


@gluon.constexpr_function
def _rescale_constraints(count: int) -> str:
    return ",".join(["=r"] * count + [str(i) for i in range(count)] + ["r"] * count)


@gluon.jit
def rescale_rows(acc: gl.tensor, factors: gl.tensor) -> gl.tensor:
    """acc * factors[:, None], for 64 rows. It is in PTX, since Gluon cannot branch by warp."""
    COUNT: gl.constexpr = acc.shape[1] // 2
    operands = [acc, gl.convert_layout(factors, gl.SliceLayout(1, acc.type.layout))[:, None]]
    return gl.inline_asm_elementwise(
        _rescale_ptx(COUNT), _rescale_constraints(COUNT), operands, gl.float32, True, COUNT.value
    )


@gluon.jit
def pack_pairs(probs: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """Round to 16 bits, two to an int32. A loop that carried single ones would repack them all."""
    even, odd = gl.split(gl.reshape(probs, (probs.shape[0], probs.shape[1] // 2, 2)))
    KIND: gl.constexpr = "bf16x2" if dtype == gl.bfloat16 else "f16x2"
    ptx: gl.constexpr = "cvt.rn." + KIND + ".f32 $0, $2, $1;"
    return gl.inline_asm_elementwise(ptx, "=r,r,r", [even, odd], gl.int32, True, 1)


@gluon.jit
def unpack_pairs(pairs: gl.tensor, dtype: gl.constexpr, acc: gl.tensor) -> gl.tensor:
    """View what `pack_pairs` gave as the left operand of an MMA into `acc`."""
    twice = gl.reshape(gl.join(pairs, pairs), (pairs.shape[0], 2 * pairs.shape[1]))
    left: gl.constexpr = gl.DotOperandLayout(0, acc.type.layout, 2)
    twice = gl.convert_layout(twice, left, assert_trivial=True)
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [twice], dtype.value, True, 2)
