"""The matrix product."""

from typing import NamedTuple

import torch
from torch import Tensor

from fleetwing.kernels.cpu.activation import CODES, IDENTITY, gated
from fleetwing.kernels.cpu.launcher import FLOATS, Launcher, blocks, contiguous
from fleetwing.kernels.cpu.norm import fits, rms_norm
from fleetwing.kernels.cpu.packing import DEPTH, Packed
from fleetwing.kernels.cpu.pointwise import add
from fleetwing.ops.norm import Norm
from fleetwing.ops.op import REFERENCES
from fleetwing.ops.quantized import Rows

BLOCK_BYTES = 2**18  # Of inputs that meet each panel in turn, and so should stay in the L2 cache.
MIN_BLOCK_TILES = 8  # With fewer, fetching a panel takes longer than multiplying by it.


class Sorted(NamedTuple):
    """Rows that are sorted by expert."""

    sources: Tensor  # The row of the input that each comes from, or -1.
    blocks: Tensor  # [blocks, 3]: first row, rows and expert.


def linear(
    cpu: Launcher,
    x: Tensor,
    weight: Packed | Rows,
    bias: Tensor | None = None,
    *,
    norm: Norm | None = None,
    gate: str | None = None,
    residual: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    if not isinstance(weight, Packed):
        return REFERENCES["linear"](
            x, weight, bias, norm=norm, gate=gate, residual=residual, out=out
        )
    shape = (*x.shape[:-1], weight.shape[0] // (1 if gate is None else 2))
    flat = x if x.ndim == 2 else x.reshape(-1, x.shape[-1])
    fused = (gate is None or _fuses(cpu, weight, gate)) and x.ndim == 2
    fused = fused and (residual is None or (residual.shape, residual.dtype) == (shape, x.dtype))
    if not fused:
        y = product(cpu, flat, weight, bias, norm, gate).view(shape)
        y = y if residual is None else add(cpu, residual, y)
    elif out is None or not _writable(out, shape, x.dtype):
        y = product(cpu, x, weight, bias, norm, gate, residual)
    else:
        return product(cpu, x, weight, bias, norm, gate, residual, out)
    return y if out is None else out.copy_(y)


def block_rows(cpu: Launcher, weight: Packed, rows: int) -> int:
    """As many as suit the cache, evened out over the blocks."""
    tile = cpu.isa.rows
    row_bytes = weight.shape[-1] * 4 // weight.scheme.unit
    tiles, most = blocks(max(rows, 1), tile), max(BLOCK_BYTES // row_bytes // tile, MIN_BLOCK_TILES)
    return blocks(tiles, blocks(tiles, most)) * tile


def product(
    cpu: Launcher,
    x: Tensor,
    weight: Packed,
    bias: Tensor | None,
    norm: Norm | None,
    gate: str | None,
    residual: Tensor | None = None,
    out: Tensor | None = None,
    order: Sorted | None = None,
) -> Tensor:
    if gate is not None and not _fuses(cpu, weight, gate):
        return gated(cpu, product(cpu, x, weight, bias, norm, None, order=order), gate)
    (*_, outputs, inputs), scheme = weight.shape, weight.scheme
    if x.shape[1] != inputs or x.dtype != weight.dtype:
        raise ValueError(f"A linear takes {inputs} of {weight.dtype}, not {x.shape} of {x.dtype}.")
    if norm is not None and not fits(norm, x, inputs):
        x, norm = rms_norm(cpu, x, norm), None
    dtype, tokens = FLOATS[x.dtype], x.shape[0]
    rows = tokens if order is None else order.sources.shape[0]

    count = blocks(rows, cpu.isa.rows)
    lines = count * cpu.isa.rows * weight.chunks
    tiles = cpu.empty(torch.int32, lines * DEPTH // scheme.unit)
    notes = cpu.empty(torch.float32, lines, 2) if scheme.operand == "int8" else None
    scales, eps, offset = norm or (None, 0.0, 0.0)
    cpu.launch(
        ("linear.prepare", dtype, scheme), count, 4 * x.nbytes,
        x.contiguous(), order and order.sources, contiguous(scales), tiles, notes,
        tokens, inputs, weight.chunks, norm is not None, float(eps), float(offset),
    )  # fmt: skip

    outputs //= 1 if gate is None else 2
    out = cpu.empty(x.dtype, rows, outputs) if out is None else out
    narrow, wide = (out, None) if out.dtype == x.dtype else (None, out)
    block = block_rows(cpu, weight, rows)
    tasks = blocks(rows, block) if order is None else order.blocks.shape[0]
    cpu.launch(
        ("linear.multiply", dtype, scheme), tasks * blocks(outputs, cpu.isa.panel),
        count * inputs * outputs,
        tiles, notes, weight.values, weight.scales, weight.zeros,
        None if bias is None else bias.to(x.dtype).contiguous(), contiguous(residual),
        narrow, wide, order and order.blocks,
        rows, block, weight.chunks, weight.groups, outputs, CODES[gate] if gate else IDENTITY,
    )  # fmt: skip
    return out


def _fuses(cpu: Launcher, weight: Packed, gate: str) -> bool:
    return gate in CODES and weight.shape[-2] % (2 * cpu.isa.panel) == 0


def _writable(out: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> bool:
    return out.shape == shape and out.dtype in (dtype, torch.float32) and out.is_contiguous()
