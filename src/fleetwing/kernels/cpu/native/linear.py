"""The matrix product: inputs are laid out in tiles, which then meet the weights' panels."""

from typing import Any

import numpy as np

from fleetwing.kernels.cpu.native.activation import activate, partner
from fleetwing.kernels.cpu.native.formats import ROUNDER
from fleetwing.kernels.cpu.native.kernel import kernel
from fleetwing.kernels.cpu.native.memory import Memory, load_words, local, prefetch, view
from fleetwing.kernels.cpu.native.norm import inverse_rms_of
from fleetwing.kernels.cpu.native.tile import add_scaled, products, store_tile, zero_tile
from fleetwing.kernels.cpu.native.types import BITS, Pointer, inline
from fleetwing.kernels.cpu.native.vector import absolute, full, largest, total
from fleetwing.kernels.cpu.packing import DEPTH, Scheme

STREAM_AHEAD = 8192  # Bytes by which prefetching leads, when the weights are read only once.
INT8_PEAK, INT8_STEP, SMALLEST_PEAK = np.array([127, 1 / 127, 1e-30], np.float32)


def prepare(memory: Memory, dtype: str, scheme: Scheme) -> Any:
    """Normalize a tile's rows, and store them as [chunks, rows, DEPTH] operands.

    int8 operands get a scale for each row of a chunk, and beside it the row's sum, which undoes the
    weights' zero point. If that is the same throughout, the first chunk has the whole sum.
    """
    load, store, rows = memory.load, memory.store, memory.isa.rows
    integer, grouped = scheme.operand == "int8", scheme.grouped
    inverse_rms = inverse_rms_of(memory)

    @kernel(x=dtype, sources="int32", weight=dtype, tiles=scheme.operand, notes="float32")
    def run(
        tile: int,
        x: Pointer,
        sources: Pointer,
        weight: Pointer,
        tiles: Pointer,
        notes: Pointer,
        tokens: int,
        inputs: int,
        chunks: int,
        normed: int,
        eps: float,
        offset: float,
    ) -> None:
        for row in range(tile * rows, tile * rows + rows):
            token = sources[row] if sources else row
            present = 0 <= token < tokens
            if not present and row <= tile * rows + 1:
                return  # A tile of one row is multiplied as one row.
            source = x + token * inputs
            scale = inverse_rms(source, inputs, 0.0, eps) if normed and present else 1.0
            first = tile * chunks * rows + row - tile * rows
            sums = full(0, DEPTH)
            for chunk in range(chunks):
                at, left = first + chunk * rows, inputs - chunk * DEPTH if present else 0
                y = load(source + chunk * DEPTH, DEPTH, left) * scale
                if weight:
                    y *= load(weight + chunk * DEPTH, DEPTH, left) + offset
                if integer:
                    peak = max(largest(absolute(y)), SMALLEST_PEAK)
                    step, codes = peak * INT8_STEP, y * (INT8_PEAK / peak) + ROUNDER - ROUNDER
                    store(tiles + at * DEPTH, codes)
                    rounded = codes * step  # Its sum carries on any NaN, which int8 would lose.
                    notes[2 * at] = step
                    if grouped:
                        notes[2 * at + 1] = total(rounded)
                    sums += rounded
                else:
                    store(tiles + at * DEPTH, y)
            if integer and not grouped:
                notes[2 * first + 1] = total(sums)

    return run


def _tile_product(memory: Memory, scheme: Scheme, rows: int) -> Any:
    """out[rows, panel] = a tile times a panel. Each step prefetches two lines, `pace` apart."""
    load, store, panel, stride = memory.load, memory.store, memory.isa.panel, memory.isa.rows
    unit, operand, grouped = scheme.unit, scheme.operand, scheme.grouped
    operands = load if operand == "float32" else load_words
    nibbles, fixed_zero = scheme.storage == "int4", scheme.zero
    # Weights that stream past a few rows should not evict the KV cache, or Python's own data.
    once = int(memory.isa.streams and rows < stride)
    add_products = products(memory.isa, operand, scheme.storage)

    @inline
    def floats(
        out: Pointer,
        a: Pointer,
        notes: Pointer,
        b: Pointer,
        scales: Pointer,
        zeros: Pointer,
        groups: int,
        chunks: int,
        ahead: Pointer,
        pace: int,
    ) -> None:
        sums = zero_tile(rows, panel, operand)
        for group in range(groups):
            if grouped:
                scale = load(scales + group * panel, panel)
                shift = load(zeros + group * panel, panel) * scale if nibbles else full(0, panel)
            for _ in range(chunks):
                for i in range(0, DEPTH, unit):
                    prefetch(ahead, once)
                    prefetch(ahead + pace, once)
                    ahead += 2 * pace
                    weights = operands(b + i * panel, panel)
                    if grouped:
                        weights = weights * scale - shift
                    sums = add_products(sums, a + i, DEPTH, weights)
                a += stride * DEPTH
                b += panel * DEPTH
        store_tile(out, sums)

    @inline
    def integers(
        out: Pointer,
        a: Pointer,
        notes: Pointer,
        b: Pointer,
        scales: Pointer,
        zeros: Pointer,
        groups: int,
        chunks: int,
        ahead: Pointer,
        pace: int,
    ) -> None:
        for row in range(rows):
            start = 0.0 if grouped else -fixed_zero * notes[2 * row + 1]
            store(out + row * panel, full(start, panel))
        for group in range(groups):
            for _ in range(chunks):
                sums = zero_tile(rows, panel, operand)
                for i in range(0, DEPTH, unit):
                    prefetch(ahead, once)
                    prefetch(ahead + pace, once)
                    ahead += 2 * pace
                    sums = add_products(sums, a + i, DEPTH, load_words(b + i * panel, panel))
                if grouped:
                    at = group * panel
                    zero = load(zeros + at, panel) if nibbles else full(fixed_zero, panel)
                    add_scaled(out, sums, notes, zero, load(scales + at, panel))
                else:
                    add_scaled(out, sums, notes)
                a += stride * DEPTH
                b += panel * DEPTH
                notes += 2 * stride

    return integers if operand == "int8" else floats


