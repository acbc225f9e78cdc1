"""Attention over token slots, with a running softmax. A task is some queries of one KV head."""

import math
from typing import Any

from fleetwing.kernels.cpu.attention import PANELS
from fleetwing.kernels.cpu.native.activation import tanh
from fleetwing.kernels.cpu.native.kernel import kernel
from fleetwing.kernels.cpu.native.memory import (
    LINE,
    Memory,
    gather,
    load_words,
    local,
    prefetch,
    view,
)
from fleetwing.kernels.cpu.native.tile import add_products, store_tile, zero_tile
from fleetwing.kernels.cpu.native.types import BITS, Pointer, Vector, inline
from fleetwing.kernels.cpu.native.vector import (
    LOG2_E,
    arange,
    exp2,
    full,
    larger,
    largest,
    total,
    where_less,
)
from fleetwing.ops.quantized import LARGEST

LOWEST = -1e30  # Where a running maximum starts. It is finite, so that masked scores weigh 0.
KEYS = 32  # In a block, for one token.


def _cache_access(memory: Memory, kind: str, dim: int) -> tuple[Any, Any]:
    """A `place` is (slot * kv_heads + head) * 2 for a key, and one more for its value."""
    load, scaled, size = memory.load, kind in LARGEST, 2 * dim * BITS[kind] // 8

    @inline
    def read(cache: Pointer, scales: Pointer, place: int) -> Vector:
        x = load(cache + place * dim, dim)
        return x * scales[place] if scaled else x

    @inline
    def fetch(cache: Pointer, scales: Pointer, place: int) -> None:
        for byte in range(0, size, LINE):
            prefetch(view(cache + place * dim, "uint8") + byte)
        if scaled:
            prefetch(scales + place)

    return read, fetch


def _one_token(memory: Memory, kind: str, dim: int, group: int) -> Any:
    """Lanes run along a head. Each key and value is read once, for all of the group's heads."""
    load, store = memory.load, memory.store
    read, fetch = _cache_access(memory, kind, dim)
    heads_size, scores_size = group * dim, group * KEYS

    @inline
    def attend(
        q: Pointer,
        out: Pointer,
        cache: Pointer,
        scales: Pointer,
        slots: Pointer,
        stride: int,
        head: int,
        oldest: int,
        end: int,
        scale: float,
        softcap: float,
    ) -> None:
        queries, sums = local("float32", heads_size), local("float32", heads_size)
        scores, masses = local("float32", scores_size), local("float32", scores_size)
        peaks = local("float32", group)
        for key in range(oldest, min(oldest + KEYS // 2, end)):
            fetch(cache, scales, slots[key] * stride + head)
        for h in range(group):
            store(queries + h * dim, load(q + h * dim, dim) * scale)
            store(sums + h * dim, full(0, dim))
            store(masses + h * KEYS, full(0, KEYS))
            peaks[h] = LOWEST

        for first in range(oldest, end, KEYS):
            count = min(KEYS, end - first)
            for j in range(count):
                fetch(cache, scales, slots[min(first + KEYS // 2 + j, end - 1)] * stride + head)
                k = read(cache, scales, slots[first + j] * stride + head)
                for h in range(group):
                    scores[h * KEYS + j] = total(load(queries + h * dim, dim) * k)
            for h in range(group):
                s = load(scores + h * KEYS, KEYS)
                s = tanh(s) * softcap if softcap else s
                s = where_less(arange(KEYS), count, s, -math.inf)
                peak = max(peaks[h], largest(s))
                fade, weights = total(exp2(full(peaks[h] - peak, 1))), exp2(s - peak)
                peaks[h] = peak
                store(scores + h * KEYS, weights)
                store(masses + h * KEYS, load(masses + h * KEYS, KEYS) * fade + weights)
                store(sums + h * dim, load(sums + h * dim, dim) * fade)
            for j in range(count):
                fetch(cache, scales, slots[min(first + KEYS + j, end - 1)] * stride + head)
                v = read(cache, scales, slots[first + j] * stride + head + 1)
                for h in range(group):
                    store(sums + h * dim, load(sums + h * dim, dim) + v * scores[h * KEYS + j])

        for h in range(group):
            mass = total(load(masses + h * KEYS, KEYS))
            store(out + h * dim, load(sums + h * dim, dim) * (1 / mass))

    return attend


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


def _many_tokens(memory: Memory, dtype: str, kind: str, dim: int, group: int) -> Any:
    """Lanes run across queries, so both products are tiles and the softmax needs no shuffles."""
    load, store, store_pair, scatter = memory.load, memory.store, memory.store_pair, memory.scatter
    panel, rows = memory.isa.panel, memory.isa.rows
    paired = dtype == "bfloat16" and memory.isa.bf16_dot and dim % 2 == 0
    operand, unit, operands = ("bfloat16", 2, load_words) if paired else ("float32", 1, load)
    block, width = 8 * rows, dim + -dim % rows  # Keys in a block, and a head in whole tiles.
    block_size, scores_size, part_size = block * width, block * panel, rows * panel
    heads_size, state_size = PANELS * width * panel, PANELS * 3 * panel
    (read, fetch), softmax = _cache_access(memory, kind, dim), _softmax(memory)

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
                fetch(cache, scales, slots[min(first + j + rows, end - 1)] * stride + head)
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
            store(
                out + token * token_stride + h * dim, x * (1 / states[(3 * p + 1) * panel + lane])
            )

    return attend


def attend(memory: Memory, dtype: str, kind: str, dim: int, group: int) -> Any:
    """Tasks go by entry, then by block of queries, then by KV head. Some may be left over."""
    one_token = _one_token(memory, kind, dim, group)
    many_tokens = _many_tokens(memory, dtype, kind, dim, group)
    block, few = PANELS * memory.isa.panel, memory.isa.lanes

    @kernel(q=dtype, out=dtype, cache=kind, scales="float32", table="int32", plan="int32")
    def run(
        task: int,
        q: Pointer,
        out: Pointer,
        cache: Pointer,
        scales: Pointer,
        table: Pointer,
        plan: Pointer,
        entries: int,
        table_width: int,
        kv_heads: int,
        window: int,
        scale: float,
        softcap: float,
    ) -> None:
        index, head = divmod(task, kv_heads)
        while entries and index * block >= plan[2] * group:
            index -= (plan[2] * group + block - 1) // block
            plan += 4
            entries -= 1
        if not entries:
            return
        slots, start, count, offset = table + plan[0] * table_width, plan[1], plan[2], plan[3]
        stride, size = 2 * kv_heads, kv_heads * group * dim
        at = offset * size + head * group * dim
        # Scores end up in units of ln 2, after the cap if there is one.
        gain, cap = scale / softcap if softcap else scale * LOG2_E, softcap * LOG2_E
        if count * group < few:
            for end in range(start + 1, start + count + 1):
                oldest = max(end - window, 0)
                one_token(
                    q + at, out + at, cache, scales, slots, stride, 2 * head, oldest, end, gain, cap
                )
                at += size
        else:
            first, left = index * block, min(block, count * group - index * block)
            many_tokens(
                q + at, out + at, size, cache, scales, slots, stride, 2 * head,
                start, first, left, window, gain, cap,
            )  # fmt: skip

    return run
