"""Reading and writing the device's tables."""

import triton
import triton.language as tl
from torch import Tensor

from fleetwing.kernels.cuda.card import Card, ceil_div, wait_for_inputs
from fleetwing.kernels.cuda.quantized import decode, fetch, scale_rows, unpack
from fleetwing.ops.quantized import Rows

BLOCK = tl.constexpr(1024)


@triton.jit(do_not_specialize=["count", "width"])
def _lookup(
    table: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    out: tl.tensor,
    count: int,
    width: int,
    PDL: tl.constexpr,
) -> None:
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    wait_for_inputs(PDL)
    place = tl.load(rows + i, i < count).to(tl.int64) * width + tl.load(columns + i, i < count)
    tl.store(out + i, tl.load(table + place, i < count), i < count)


@triton.jit(do_not_specialize=["count", "width"])
def _scatter(
    table: tl.tensor, updates: tl.tensor, count: int, width: int, PDL: tl.constexpr
) -> None:
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    wait_for_inputs(PDL)
    row, column = tl.load(updates + i, i < count), tl.load(updates + count + i, i < count)
    value = tl.load(updates + 2 * count + i, i < count)
    tl.store(table + row.to(tl.int64) * width + column, value, i < count)


@triton.jit
def _take_rows(
    x: tl.tensor,
    index: tl.tensor,
    out: tl.tensor,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    i = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    wait_for_inputs(PDL)
    values = tl.load(x + tl.load(index + row).to(tl.int64) * STRIDE + i, i < WIDTH)
    tl.store(out + row * WIDTH + i, values, i < WIDTH)


@triton.jit
def _decode_rows(
    values: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor | None,
    GROUP: tl.constexpr,
    index: tl.tensor | None,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    row = (tl.program_id(0) // BLOCKS + tl.arange(0, 1)).to(tl.int64)
    first = tl.program_id(0) % BLOCKS * BLOCK
    wait_for_inputs(PDL)
    source = row if index is None else tl.load(index + row).to(tl.int64)
    fetched = fetch(values, scales, zeros, GROUP, source, first, WIDTH, BLOCK.value, True)
    x = scale_rows(decode(fetched, GROUP, tl.float32), scales, GROUP, source[:, None])
    i = first + tl.arange(0, BLOCK)[None, :]
    tl.store(out + row[:, None] * WIDTH + i, x, i < WIDTH)


def lookup(card: Card, table: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    count = len(rows)
    out = card.indices(count)
    card.launch(
        _lookup, (ceil_div(count, BLOCK.value),), table, rows, columns, out, count, table.stride(0)
    )
    return out


def scatter(card: Card, table: Tensor, updates: Tensor) -> None:
    count = len(updates) // 3
    card.launch(_scatter, (ceil_div(count, BLOCK.value),), table, updates, count, table.stride(0))


def take_rows(card: Card, x: Tensor, index: Tensor, out: Tensor | None = None) -> Tensor:
    x = x if x.stride(1) == 1 else x.contiguous()
    count, width = len(index), x.shape[1]
    if out is None:
        out = x.new_empty(count, width)
    grid = (count, ceil_div(width, BLOCK.value))
    card.launch(_take_rows, grid, x, index, out, x.stride(0), width)
    return out


def embed(card: Card, ids: Tensor, weight: Rows) -> Tensor:
    return take_rows(card, weight, ids) if isinstance(weight, Tensor) else dense(card, weight, ids)


def dense(card: Card, weight: Rows, index: Tensor | None = None) -> Tensor:
    """The numbers that a matrix stands for. A quantized one may be cut to some of its rows."""
    if isinstance(weight, Tensor):
        return weight
    count, width = weight.shape[0] if index is None else len(index), weight.shape[1]
    out = weight.values.new_empty(count, width, dtype=weight.dtype)
    grid = (count * ceil_div(width, BLOCK.value),)
    card.launch(_decode_rows, grid, *unpack(card, weight), index, out, width)
    return out
