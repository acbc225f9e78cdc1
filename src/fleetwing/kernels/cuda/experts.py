"""Mixtures of experts. A pair is a token's choice of an expert: token * top_k + choice."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fleetwing.kernels.cuda.activation import gate_pairs
from fleetwing.kernels.cuda.card import Card, ceil_div, power_of_two, wait_for_inputs
from fleetwing.kernels.cuda.norm import rms_norm
from fleetwing.kernels.cuda.products import tile_product, vector_product, weight_rows
from fleetwing.kernels.cuda.quantized import unpack
from fleetwing.kernels.cuda.tiles import down_tile, expert_tile, vector_tile
from fleetwing.ops.norm import Norm
from fleetwing.ops.quantized import Rows


@triton.jit
def _route(
    logits: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    CHOICES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    token, i, choices = tl.program_id(0), tl.arange(0, BLOCK), tl.arange(0, CHOICES)
    wait_for_inputs(PDL)
    x = tl.load(logits + token * EXPERTS + i, i < EXPERTS, float("-inf")).to(tl.float32)
    x = tl.exp(x - tl.max(x))
    # Compared as integers, which is quicker, and picks real experts even among NaNs.
    keys = tl.where(i < EXPERTS, x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, -1)
    chosen, chosen_keys = tl.zeros_like(choices), tl.zeros_like(choices)
    for choice in tl.static_range(TOP_K):
        best = tl.max(keys)
        expert = tl.min(tl.where(keys == best, i, BLOCK))
        keys = tl.where(i == expert, -1, keys)
        chosen = tl.where(choices == choice, expert, chosen)
        chosen_keys = tl.where(choices == choice, best, chosen_keys)
    shares = chosen_keys.to(tl.float32, bitcast=True)
    shares /= tl.sum(shares) if RENORMALIZE else tl.sum(x)
    tl.store(ids + token * TOP_K + choices, chosen, choices < TOP_K)
    tl.store(weights + token * TOP_K + choices, shares, choices < TOP_K)


@triton.jit
def _one_token_up(
    x: tl.tensor,
    ids: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor | None,
    zeros: tl.tensor | None,
    GROUP: tl.constexpr,
    out: tl.tensor,
    norm_weight: tl.tensor | None,
    EPS: tl.constexpr,
    OFFSET: tl.constexpr,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    GATE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    choice = tl.program_id(1)
    rows, outputs = weight_rows(tl.program_id(0), WIDTH, ROWS, GATE)
    wait_for_inputs(PDL)
    rows += tl.load(ids + choice).to(tl.int32) * 2 * WIDTH
    y = vector_product(
        x, weight, scales, zeros, GROUP, rows, norm_weight, EPS, OFFSET, HIDDEN, BLOCK, False
    )
    places = outputs[None, :]
    tl.store(out + choice * WIDTH + places, gate_pairs(y[None, :], GATE), places < WIDTH)


@triton.jit
def _one_token_down(
    x: tl.tensor,
    ids: tl.tensor,
    shares: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor | None,
    zeros: tl.tensor | None,
    GROUP: tl.constexpr,
    residual: tl.tensor | None,
    out: tl.tensor,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    CHOICES: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Each program makes ROWS outputs, from those rows of all the chosen experts."""
    i = tl.arange(0, ROWS * CHOICES)
    choices = tl.minimum(i // ROWS, TOP_K - 1)
    rows = tl.minimum(tl.program_id(0) * ROWS + i % ROWS, HIDDEN - 1)
    rows += tl.load(ids + choices).to(tl.int32) * HIDDEN
    share = tl.load(shares + choices, i // ROWS < TOP_K, 0.0).to(tl.float32)
    x += choices[:, None] * WIDTH
    y = vector_product(x, weight, scales, zeros, GROUP, rows, None, None, None, WIDTH, BLOCK, PDL)
    y = tl.sum(tl.reshape(y * share, (CHOICES, ROWS)), 0)
    outputs = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    if residual is not None:
        y += tl.load(residual + outputs, outputs < HIDDEN).to(tl.float32)
    tl.store(out + outputs, y, outputs < HIDDEN)


@triton.jit(do_not_specialize=["pairs"])
def _sort(
    ids: tl.tensor,
    lists: tl.tensor,
    counts: tl.tensor,
    pairs: int,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Each program lists one expert's pairs."""
    expert, found = tl.program_id(0), 0
    wait_for_inputs(PDL)
    for first in range(0, pairs, BLOCK):
        i = first + tl.arange(0, BLOCK)
        ours = tl.load(ids + i, i < pairs, -1) == expert
        tl.store(lists + expert * pairs + found + tl.cumsum(ours.to(tl.int32), 0) - 1, i, ours)
        found += tl.sum(ours.to(tl.int32))
    tl.store(counts + expert, found)


@triton.jit(do_not_specialize=["pairs"])
def _grouped(
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor | None,
    zeros: tl.tensor | None,
    GROUP: tl.constexpr,
    out: tl.tensor,
    lists: tl.tensor,
    counts: tl.tensor,
    pairs: int,
    PAIRS_PER_ROW: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GATE: tl.constexpr,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """out[pair] = its expert's weight, times x[pair // PAIRS_PER_ROW]."""
    HEIGHT: tl.constexpr = OUTPUTS if GATE is None else 2 * OUTPUTS
    BLOCKS: tl.constexpr = (HEIGHT + ROWS - 1) // ROWS
    tile = tl.program_id(0) // BLOCKS
    wait_for_inputs(PDL)
    e = tl.arange(0, PADDED_EXPERTS)
    tiles = tl.cdiv(tl.load(counts + e, e < EXPERTS, 0), TOKENS)
    before = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(before.to(tl.int32))
    if expert < EXPERTS:
        count = tl.load(counts + expert)
        i = (tile - tl.sum(tl.where(before, tiles, 0))) * TOKENS + tl.arange(0, TOKENS)
        ours = tl.load(lists + expert * pairs + tl.minimum(i, count - 1)).to(tl.int64)
        rows, outputs = weight_rows(tl.program_id(0) % BLOCKS, OUTPUTS, ROWS, GATE)
        tokens, rows = x + ours // PAIRS_PER_ROW * INPUTS, expert * HEIGHT + rows
        y = tile_product(
            tokens, i < count, weight, scales, zeros, GROUP, rows, 0, INPUTS, INPUTS, BLOCK
        )
        if GATE is not None:
            y = gate_pairs(y, GATE)
        mask = (i < count)[:, None] & (outputs < OUTPUTS)[None, :]
        tl.store(out + ours[:, None] * OUTPUTS + outputs[None, :], y, mask)


@triton.jit
def _combine(
    results: tl.tensor,
    shares: tl.tensor,
    residual: tl.tensor | None,
    out: tl.tensor,
    HIDDEN: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    i = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    wait_for_inputs(PDL)
    y = tl.zeros((BLOCK,), tl.float32)
    for choice in tl.static_range(TOP_K):
        pair = token * TOP_K + choice
        share = tl.load(shares + pair).to(tl.float32)
        y += share * tl.load(results + pair * HIDDEN + i, i < HIDDEN).to(tl.float32)
    if residual is not None:
        y += tl.load(residual + token * HIDDEN + i, i < HIDDEN).to(tl.float32)
    tl.store(out + token * HIDDEN + i, y, i < HIDDEN)


def route(card: Card, logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    count, size = logits.shape
    ids, weights = card.indices(count, top_k), logits.new_empty(count, top_k, dtype=torch.float32)
    sizes = (size, top_k, renormalize, power_of_two(size), power_of_two(top_k))
    card.launch(_route, (count,), logits.contiguous(), ids, weights, *sizes, num_warps=1)
    return ids, weights


def experts(
    card: Card,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Rows,
    down: Rows,
    activation: str,
    *,
    norm: Norm | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    x, ids, shares = x.contiguous(), ids.contiguous(), weights.contiguous()
    residual = None if residual is None else residual.contiguous()
    (count, top_k), (size, hidden, width) = ids.shape, down.shape
    pairs, plain = count * top_k, isinstance(down, Tensor)
    middle, out = x.new_empty(pairs, width), torch.empty_like(x)

    if count == 1:
        tile = vector_tile(2 * width * top_k, hidden, plain)
        card.launch(
            _one_token_up,
            (ceil_div(2 * width, tile.rows), top_k),
            *(x, ids, *unpack(card, gate_up), middle, *(norm or (None, None, None))),
            *(hidden, width, activation, tile.rows, tile.block),
            **tile.options,
        )
        tile = down_tile(width)
        card.launch(
            _one_token_down,
            (ceil_div(hidden, tile.rows),),
            *(middle, ids, shares, *unpack(card, down), residual, out),
            *(hidden, width, top_k, power_of_two(top_k), tile.rows, tile.block),
            **tile.options,
        )
        return out

    lists, counts = card.indices(size, pairs), card.indices(size)
    card.launch(
        _sort, (size,), ids, lists, counts, pairs, 512 if count <= 256 else 4096, num_warps=8
    )
    if norm is not None:
        x = rms_norm(card, x, norm)
    results = x.new_empty(pairs, hidden)
    for source, weight, target, per_row, gate in (
        (x, gate_up, middle, top_k, activation),
        (middle, down, results, 1, None),
    ):
        tile = expert_tile(card, power_of_two(count) * top_k / size, x.itemsize, plain)
        most_tiles = min(pairs, size + pairs // tile.tokens)
        card.launch(
            _grouped,
            (most_tiles * ceil_div(weight.shape[1], tile.rows),),
            *(source, *unpack(card, weight), target, lists, counts, pairs, per_row),
            *(source.shape[1], target.shape[1], gate, size, power_of_two(size)),
            *(tile.tokens, tile.rows, tile.block),
            **tile.options,
        )
    grid = (count, ceil_div(hidden, 1024))
    card.launch(_combine, grid, results, shares, residual, out, hidden, top_k, 1024)
    return out
