"""Choosing experts, sorting tokens by them, and summing what they make."""

import math
from typing import Any

from fleetwing.kernels.cpu.native.kernel import kernel
from fleetwing.kernels.cpu.native.memory import Memory
from fleetwing.kernels.cpu.native.types import Pointer
from fleetwing.kernels.cpu.native.vector import full, total


def route(memory: Memory, dtype: str) -> Any:
    """A task is a token. Its ids are valid and distinct even if its logits are NaN."""
    load, store, lanes = memory.load, memory.store, memory.isa.lanes

    @kernel(logits=dtype, scales=dtype, spare="float32", ids="int32", weights="float32")
    def run(
        token: int,
        logits: Pointer,
        scales: Pointer,
        spare: Pointer,
        ids: Pointer,
        weights: Pointer,
        stride: int,
        count: int,
        top_k: int,
        renormalize: int,
        shared: int,
    ) -> None:
        logits, odds = logits + token * stride, spare + token * count
        ids, weights = ids + token * (top_k + shared), weights + token * (top_k + shared)
        for i in range(0, count, lanes):
            store(odds + i, load(logits + i, lanes, count - i), count - i)
        peak = odds[0]
        for i in range(count):
            peak = max(peak, odds[i])
        mass = kept = 0.0
        for i in range(count):
            odds[i] = math.exp(odds[i] - peak)
            mass += odds[i]
        for choice in range(top_k):
            best = 0
            for i in range(count):
                if odds[best] < 0 or odds[i] > odds[best]:
                    best = i
            ids[choice], weights[choice] = best, odds[best]
            kept += odds[best]
            odds[best] = -1.0
        for choice in range(top_k):
            weights[choice] = weights[choice] / (kept + 0 * mass if renormalize else mass)
            if scales:
                weights[choice] = weights[choice] * total(load(scales + ids[choice], 1))
        if shared:
            ids[top_k], weights[top_k] = count, 1 / (1 + math.exp(-total(load(logits + count, 1))))

    return run


def add_gated(memory: Memory, dtype: str) -> Any:
    """A task is a token."""
    load, store, lanes = memory.load, memory.store, memory.isa.lanes

    @kernel(x=dtype, y=dtype, gates=dtype, out=dtype)
    def run(
        token: int, x: Pointer, y: Pointer, gates: Pointer, out: Pointer, stride: int, size: int
    ) -> None:
        gate = 1 / (1 + math.exp(-total(load(gates + token * stride, 1))))
        for i in range(0, size, lanes):
            at, left = token * size + i, size - i
            store(out + at, load(x + at, lanes, left) + load(y + at, lanes, left) * gate, left)

    return run


def sort(memory: Memory) -> Any:
    """Give each of a token's choices a row, with each expert's rows beginning a tile."""
    tile = memory.isa.rows

    @kernel(ids="int32", cursors="int32", places="int32", sources="int32", blocks="int32")
    def run(
        task: int,
        ids: Pointer,
        cursors: Pointer,
        places: Pointer,
        sources: Pointer,
        blocks: Pointer,
        choices: int,
        top_k: int,
        experts: int,
        rows: int,
        block: int,
        most_blocks: int,
    ) -> None:
        for expert in range(experts):
            cursors[expert] = 0
        for i in range(2 * rows):
            sources[i] = -1
        for i in range(3 * most_blocks):
            blocks[i] = 0
        for choice in range(choices):
            if 0 <= ids[choice] < experts:
                cursors[ids[choice]] = cursors[ids[choice]] + 1
        first = 0
        for expert in range(experts):
            count, cursors[expert] = cursors[expert], first
            for done in range(0, count, block):
                blocks[0], blocks[1], blocks[2] = first + done, min(block, count - done), expert
                blocks += 3
            first += (count + tile - 1) // tile * tile
        for choice in range(choices):
            places[choice] = -1
            if 0 <= ids[choice] < experts:
                row = cursors[ids[choice]]
                cursors[ids[choice]] = row + 1
                places[choice], sources[row], sources[rows + row] = row, choice // top_k, row

    return run


def combine(memory: Memory, dtype: str) -> Any:
    """A task is a token."""
    load, store, lanes = memory.load, memory.store, memory.isa.panel

    @kernel(results="float32", places="int32", weights="float32", residual=dtype, out=dtype)
    def run(
        token: int,
        results: Pointer,
        places: Pointer,
        weights: Pointer,
        residual: Pointer,
        out: Pointer,
        top_k: int,
        size: int,
    ) -> None:
        for i in range(0, size, lanes):
            y = load(residual + token * size + i, lanes, size - i) if residual else full(0, lanes)
            for choice in range(token * top_k, token * top_k + top_k):
                if places[choice] >= 0:
                    y += (
                        load(results + places[choice] * size + i, lanes, size - i) * weights[choice]
                    )
            store(out + token * size + i, y, size - i)

    return run
