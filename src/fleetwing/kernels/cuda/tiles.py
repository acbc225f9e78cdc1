"""How products are cut into programs, from their shapes and the card's properties alone."""

from functools import lru_cache
from typing import NamedTuple

import torch

from fleetwing.kernels.cuda.card import Card, ceil_div, power_of_two
from fleetwing.ops.quantized import Quantized


class Tile(NamedTuple):
    tokens: int
    rows: int  # Of the weight.
    block: int  # Inputs in one turn of the loop.
    warps: int = 4
    stages: int = 1
    splits: int = 1  # Programs that share the inputs of one tile.
    fp8: bool = False  # Tokens are rounded to fp8 too.

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages}


def vector_tile(rows: int, inputs: int, plain: bool) -> Tile:
    """For one token. The fewer the rows, the more of each a program must have in flight."""
    if not plain:
        return Tile(1, 4 if inputs <= 4096 else 8, 1024, 4)
    if rows >= 4096 and inputs <= 4096:
        return Tile(1, 4, 1024, 4) if inputs > 1024 else Tile(1, 4, 512, 2)
    block = max(min(power_of_two(inputs), 2048 if inputs <= 4096 else 4096), 256)
    return Tile(1, 2, block, min(block // 256, 4))


@lru_cache(maxsize=1024)
def linear_tile(card: Card, tokens: int, rows: int, inputs: int, itemsize: int) -> Tile | None:
    """For up to `tokens` tokens, a power of two. None leaves the product to cuBLAS."""
    if tokens > (256 if card.gluon and inputs % 128 == 0 else 64) or itemsize > 2:
        return None
    tokens = max(tokens, 16)
    if rows > 128 * card.multiprocessors:  # Several waves of programs.
        if tokens == 256:
            return None
        if tokens == 128:
            return Tile(tokens, 128, 128, 8, 3)
        # A short pipeline lets two programs share a multiprocessor.
        return fit(card, Tile(tokens, 64, 128, 4, 4 if tokens <= 32 else 3), itemsize)
    large = rows * inputs >= 1 << 24
    tile = _spread(card, Tile(tokens, 64, 128, 4, 6 if large else 4), rows, inputs)
    return None if tokens == 256 and (large or tile.tokens == 256) else fit(card, tile, itemsize)


def quantized_tile(card: Card, tokens: int, weight: Quantized, itemsize: int) -> Tile | None:
    """As `linear_tile`. Decoding the whole weight for cuBLAS pays only with many tokens."""
    rows, inputs = weight.shape
    if tokens > 16 and multiplies_in_fp8(card, weight):
        if not card.gluon or inputs % 256 or tokens > 128:
            return None
        tile = linear_tile(card, tokens, rows, inputs // 2, 2)  # As many bytes.
        return tile and tile._replace(block=2 * tile.block, fp8=True)
    if tokens > 256:
        return None
    tile = Tile(min(max(tokens, 16), 64), 64, 128 if itemsize == 2 else 32, 4, 4)
    if tokens <= 64:
        tile = _spread(card, tile, rows, inputs, waves=2)
    return fit(card, tile, itemsize)


def multiplies_in_fp8(card: Card, weight: Quantized) -> bool:
    """Whether more than 16 tokens are rounded to fp8 too, so that no weight need be decoded."""
    return (
        card.hopper
        and (weight.values.dtype, weight.dtype) == (torch.float8_e4m3fn, torch.bfloat16)
        and weight.scales.shape[1] == 1
        and all(size % 16 == 0 for size in weight.shape)
    )


def _spread(card: Card, tile: Tile, rows: int, inputs: int, waves: int = 1) -> Tile:
    """Halve the tile until every multiprocessor has one. Splitting inputs costs a merge, and
    splitting tokens costs reading the weights again from the L2 cache."""
    programs = ceil_div(rows, tile.rows)
    while 2 * programs <= waves * card.multiprocessors:
        span = inputs // tile.splits
        divides = inputs % (2 * tile.splits * tile.block) == 0
        long = span > 4096 or (span == 4096 and tile.tokens <= 64)
        if tile.tokens > 16 and waves == 1 and not (divides and long):
            tile = tile._replace(tokens=tile.tokens // 2)
        elif divides and span >= (2048 if tile.splits == 1 else 1024):
            tile = tile._replace(splits=2 * tile.splits)
        else:
            break
        programs *= 2
    return tile


def down_tile(width: int) -> Tile:
    """For one token's last expert product. A program takes these rows of every chosen expert."""
    return Tile(1, 4, 256) if width <= 1024 else Tile(1, 2, 1024)


def expert_tile(card: Card, load: float, itemsize: int, plain: bool) -> Tile:
    """For experts that get `load` tokens each, on average."""
    if load <= 8 or itemsize > 2:
        return fit(card, Tile(16, 64, 128, 4, 4), itemsize)
    if load <= 16:
        return fit(card, Tile(32, 64, 128, 4, 4), itemsize)
    if load <= 32 or not (card.hopper and plain):
        return fit(card, Tile(64, 128, 64, 4, 4), itemsize)
    return fit(card, Tile(128, 256, 64, 8, 4), itemsize)


def fit(card: Card, tile: Tile, itemsize: int) -> Tile:
    """Shorten the pipeline to what shared memory holds."""
    stage = (tile.tokens + tile.rows) * tile.block * itemsize
    return tile._replace(stages=min(tile.stages, (card.shared_bytes - 4096) // stage))


def piece_tile(streamed: bool, rows: int, dim: int, itemsize: int) -> Tile:
    """For one token's attention. `block` counts keys."""
    if rows * dim <= 2048:  # One warp can hold it all, and then waits for no other.
        return Tile(1, rows, 64 // itemsize, 1, 1 if streamed else 5)
    return Tile(1, rows, max(min(16384 // (dim * itemsize), 64), 16), 4, 3)


def prompt_tile(card: Card, rows: int, dim: int, itemsize: int) -> Tile:
    """For a tile's attention. `block` counts keys."""
    if itemsize == 4:  # Without tensor cores a product is unrolled, and large ones compile slowly.
        return Tile(1, rows, 16, 8, 1)
    block = max(min(8192 // dim, 64), 16)
    # Looking up the slots takes half of the stages, so five of them hold two blocks.
    roomy = card.shared_bytes >= (rows + 7 * block) * dim * itemsize
    warps = 8 if rows * dim >= 16384 else 4
    return Tile(1, rows, block, warps, 5 if roomy else 3 if dim <= 256 else 1)
