"""Batched LoRA in two kernels: shrink (x @ A.T), and expand (@ B.T, added to the base output).

Tokens are not sorted by adapter. A tile of tokens is multiplied by each adapter that occurs in it,
with the other tokens masked. A prompt's tile has one adapter, and a decode step is bound by reading
all the adapters anyway. `slots` gives each token's adapter, counted from 1, or 0 for none.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fleetwing.kernels.cuda.activation import activate
from fleetwing.kernels.cuda.device_info import (
    DeviceInfo,
    ceil_div,
    is_last_to_arrive,
    power_of_two,
    wait_for_inputs,
)

FEW_TOKENS = 512  # Up to this many tokens, a tile is likely to hold every adapter.
CAPTURED_TOKENS = 2048  # Larger steps share one variant, since warm-up runs only one such size.
DEPTH = 128  # The most ranks in one dot.
OUTPUT_BLOCK = 64


@triton.jit
def _masked_gemm(
    x: tl.tensor,
    mine: tl.tensor,
    rows: tl.tensor,
    first: tl.tensor,
    SPAN: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """[tokens] pointers times [rows] pointers over SPAN inputs. Only `mine` tokens are read."""
    acc = tl.zeros((x.shape[0], rows.shape[0]), tl.float32)
    for done in range(0, SPAN, BLOCK):
        i = first + done + tl.arange(0, BLOCK)[None, :]
        if INPUTS % BLOCK == 0:
            values, block = tl.load(x[:, None] + i, mine[:, None], 0.0), tl.load(rows[:, None] + i)
        else:
            values = tl.load(x[:, None] + i, mine[:, None] & (i < INPUTS), 0.0)
            block = tl.load(rows[:, None] + i, i < INPUTS, 0.0)
        acc = tl.dot(values, block.T, acc, input_precision="ieee")
    return acc


@triton.jit(do_not_specialize=["count"])
def _lora_shrink(
    x: tl.tensor,
    slots: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    count: int,
    partials: tl.tensor | None,
    counters: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    SPLITS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """out[token] = weights[slots[token] - 1] @ x[token]. Tokens of slot 0 are left unwritten.

    `weights` is [adapters, OUTPUTS, INPUTS]. A program takes one adapter, a [TOKENS, ROWS] tile and
    one of SPLITS ranges of the inputs. It exits if none of its tokens uses that adapter.
    """
    SPAN: tl.constexpr = INPUTS // SPLITS
    block, split = tl.program_id(0) // SPLITS, tl.program_id(0) % SPLITS
    tile, entry = tl.program_id(1), tl.program_id(2)
    tokens = (tile * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)
    wait_for_inputs(PDL)
    mine = tl.load(slots + tokens, tokens < count, 0) == entry + 1
    if tl.max(mine.to(tl.int32)) > 0:
        outputs = block * ROWS + tl.arange(0, ROWS)
        rows = weights + (entry * OUTPUTS + tl.minimum(outputs, OUTPUTS - 1)).to(tl.int64) * INPUTS
        y = _masked_gemm(x + tokens * INPUTS, mine, rows, split * SPAN, SPAN, INPUTS, BLOCK)
        offsets = tokens[:, None] * OUTPUTS + outputs[None, :]
        mask = mine[:, None] & (outputs < OUTPUTS)[None, :]
        if SPLITS == 1:
            tl.store(out + offsets, y, mask)
        else:
            parts = partials + tokens[:, None] * (SPLITS * OUTPUTS) + outputs[None, :]
            tl.store(parts + split * OUTPUTS, y, mask)
            counter = (entry * tl.num_programs(1) + tile) * tl.cdiv(OUTPUTS, ROWS) + block
            if is_last_to_arrive(counters + counter, SPLITS):
                acc = tl.load(parts, mask, 0.0, cache_modifier=".cg")
                for other in tl.static_range(1, SPLITS):
                    acc += tl.load(parts + other * OUTPUTS, mask, 0.0, cache_modifier=".cg")
                tl.store(out + offsets, acc, mask)


@triton.jit
def _add_delta(
    acc: tl.tensor,
    low: tl.tensor,
    slots: tl.tensor,
    b: tl.tensor,
    valid: tl.tensor,
    first: tl.tensor,
    ADAPTERS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    RANK: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """Add DEPTH ranks to `acc`, from `first` on, counting all adapters' ranks end to end.

    `low` points to each token's shrunk vector, and `b` to each output's row in the first adapter.
    """
    i = tl.arange(0, DEPTH)
    if DEPTH > RANK:
        entries, ranks = first // RANK + i // RANK, i % RANK
    else:
        entries = first // RANK + tl.zeros((DEPTH,), tl.int32)
        ranks = first % RANK // DEPTH * DEPTH + i  # So written, it is known to be aligned.
    values = tl.load(low[:, None] + ranks[None, :], slots[:, None] == entries[None, :] + 1, 0.0)
    offsets = tl.minimum(entries, ADAPTERS - 1).to(tl.int64) * (OUTPUTS * RANK) + ranks
    block = tl.load(b[:, None] + offsets[None, :], valid[:, None], 0.0)
    return tl.dot(values, block.T, acc, input_precision="ieee")


@triton.jit(do_not_specialize=["count"])
def _lora_expand(
    y: tl.tensor,
    low: tl.tensor,
    slots: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    count: int,
    ADAPTERS: tl.constexpr,
    RANK: tl.constexpr,
    SIZES: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GATE: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Add low @ b[slot - 1].T to one [TOKENS, ROWS] tile of `y`, the base linear's output.

    The linear is a fusion of parts (such as Q, K and V) with SIZES outputs, and no tile spans two
    parts. `low` is [tokens, parts * RANK] and `b` is [ADAPTERS, OUTPUTS, RANK]. Without a GATE, `y`
    is updated in place. With one, the gated activation of its two parts goes to `out`.
    """
    PARTS: tl.constexpr = len(SIZES)
    FIRST: tl.constexpr = SIZES[0]
    part, start, end = 0, tl.program_id(0) * ROWS, FIRST
    for i in tl.static_range(1, PARTS):
        later = (start >= end).to(tl.int32)
        part += later
        start -= later * (ROWS - 1 - (SIZES[i - 1] + ROWS - 1) % ROWS)
        end += later * SIZES[i]
    outputs = start + tl.arange(0, ROWS)
    valid = outputs < end
    # Last tokens first: the GEMM that wrote them has just left those in L2.
    tokens = (tl.num_programs(1) - 1 - tl.program_id(1)) * TOKENS + tl.arange(0, TOKENS)
    mask = (tokens < count)[:, None] & valid[None, :]
    y += tokens.to(tl.int64)[:, None] * OUTPUTS + outputs[None, :]

    # Only `low` comes from the kernel just before this one.
    own = tl.load(slots + tokens, tokens < count, 0, cache_modifier=".cg")
    acc = tl.load(y, mask, 0.0, cache_modifier=".cg").to(tl.float32)
    if GATE is not None:
        up = tl.load(y + FIRST, mask, 0.0, cache_modifier=".cg").to(tl.float32)
    lowest, highest = tl.min(tl.where(own > 0, own, ADAPTERS + 1)), tl.max(own)
    low += tokens * (PARTS * RANK) + part * RANK
    b += outputs * RANK
    wait_for_inputs(PDL)
    for step in range((lowest - 1) * RANK // DEPTH, tl.cdiv(highest * RANK, DEPTH)):
        first = step * DEPTH
        if tl.max(((own * RANK > first) & ((own - 1) * RANK < first + DEPTH)).to(tl.int32)) > 0:
            acc = _add_delta(acc, low, own, b, valid, first, ADAPTERS, OUTPUTS, RANK, DEPTH)
            if GATE is not None:
                partner = b + FIRST * RANK
                up = _add_delta(
                    up, low + RANK, own, partner, valid, first, ADAPTERS, OUTPUTS, RANK, DEPTH
                )
    if GATE is None:
        tl.store(y, acc, mask & (highest > 0))
    else:
        offsets = tokens.to(tl.int64)[:, None] * FIRST + outputs[None, :]
        tl.store(out + offsets, activate(acc, GATE) * up, mask)


def _token_tile(count: int) -> int:
    return min(max(power_of_two(count), 16), 64)


def _launch_shrink(gpu: DeviceInfo, out: Tensor, x: Tensor, slots: Tensor, weights: Tensor) -> None:
    count, (entries, outputs, inputs) = len(x), weights.shape
    tokens, rows = _token_tile(count), min(power_of_two(outputs), 64)
    block = min(256 // x.itemsize, max(power_of_two(inputs), 16))
    blocks, tiles = ceil_div(outputs, rows), ceil_div(count, tokens)
    # Split K until the programs that have work fill the GPU.
    most = power_of_two(count) if count <= CAPTURED_TOKENS else 4 * CAPTURED_TOKENS
    busy = blocks * ceil_div(most, tokens) * (min(entries, most) if most <= FEW_TOKENS else 1)
    if gpu.invariant:  # Every step is split as one token is.
        busy = blocks
    splits = 1
    while splits < 8 and busy * splits < gpu.multiprocessors and inputs % (2 * splits * block) == 0:
        splits *= 2
    partials = x.new_empty(count, splits, outputs, dtype=torch.float32) if splits > 1 else None
    counters = gpu.counters(entries * tiles * blocks if splits > 1 else 1)
    # Two programs for each SM, if that leaves a pipeline of two stages.
    stages = min(max(gpu.shared_bytes // (2 * (tokens + rows) * block * x.itemsize), 2), 4)
    args = (x, slots, weights, out, count, partials, counters, inputs, outputs)
    grid = (blocks * splits, tiles, entries)
    gpu.launch(_lora_shrink, grid, *args, tokens, rows, block, splits, num_stages=stages)


def add_lora(
    gpu: DeviceInfo,
    y: Tensor,
    x: Tensor,
    slots: Tensor,
    a: Tensor,
    b: Tensor,
    sizes: tuple[int, ...],
    gate: str | None = None,
) -> Tensor:
    assert y.is_contiguous()
    count, (adapters, outputs, rank) = len(x), b.shape
    low = x.new_empty(count, a.shape[1])
    _launch_shrink(gpu, low, x.contiguous(), slots, a)

    out = y if gate is None else y.new_empty(count, sizes[0])
    few = 1 < count <= FEW_TOKENS
    depth = min(rank * (power_of_two(adapters) if few else 1), 2 * DEPTH // x.itemsize)
    tokens, rows = _token_tile(count), OUTPUT_BLOCK if few or gate else 2 * OUTPUT_BLOCK
    blocks = sum(ceil_div(size, rows) for size in (sizes if gate is None else sizes[:1]))
    shape = (adapters, rank, sizes, outputs, gate, tokens, rows, depth)
    grid = (blocks, ceil_div(count, tokens))
    gpu.launch(_lora_expand, grid, y, low, slots, b, out, count, *shape, num_stages=1)
    return out


def own_logits(gpu: DeviceInfo, out: Tensor, x: Tensor, slots: Tensor, heads: Tensor) -> None:
    _launch_shrink(gpu, out, x.contiguous(), slots, heads)
