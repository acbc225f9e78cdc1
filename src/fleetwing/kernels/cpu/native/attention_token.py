"""Attention for one token, which is bound by reading the cache."""

import math
from typing import Any

from fleetwing.kernels.cpu.attention import PARTIAL_EXTRA
from fleetwing.kernels.cpu.native.activation import tanh
from fleetwing.kernels.cpu.native.cache import cache_access
from fleetwing.kernels.cpu.native.memory import (
    Memory,
    local,
)
from fleetwing.kernels.cpu.native.types import Pointer, inline
from fleetwing.kernels.cpu.native.vector import (
    LOG2_E,
    arange,
    exp2,
    full,
    largest,
    total,
    where_less,
)

LOWEST = -1e30  # Where a running maximum starts. It is finite, so that masked scores weigh 0.
KEYS = 32  # In a block.
AHEAD = 48  # Tokens by which prefetching leads.


@inline
def sink_mass(sink: float, peak: float) -> float:
    """Its weight, where that of `peak` is 1. Beyond the cap, the keys' share is nothing anyway."""
    return total(exp2(full(min(sink * LOG2_E - peak, 100.0), 1)))


def one_token(memory: Memory, kind: str, dim: int, group: int) -> Any:
    """Lanes run along a head. Each key and value is read once, for all of the group's heads."""
    load, store = memory.load, memory.store
    read, fetch = cache_access(memory, kind, dim)
    heads_size, scores_size = group * dim, group * KEYS

    @inline
    def attend(
        q: Pointer,
        partial: Pointer,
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
        for key in range(oldest, min(oldest + AHEAD, end)):
            fetch(cache, scales, slots[key] * stride + head)
            fetch(cache, scales, slots[key] * stride + head + 1)
        for h in range(group):
            store(queries + h * dim, load(q + h * dim, dim) * scale)
            store(sums + h * dim, full(0, dim))
            store(masses + h * KEYS, full(0, KEYS))
            peaks[h] = LOWEST

        for first in range(oldest, end, KEYS):
            count = min(KEYS, end - first)
            for j in range(count):
                fetch(cache, scales, slots[min(first + j + AHEAD, end - 1)] * stride + head)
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
                fetch(cache, scales, slots[min(first + j + AHEAD, end - 1)] * stride + head + 1)
                v = read(cache, scales, slots[first + j] * stride + head + 1)
                for h in range(group):
                    store(sums + h * dim, load(sums + h * dim, dim) + v * scores[h * KEYS + j])

        for h in range(group):
            own = partial + h * (dim + PARTIAL_EXTRA)
            store(own, load(sums + h * dim, dim))
            own[dim], own[dim + 1] = peaks[h], total(load(masses + h * KEYS, KEYS))

    return attend


def merger(memory: Memory, dim: int) -> Any:
    """From [splits, group] partial results, each for a part of the context, to [group] heads."""
    load, store, size = memory.load, memory.store, dim + PARTIAL_EXTRA

    @inline
    def merge(partials: Pointer, out: Pointer, sinks: Pointer, splits: int, group: int) -> None:
        for h in range(group):
            peak = partials[h * size + dim]
            for split in range(splits):
                peak = max(peak, partials[(split * group + h) * size + dim])
            sums, mass = full(0, dim), 0.0
            for split in range(splits):
                own = partials + (split * group + h) * size
                fade = total(exp2(full(own[dim] - peak, 1)))
                sums += load(own, dim) * fade
                mass += own[dim + 1] * fade
            if sinks:
                mass += sink_mass(sinks[h], peak)
            store(out + h * dim, sums * (1 / mass))

    return merge
