"""Reading tables."""

import math
from typing import Any

from fleetwing.kernels.cpu.native.kernel import kernel
from fleetwing.kernels.cpu.native.memory import Memory, copy, local
from fleetwing.kernels.cpu.native.types import Pointer
from fleetwing.kernels.cpu.native.vector import full, total
from fleetwing.kernels.cpu.packing import DEPTH, Scheme


def lookup(memory: Memory) -> Any:
    @kernel(table="int32", rows="int32", columns="int32", out="int32")
    def run(
        task: int,
        table: Pointer,
        rows: Pointer,
        columns: Pointer,
        out: Pointer,
        count: int,
        width: int,
    ) -> None:
        for i in range(count):
            out[i] = table[rows[i] * width + columns[i]]

    return run


def take_rows(memory: Memory) -> Any:
    """A row that the table lacks comes out with every bit set, which is NaN in any float."""
    store = memory.store

    @kernel(x="int8", index="int32", out="int8")
    def run(
        task: int, x: Pointer, index: Pointer, out: Pointer, count: int, rows: int, size: int
    ) -> None:
        for i in range(count):
            if 0 <= index[i] < rows:
                copy(out + i * size, x + index[i] * size, size)
            else:
                for byte in range(size):
                    store(out + i * size + byte, full(-1, 1))

    return run


def put_rows(memory: Memory) -> Any:
    @kernel(table="int8", index="int32", x="int8")
    def run(
        task: int, table: Pointer, index: Pointer, x: Pointer, count: int, rows: int, size: int
    ) -> None:
        for i in range(count):
            if 0 <= index[i] < rows:
                copy(table + index[i] * size, x + i * size, size)

    return run


def copy_rows(memory: Memory) -> Any:
    @kernel(x="int8", out="int8")
    def run(task: int, x: Pointer, out: Pointer, size: int) -> None:
        copy(out, x, size)

    return run


def embed(memory: Memory, dtype: str, scheme: Scheme) -> Any:
    """A task is a token. Its row of the table is one column of a panel."""
    load, store, panel = memory.load, memory.store, memory.isa.panel
    unit, area = scheme.unit, scheme.unit * panel
    nibbles, zero = scheme.storage == "int4", scheme.zero

    @kernel(ids="int32", values=scheme.storage, scales="float32", zeros="uint8", out=dtype)
    def run(
        token: int,
        ids: Pointer,
        values: Pointer,
        scales: Pointer,
        zeros: Pointer,
        out: Pointer,
        rows: int,
        size: int,
        chunks: int,
        groups: int,
    ) -> None:
        known = 0 <= ids[token] < rows
        own, column = divmod(ids[token] if known else 0, panel)
        step, row = local("float32", area), local("float32", DEPTH)
        for chunk in range(chunks):
            source = values + (own * chunks + chunk) * DEPTH * panel
            for i in range(0, DEPTH, unit):
                if nibbles:
                    store(step, load(source + i * panel, area))
                    store(row + i, load(step + column * unit, unit))
                else:
                    store(row + i, load(source + i * panel + column * unit, unit))
            y = load(row, DEPTH) - zero
            at = (own * groups + chunk * groups // chunks) * panel + column
            if nibbles:
                y -= total(load(zeros + at, 1))
            if scales:
                y *= scales[at]
            y = y if known else full(math.nan, DEPTH)
            store(out + token * size + chunk * DEPTH, y, size - chunk * DEPTH)

    return run