def multiply(memory: Memory, dtype: str, scheme: Scheme) -> Any:
    """A task is one panel of outputs for one block of rows.

    With `blocks`, each block is (first row, rows, expert). Without, they are `block` rows each.
    """
    load, store, panel, rows = memory.load, memory.store, memory.isa.panel, memory.isa.rows
    grouped, half, area = scheme.grouped, rows // 2, 2 * rows * panel
    step_bytes = panel * scheme.unit * BITS[scheme.storage] // 8
    steps = DEPTH // scheme.unit
    one_row, half_tile, whole_tile = (_tile_product(memory, scheme, n) for n in (1, half, rows))

    @kernel(
        tiles=scheme.operand,
        notes="float32",
        values=scheme.storage,
        scales="mxfp4_scale" if scheme.storage == "mxfp4" else "float32",
        zeros="uint8",
        bias=dtype,
        residual=dtype,
        out=dtype,
        wide_out="float32",
        blocks="int32",
    )
    def run(
        task: int,
        tiles: Pointer,
        notes: Pointer,
        values: Pointer,
        scales: Pointer,
        zeros: Pointer,
        bias: Pointer,
        residual: Pointer,
        out: Pointer,
        wide_out: Pointer,
        blocks: Pointer,
        tokens: int,
        block: int,
        chunks: int,
        groups: int,
        outputs: int,
        gate: int,
    ) -> None:
        panels, sides = (outputs + panel - 1) // panel, 2 if gate else 1
        index, own = task // panels, task % panels
        first, count, expert = index * block, min(block, tokens - index * block), 0
        if blocks:
            first, count, expert = blocks[3 * index], blocks[3 * index + 1], blocks[3 * index + 2]
        if not count:
            return
        column, passes = own * panel, (count + rows - 1) // rows
        left, each, size = outputs - column, chunks // groups, chunks * steps * step_bytes
        # One pass streams the weights. Several share out the fetching of the next panel.
        lead, pace = STREAM_AHEAD, step_bytes // 2
        if passes > 1:
            lead, pace = size, (pace + passes - 1) // passes
        sums = local("float32", area)

        for top in range(first, first + count, rows):
            height = min(rows, first + count - top)
            a, noted = tiles + top * chunks * DEPTH, notes + 2 * top * chunks
            for side in range(sides):
                which = (expert * sides + side) * panels + own
                b, at = values + which * chunks * DEPTH * panel, which * groups * panel
                to, ahead = sums + side * rows * panel, view(b, "uint8") + lead
                if height == 1:
                    one_row(to, a, noted, b, scales + at, zeros + at, groups, each, ahead, pace)
                elif height <= half:
                    half_tile(to, a, noted, b, scales + at, zeros + at, groups, each, ahead, pace)
                else:
                    whole_tile(to, a, noted, b, scales + at, zeros + at, groups, each, ahead, pace)
            if passes > 1:
                lead += 2 * pace * steps * chunks

            scale = up_scale = full(1, panel)
            shift = up_shift = full(0, panel)
            if scales and not grouped:
                scale = load(scales + expert * sides * panels * panel + column, panel)
                if gate:
                    up_scale = load(scales + (2 * expert + 1) * outputs + column, panel)
            if bias:
                shift = load(bias + expert * sides * outputs + column, panel, left)
                if gate:
                    up_shift = load(bias + (2 * expert + 1) * outputs + column, panel)
            for row in range(height):
                y = load(sums + row * panel, panel) * scale + shift
                if gate:
                    up = load(sums + (rows + row) * panel, panel) * up_scale + up_shift
                    y = activate(y, gate) * partner(up, gate)
                at = (top + row) * outputs + column
                if residual:
                    y += load(residual + at, panel, left)
                if out:
                    store(out + at, y, left)
                else:
                    store(wide_out + at, y, left)

    return run
