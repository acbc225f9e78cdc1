"""Attention for a chunk of a prompt, which is bound by arithmetic."""

import math
from typing import Any

from fleetwing.kernels.cpu.attention import PANELS
from fleetwing.kernels.cpu.native.activation import tanh
from fleetwing.kernels.cpu.native.attention_token import LOWEST, sink_mass
from fleetwing.kernels.cpu.native.cache import cache_access
from fleetwing.kernels.cpu.native.memory import (
    Memory,
    gather,
    load_words,
    local,
)
from fleetwing.kernels.cpu.native.tile import products, store_tile, zero_tile
from fleetwing.kernels.cpu.native.types import Pointer, Vector, inline
from fleetwing.kernels.cpu.native.vector import (
    exp2,
    full,
    larger,
    where_less,
)


def _softmax(memory: Memory) -> Any:
    """Turn a block of scores, [keys, panel], into weights. Returns how earlier blocks fade."""
    load, store, store_pair, panel = memory.load, memory.store, memory.store_pair, memory.isa.panel

    @inline
    def softmax(
        scores: Pointer, weights: Pointer, keys: int, state: Pointer, scale: float
    ) -> Vector:
        before = load(state, panel)
        even = odd = before
        for j in range(0, keys, 2):
            even = larger(even, load(scores + j * panel, panel) * scale)
            odd = larger(odd, load(scores + j * panel + panel, panel) * scale)
        peak = larger(even, odd)
        fade = exp2(before - peak)
        mass = load(state + panel, panel) * fade
        for j in range(0, keys, 2):
            even = exp2(load(scores + j * panel, panel) * scale - peak)
            odd = exp2(load(scores + j * panel + panel, panel) * scale - peak)
            store_pair(weights + j * panel, even, odd)
            mass += even + odd
        store(state, peak)
        store(state + panel, mass)
        return fade

    return softmax


def many_tokens(memory: Memory, dtype: str, kind: str, dim: int, group: int) -> Any:
    """Lanes run across queries, so both products are tiles and the softmax needs no shuffles."""
    load, store, store_pair, scatter = memory.load, memory.store, memory.store_pair, memory.scatter
    panel, rows = memory.isa.panel, memory.isa.rows
    paired = dtype == "bfloat16" and memory.isa.bf16_dot and dim % 2 == 0
    operand, unit, operands = ("bfloat16", 2, load_words) if paired else ("float32", 1, load)
    add_products = products(memory.isa, operand, operand)
    block, width = 8 * rows, dim + -dim % rows  # Keys in a block, and a head in whole tiles.
    block_size, scores_size, part_size = block * width, block * panel, rows * panel
    heads_size, state_size = PANELS * width * panel, PANELS * 3 * panel
    (read, fetch), softmax = cache_access(memory, kind, dim), _softmax(memory)

    @inline
    def attend(
        q: Pointer,
        out: Pointer,
        token_stride: int,
        cache: Pointer,
        scales: Pointer,
        slots: Pointer,
        stride: int,
        head: int,
        start: int,
        first_query: int,
        count: int,
        window: int,
        scale: float,
        softcap: float,
        sinks: Pointer,
    ) -> None:
        """Query i is head i % group of the token at position start + i // group."""
        queries, sums = local(operand, heads_size), local("float32", heads_size)
        keys, values = local(operand, block_size), local(operand, block_size)
        scores, weights = local("float32", scores_size), local(operand, scores_size)
        states = local("float32", state_size)  # For each panel: peaks, masses and tokens.
        part, pair = local("float32", part_size), local("float32", block_size)
        panels = (count + panel - 1) // panel
        for i in range(panels * panel):
            (p, lane), (token, h) = divmod(i, panel), divmod(first_query + min(i, count - 1), group)
            x = load(q + token * token_stride + h * dim, dim)
            scatter(queries + p * width * panel + lane * unit, panel * unit, x)
            state = states + 3 * p * panel + lane
            state[0], state[panel], state[2 * panel] = LOWEST, 0.0, float(token)
        for i in range(panels * width):
            store(sums + i * panel, full(0, panel))
        store(pair, full(0, width))
        store(pair + width, full(0, width))

        end = start + (first_query + count - 1) // group + 1
        for first in range(max(start + first_query // group - window + 1, 0), end, block):
            for j in range(min(block, end - first + 2 * rows)):
                later = slots[min(first + j + block, end - 1)] * stride + head
                fetch(cache, scales, later)
                fetch(cache, scales, later + 1)
                place = slots[min(first + j, end - 1)] * stride + head
                store(keys + j * width, read(cache, scales, place))
                store(pair + (j & 1) * width, read(cache, scales, place + 1))
                if j & 1:
                    both = load(pair, width), load(pair + width, width)
                    store_pair(values + (j - 1) * width, both[0], both[1])

            for p in range(panels):
                state = states + 3 * p * panel
                earliest, latest = start + int(state[2 * panel]), start + int(state[3 * panel - 1])
                seen = (min(block, latest + 1 - first) + rows - 1) // rows * rows
                if seen <= 0:
                    continue
                for j in range(0, seen, rows):
                    tile = zero_tile(rows, panel, operand)
                    for d in range(0, dim, unit):
                        b = operands(queries + (p * width + d) * panel, panel)
                        tile = add_products(tile, keys + j * width + d, width, b)
                    store_tile(scores + j * panel, tile)
                if softcap or first + seen > earliest or latest - first >= window:
                    ages = load(state + 2 * panel, panel) + (start - first)
                    for j in range(seen):
                        s = load(scores + j * panel, panel) * scale
                        s = tanh(s) * softcap if softcap else s
                        s = where_less(ages - j, window, s, -math.inf)
                        store(scores + j * panel, where_less(ages, j, -math.inf, s))
                    factor = 1.0
                else:
                    factor = scale
                fade = softmax(scores, weights, seen, state, factor)
                for d in range(0, width, rows):
                    tile = zero_tile(rows, panel, operand)
                    for j in range(0, seen, unit):
                        b = operands(weights + j * panel, panel)
                        tile = add_products(tile, values + j * width + d * unit, unit, b)
                    store_tile(part, tile)
                    for row in range(rows):
                        at = sums + (p * width + d + row) * panel
                        store(at, load(at, panel) * fade + load(part + row * panel, panel))

        for i in range(count):
            (p, lane), (token, h) = divmod(i, panel), divmod(first_query + i, group)
            x = gather(sums + p * width * panel + lane, panel, dim)
            peak, mass = states[3 * p * panel + lane], states[(3 * p + 1) * panel + lane]
            if sinks:
                mass += sink_mass(sinks[h], peak)
            store(out + token * token_stride + h * dim, x * (1 / mass))

    return attend
