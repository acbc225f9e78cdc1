"""GEMV for Hopper, in Gluon, for a 16-bit matrix so small that it is bound by latency.

All the weights are loaded into registers before the PDL wait, and the kernel launches EARLY. Those
of the next few kernels then arrive while attention runs and memory would be idle. A warp has whole
rows, so that no barrier follows the wait.
"""

from typing import Any

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fleetwing.kernels.cuda.activation import activate
from fleetwing.kernels.cuda.device_info import DeviceInfo, ceil_div, wait_for_inputs
from fleetwing.kernels.cuda.tile import Tile
from fleetwing.ops.norm import Norm
from fleetwing.ops.quantized import Rows

PAIRS = gl.constexpr(128)  # Of adjacent inputs, in one load of a warp.


@gluon.jit
def _load_pairs(
    row: gl.tensor, i: gl.tensor, block: gl.constexpr, INPUTS: gl.constexpr, POLICY: gl.constexpr
) -> gl.tensor:
    """Load a block's pairs `i` as int32, which keeps both halves in one register until `_widen`."""
    pairs = row.to(gl.pointer_type(gl.int32)) + block * PAIRS + i
    if (block + 1) * PAIRS <= INPUTS // 2:
        return gl.load(pairs, eviction_policy=POLICY)
    else:
        return gl.load(pairs, i < INPUTS // 2 - block * PAIRS, 0, eviction_policy=POLICY)


@gluon.jit
def _widen(pairs: gl.tensor, dtype: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """The first and the second number of each pair, in float32."""
    if dtype == gl.bfloat16:
        first = (pairs << 16).to(gl.float32, bitcast=True)
        second = (pairs & -(1 << 16)).to(gl.float32, bitcast=True)
    else:
        first = pairs.to(gl.int16).to(dtype, bitcast=True).to(gl.float32)
        second = (pairs >> 16).to(gl.int16).to(dtype, bitcast=True).to(gl.float32)
    return first, second


@gluon.jit
def gemv_hopper(
    x: gl.tensor,
    weight: gl.tensor,
    bias: gl.tensor | None,
    residual: gl.tensor | None,
    out: gl.tensor,
    INPUTS: gl.constexpr,
    OUTPUTS: gl.constexpr,
    GATE: gl.constexpr,
    norm_weight: gl.tensor | None,
    EPS: gl.constexpr,
    OFFSET: gl.constexpr,
    ROWS: gl.constexpr,
    PDL: gl.constexpr,
) -> None:
    """As `_gemv` in linear.py: one program for ROWS rows. With a GATE, gate and up alternate."""
    WARPS: gl.constexpr = gl.num_warps()
    BLOCKS: gl.constexpr = (INPUTS // 2 + PAIRS - 1) // PAIRS
    SIDES: gl.constexpr = 1 if GATE is None else 2
    layout: gl.constexpr = gl.BlockedLayout([ROWS // WARPS, 4], [1, 32], [WARPS, 1], [1, 0])
    own = gl.program_id(0) * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, layout))
    rows = gl.minimum(own // SIDES, OUTPUTS - 1) + own % SIDES * OUTPUTS
    i = gl.arange(0, PAIRS, gl.SliceLayout(0, layout))[None, :]
    weights: "Any" = ()  # noqa: UP037
    gains: "Any" = ()  # noqa: UP037
    values: "Any" = ()  # noqa: UP037
    for block in gl.static_range(BLOCKS):
        weights += (_load_pairs(weight + rows[:, None] * INPUTS, i, block, INPUTS, "evict_first"),)
        if norm_weight is not None:
            gains += (_load_pairs(norm_weight, i, block, INPUTS, ""),)
    if bias is not None:
        shift = gl.load(bias + rows)
    wait_for_inputs(PDL, EARLY=True)

    if residual is not None:
        added = gl.load(residual + rows % OUTPUTS)
    for block in gl.static_range(BLOCKS):
        values += (_load_pairs(x, i, block, INPUTS, ""),)
    acc = gl.zeros([ROWS, PAIRS], gl.float32, layout)
    squares = gl.zeros([1, PAIRS], gl.float32, layout)
    for block in gl.static_range(BLOCKS):
        a, b = _widen(values[block], x.dtype.element_ty)
        squares = squares + a * a + b * b
        if norm_weight is not None:
            a_gain, b_gain = _widen(gains[block], norm_weight.dtype.element_ty)
            if OFFSET != 0:
                a_gain, b_gain = a_gain + OFFSET, b_gain + OFFSET
            a, b = a * a_gain, b * b_gain
        a_weight, b_weight = _widen(weights[block], weight.dtype.element_ty)
        acc = acc + a_weight * a + b_weight * b
    y = gl.sum(acc, 1)
    if EPS is not None:
        y *= gl.rsqrt(gl.sum(squares, 1) / INPUTS + EPS)
    if bias is not None:
        y += shift.to(gl.float32)
    if GATE is not None:
        gate, up = gl.split(gl.reshape(y, (ROWS // 2, 2)))
        y = activate(gate, GATE) * up
        if residual is not None:
            added, _ = gl.split(gl.reshape(added, (ROWS // 2, 2)))
    if residual is not None:
        y += added.to(gl.float32)
    outputs = gl.program_id(0) * (ROWS // SIDES) + gl.arange(0, ROWS // SIDES, y.type.layout)
    gl.store(out + outputs, y.to(out.dtype.element_ty), outputs < OUTPUTS)


def small_gemv_tile(
    gpu: DeviceInfo, x: Tensor, weight: Rows, norm: Norm | None, gated: bool
) -> Tile | None:
    """The tile of `gemv_hopper`, or None if it cannot take these operands."""
    if len(x) != 1 or not gpu.gluon or gpu.invariant or not isinstance(weight, Tensor):
        return None
    rows, inputs = weight.shape
    paired = [x, weight] if norm is None or norm.weight is None else [x, weight, norm.weight]
    if inputs % 8 or any(t.itemsize != 2 or t.storage_offset() % 2 for t in paired):
        return None
    # A thread holds up to 128 weights, and the matrix takes under half of the GPU's registers.
    if inputs * (1 + gated) > 4096 or weight.nbytes > gpu.multiprocessors * (112 << 10):
        return None
    each, warps = 4 if inputs <= 1024 else 2 if inputs <= 2048 else 1, 4
    while warps > 1 and 2 * rows <= each * warps * gpu.multiprocessors:
        each, warps = (each // 2, warps) if each > 1 + gated else (each, warps // 2)
    return Tile(1, each * warps, 2 * PAIRS.value, warps)


def launch_small_gemv(
    gpu: DeviceInfo,
    tile: Tile,
    x: Tensor,
    weight: Rows,
    bias: Tensor | None,
    norm: Norm | None,
    gate: str | None,
    residual: Tensor | None,
    out: Tensor | None,
) -> Tensor:
    """Run `linear` with a tile from `small_gemv_tile`."""
    rows, inputs = weight.shape
    outputs = rows // 2 if gate else rows
    out = x.new_empty(1, outputs) if out is None else out
    residual = None if residual is None else residual.contiguous()
    # Left to choose fewer registers than these, the assembler would load the inputs in turns.
    held = (tile.rows // tile.warps + 1 + (norm is not None)) * 4 * ceil_div(inputs, tile.block)
    gpu.launch(
        gemv_hopper,
        (ceil_div(rows, tile.rows),),
        *(x, weight, bias, residual, out, inputs, outputs, gate),
        *(*(norm or (None, None, None)), tile.rows),
        num_warps=tile.warps,
        maxnreg=held + 40,
    )
    return out
