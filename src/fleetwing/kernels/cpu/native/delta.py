"""The gated delta rule, token by token: a head's matrix stays in the core's own caches."""

import math
from typing import Any

from fleetwing.kernels.cpu.activation import SILU
from fleetwing.kernels.cpu.native.activation import activate
from fleetwing.kernels.cpu.native.kernel import kernel
from fleetwing.kernels.cpu.native.memory import Memory, copy, local
from fleetwing.kernels.cpu.native.types import Pointer
from fleetwing.kernels.cpu.native.vector import full, total
from fleetwing.ops.delta import L2_EPS


def gated_delta(memory: Memory, dtype: str, key_dim: int, value_dim: int, taps: int) -> Any:
    """A task is one head of one run."""
    load, store, lanes = memory.load, memory.store, memory.isa.lanes
    width, cells = 2 * key_dim + value_dim, value_dim * key_dim
    ring_size, past, q_scale = taps * width, taps - 1, key_dim**-0.5

    @kernel(
        **dict.fromkeys(("x", "gates", "conv", "norm", "inputs", "out"), dtype),
        **dict.fromkeys(("log_rates", "step_bias", "matrices"), "float32"),
        plan="int32",
    )
    def run(
        task: int,
        x: Pointer,
        gates: Pointer,
        conv: Pointer,
        log_rates: Pointer,
        step_bias: Pointer,
        norm: Pointer,
        matrices: Pointer,
        inputs: Pointer,
        out: Pointer,
        plan: Pointer,
        max_runs: int,
        stride: int,
        gate_stride: int,
        key_heads: int,
        heads: int,
        eps: float,
    ) -> None:
        entry, head = plan + task // heads * 3, task % heads
        first, count, source = entry[0], entry[1], entry[2]
        if count == 0:
            return
        channels = 2 * key_heads * key_dim + heads * value_dim
        q_at = head // (heads // key_heads) * key_dim
        v_at = 2 * key_heads * key_dim + head * value_dim
        # The convolution's inputs for the run's token t are rows t to t + past, modulo `taps`.
        ring, unsaved = local(dtype, ring_size), local("float32", cells)
        mixed, read = local("float32", width), local("float32", value_dim)
        before = matrices + (source * heads + head) * cells
        if source:
            copy(ring, inputs + (source * heads + head) * past * width, past * width)
        else:
            before = unsaved
            for i in range(0, ring_size, lanes):
                store(ring + i, full(0, lanes), ring_size - i)
            for row in range(value_dim):
                store(unsaved + row * key_dim, full(0, key_dim))

        for t in range(count):
            token, slot = x + (first + t) * stride, plan[3 * max_runs + first + t]
            for part in range(3):
                at = q_at + part * key_heads * key_dim if part < 2 else v_at
                size, own = key_dim if part < 2 else value_dim, ring + part * key_dim
                copy(own + (t + past) % taps * width, token + at, size)
                for i in range(0, size, lanes):
                    y = full(0, lanes)
                    for tap in range(taps):
                        weight = load(conv + tap * channels + at + i, lanes, size - i)
                        y += weight * load(own + (t + tap) % taps * width + i, lanes, size - i)
                    store(mixed + part * key_dim + i, activate(y, SILU), size - i)
            q, k = load(mixed, key_dim), load(mixed + key_dim, key_dim)
            q *= q_scale / math.sqrt(total(q * q) + L2_EPS)
            k *= 1 / math.sqrt(total(k * k) + L2_EPS)

            gate = gates + (first + t) * gate_stride + head
            strength = 1 / (1 + math.exp(-total(load(gate, 1))))
            step = total(load(gate + heads, 1)) + step_bias[head]
            step = max(step, 0) + math.log1p(math.exp(-abs(step)))
            decay = math.exp(-math.exp(log_rates[head]) * step)
            after = matrices + (slot * heads + head) * cells if slot else unsaved
            for row in range(value_dim):
                line = load(before + row * key_dim, key_dim) * decay
                line += k * (strength * (mixed[2 * key_dim + row] - total(line * k)))
                store(after + row * key_dim, line)
                read[row] = total(line * q)
            before = after
            if slot:
                for tap in range(past):
                    kept = inputs + ((slot * heads + head) * past + tap) * width
                    copy(kept, ring + (t + 1 + tap) % taps * width, width)

            result = load(read, value_dim)
            result *= load(norm, value_dim) / math.sqrt(total(result * result) / value_dim + eps)
            result *= activate(load(token + v_at + heads * value_dim, value_dim), SILU)
            store(out + ((first + t) * heads + head) * value_dim, result)

    return run
