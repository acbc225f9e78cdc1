"""Choosing each token's experts, and their shares of the result."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fleetwing.kernels.cuda.card import Card, ceil_div, power_of_two, wait_for_inputs

ROOM = tl.constexpr(4096)  # For numbers in the low bits of a float32 that was widened from 16.


@triton.jit
def _route(
    logits: tl.tensor,
    scales: tl.tensor | None,
    ids: tl.tensor,
    weights: tl.tensor,
    STRIDE: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    SHARED: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    CHOICES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    token, i, choices = tl.program_id(0), tl.arange(0, BLOCK), tl.arange(0, CHOICES)
    logits += token * STRIDE
    wait_for_inputs(PDL)
    x = tl.load(logits + i, i < EXPERTS, float("-inf")).to(tl.float32)
    # Integers in the order of the logits, NaN first, that end in the expert's number. One
    # instruction finds a warp's largest, which tells whose it is.
    bits = x.to(tl.int32, bitcast=True)
    keys = tl.where(x == x, bits ^ (bits >> 31 & 0x7FFFFFFF), 0x7FFFFFFF)
    WIDE: tl.constexpr = logits.dtype.element_ty.primitive_bitwidth > 16 or BLOCK > ROOM
    if WIDE:
        keys = keys.to(tl.int64) * BLOCK
    keys = (keys | BLOCK - 1) - i
    best = tl.max(keys)
    chosen = tl.zeros_like(choices) + EXPERTS
    for choice in tl.static_range(TOP_K):
        if choice:  # Without a sign, the least step down is the largest difference.
            steps = (keys - best).to(tl.uint64 if WIDE else tl.uint32, bitcast=True)
            best += tl.max(steps).to(keys.dtype, bitcast=True)
        chosen = tl.where(choices == choice, (~best & BLOCK - 1).to(tl.int32), chosen)

    routed, kept = choices < TOP_K, choices < TOP_K + SHARED
    own, peak = tl.load(logits + chosen, kept, 0.0).to(tl.float32), tl.max(x)
    shares = tl.where(routed, tl.exp(own - peak), 0.0)
    shares /= tl.sum(shares) if RENORMALIZE else tl.sum(tl.exp(x - peak))
    if scales is not None:
        shares *= tl.load(scales + chosen, routed, 0.0).to(tl.float32)
    if SHARED:
        shares = tl.where(routed, shares, tl.sigmoid(own))
    places = token * (TOP_K + SHARED) + choices
    tl.store(ids + places, chosen, kept)
    tl.store(weights + places, shares, kept)


@triton.jit
def _add_gated(
    x: tl.tensor,
    y: tl.tensor,
    gates: tl.tensor,
    out: tl.tensor,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    i = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    places, mask = token * WIDTH + i, i < WIDTH
    wait_for_inputs(PDL)
    gate = tl.sigmoid(tl.load(gates + token * STRIDE).to(tl.float32))
    tl.store(out + places, tl.load(x + places, mask) + gate * tl.load(y + places, mask), mask)


def route(card: Card, logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    return route_and_weigh(card, logits, logits.shape[1], top_k, renormalize, None, False)


def route_and_weigh(
    card: Card,
    logits: Tensor,
    count: int,
    top_k: int,
    renormalize: bool,
    scales: Tensor | None,
    shared: bool,
) -> tuple[Tensor, Tensor]:
    (tokens, stride), choices = logits.shape, top_k + shared
    ids = card.indices(tokens, choices)
    weights = logits.new_empty(tokens, choices, dtype=torch.float32)
    card.launch(
        _route,
        (tokens,),
        *(logits.contiguous(), scales, ids, weights, stride, count, top_k, int(shared)),
        *(renormalize, power_of_two(count), power_of_two(choices)),
        num_warps=1,
    )
    return ids, weights


def add_gated(card: Card, x: Tensor, y: Tensor, gates: Tensor) -> Tensor:
    (tokens, width), out = x.shape, x.new_empty(x.shape)
    args = x.contiguous(), y.contiguous(), gates, out, gates.stride(0), width, 1024
    card.launch(_add_gated, (tokens, ceil_div(width, 1024)), *args)
    return out
