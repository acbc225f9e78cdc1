"""Mixtures of experts."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fleetwing.kernels.cuda.card import Card, ceil_div, power_of_two
from fleetwing.kernels.cuda.experts_many import (
    APART,
    SORTED,
    combine_pairs,
    grouped_product,
    sort_pairs,
)
from fleetwing.kernels.cuda.experts_one import one_token_down, one_token_up
from fleetwing.kernels.cuda.experts_tiles import (
    down_tile,
    grouped_tiles,
    in_nibbles,
    is_mxfp4,
    up_tile,
)
from fleetwing.kernels.cuda.mxfp4 import RUN
from fleetwing.kernels.cuda.quantized import unpack
from fleetwing.ops.norm import Norm
from fleetwing.ops.quantized import Quantized, Rows


class Product(NamedTuple):
    stack: Rows
    bias: Tensor | None
    gate: str | None

    @property
    def padded_inputs(self) -> int:
        inputs = self.stack.shape[2]
        return inputs + -inputs % RUN.value if is_mxfp4(self.stack) else inputs

    def arguments(self, card: Card, special: Callable[[Rows], bool]) -> tuple[Any, ...]:
        """`special` says whether the kernel has a product of its own for this format."""
        stack = self.stack
        if isinstance(stack, Quantized) and special(stack):
            return stack.values, stack.scales, stack.zeros, stack.group, True, self.bias
        return *unpack(card, stack), False, self.bias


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
    products = Product(gate_up, None, activation), Product(down, None, None)
    return _mix(card, x, ids, weights, *products, norm, residual)


def clamped_experts(
    card: Card,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Rows,
    down: Rows,
    gate_up_bias: Tensor,
    down_bias: Tensor | None,
    *,
    norm: Norm | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    products = Product(gate_up, gate_up_bias, "clamped"), Product(down, down_bias, None)
    return _mix(card, x, ids, weights, *products, norm, residual)


def _mix(
    card: Card,
    x: Tensor,
    ids: Tensor,
    shares: Tensor,
    up: Product,
    down: Product,
    norm: Norm | None,
    residual: Tensor | None,
) -> Tensor:
    x, ids, shares = x.contiguous(), ids.contiguous(), shares.contiguous()
    residual = None if residual is None else residual.contiguous()
    (count, top_k), (_, hidden, width), out = ids.shape, down.stack.shape, torch.empty_like(x)
    if count != 1:
        results = _each_pair(card, x, ids, up, down, norm)
        grid = (count, ceil_div(hidden, 1024))
        card.launch(combine_pairs, grid, results, shares, residual, out, hidden, top_k, 1024)
        return out

    middle, tile = x.new_empty(top_k, width), up_tile(up.stack, top_k)
    card.launch(
        one_token_up,
        (ceil_div(2 * width, tile.rows), top_k),
        *(x, ids, *up.arguments(card, in_nibbles), middle, *(norm or (None, None, None))),
        *(hidden, width, up.gate, tile.rows, tile.block),
        **tile.options,
    )
    tile = down_tile(down.stack, top_k)
    card.launch(
        one_token_down,
        (ceil_div(hidden, tile.rows),),
        *(middle, ids, shares, *down.arguments(card, in_nibbles), residual, out),
        *(hidden, width, top_k, tile.rows, tile.block),
        **tile.options,
    )
    return out


def _each_pair(
    card: Card, x: Tensor, ids: Tensor, up: Product, down: Product, norm: Norm | None
) -> Tensor:
    """[tokens * top_k, hidden]: what each chosen expert makes of its token."""
    (count, top_k), (size, hidden, width), pairs = ids.shape, down.stack.shape, ids.numel()
    shapes = grouped_tiles(card, (up.stack, down.stack), power_of_two(count) * top_k / size)
    tokens = shapes[0].tokens
    most_tiles = min(pairs, size + pairs // tokens)
    lists, tiles = card.indices(size, pairs), card.indices(most_tiles, 3)
    normed = x.new_empty(count, up.padded_inputs)
    card.launch(
        sort_pairs,
        (ceil_div(pairs, SORTED.value) + count,),
        *(ids, lists, tiles, card.counters(size * APART.value + 1), pairs, most_tiles),
        *(x, normed, *(norm or (None, None, None)), hidden, up.padded_inputs),
        *(is_mxfp4(up.stack), size, tokens),
        num_warps=8,
    )
    middle, results = x.new_empty(pairs, down.padded_inputs), x.new_empty(pairs, hidden)
    for source, product, target, outputs, per_row, spread, tile in (
        (normed, up, middle, width, top_k, is_mxfp4(down.stack), shapes[0]),
        (middle, down, results, hidden, 1, False, shapes[1]),
    ):
        rows = target.shape[1] * (2 if product.gate else 1)
        card.launch(
            grouped_product,
            (most_tiles * ceil_div(rows, tile.rows),),
            *(source, *product.arguments(card, is_mxfp4), target, lists, tiles, pairs, per_row),
            *(product.stack.shape[2], source.shape[1], outputs, target.shape[1]),
            *(product.gate, spread, tokens, tile.rows, tile.block, tile.warps),
            **tile.options,
        )
    return results
