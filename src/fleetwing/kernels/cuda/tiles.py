"""How products are cut into programs, from their shapes and the card's properties alone."""

from functools import lru_cache
from typing import Literal, NamedTuple

import torch

from fleetwing.kernels.cuda.card import Card, ceil_div, power_of_two
from fleetwing.ops.quantized import Quantized, Rows

MOST_TOKENS = 4096  # Larger steps take the same tiles, since start-up rehearses only one of them.


class Tile(NamedTuple):
    tokens: int
    rows: int  # Of the weight.
    block: int  # Inputs in one turn of the loop.
    warps: int = 4
    stages: int = 1
    splits: int = 1  # Programs that share the inputs of one tile.
    fp8: bool = False  # Tokens are rounded to fp8 too.
    kernel: Literal["plain", "few", "many"] = "plain"  # The others are Hopper's, in Gluon.

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages}


def choose_tile(card: Card, count: int, weight: Rows, itemsize: int, gated: bool) -> Tile | None:
    """For `count` tokens of `itemsize` bytes a number. None leaves the product to cuBLAS."""
    (rows, inputs), tokens = weight.shape, min(power_of_two(count), MOST_TOKENS)
    if not isinstance(weight, Quantized):
        if count == 1:
            return vector_tile(rows, inputs, True)
        tile = _plain_tile(card, tokens, rows, inputs, itemsize)
        # cuBLAS multiplies a little faster, but would leave the gate to a pass of its own.
        fusing = gated and card.gluon and itemsize == 2 and inputs % 8 == 0
        pays = tokens > 1024 or (tokens > 128 and _waves(card, tokens, rows) <= 1)
        return tile or (_many_tile(card, tokens, rows, fp8=False) if fusing and pays else None)
    if count == 1:
        if weight.zeros is not None and weight.group >= 32 and inputs > 1024:
            block = min(power_of_two(inputs), 4096)
            return Tile(1, 8, block, block // 1024)  # For `nibble_product`.
        return vector_tile(rows, inputs, False)
    if tokens > 16 and multiplies_in_fp8(card, weight):
        return _fp8_tile(card, tokens, rows, inputs) if card.gluon else None
    if tokens > 256:  # Only now does it pay to decode the whole weight.
        return None
    if card.gluon and itemsize == 2 and inputs % 64 == 0 and weight.group >= 16:
        return _decoding_tile(card, tokens, weight)
    tile = Tile(min(max(tokens, 16), 64), 64, 128 if itemsize == 2 else 32, 4, 4)
    return fit(card, _spread(card, tile, rows, inputs, waves=2) if tokens <= 64 else tile, itemsize)


def vector_tile(rows: int, inputs: int, plain: bool) -> Tile:
    """For one token. The fewer the rows, the more of each a program must have in flight."""
    if not plain:
        return Tile(1, 4 if inputs <= 4096 else 8, 1024, 4)
    if rows >= 4096 and inputs <= 4096:
        narrow = inputs <= 1024 or inputs % 1024 == 512  # Else the last turn would be half empty.
        return Tile(1, 4, 512, 2) if narrow else Tile(1, 4, 1024, 4)
    if rows >= 2 * inputs > 8192:
        return Tile(1, 2, 1024, 4)
    block = max(min(power_of_two(inputs), 2048 if inputs <= 4096 else 4096), 256)
    return Tile(1, 2 if block > 256 else 4, block, min(block // 256, 4))


@lru_cache(maxsize=1024)
def _plain_tile(card: Card, tokens: int, rows: int, inputs: int, itemsize: int) -> Tile | None:
    gluon = card.gluon and inputs % 128 == 0
    if tokens > (256 if gluon else 64) or itemsize > 2:
        return None
    tile = Tile(max(tokens, 16), 64, 128, kernel="few" if gluon else "plain")
    if rows > 128 * card.multiprocessors:  # Several waves of programs.
        if tokens == 256:
            return None
        if tokens == 128:
            return tile._replace(rows=128, warps=8, stages=3)
        # A short pipeline lets two programs share a multiprocessor.
        return fit(card, tile._replace(stages=4 if tokens <= 32 else 3), itemsize)
    large = rows * inputs >= 1 << 24
    tile = _spread(card, tile._replace(stages=6 if large else 4), rows, inputs)
    if tokens == 256 and (large or tile.tokens == 256):
        return None
    if gluon:  # It has a multiprocessor to itself, and can hold many weights before tokens exist.
        span = inputs // tile.splits
        block = 256 if tile.tokens <= 32 and not large and span % 256 == 0 else 128
        tile = tile._replace(block=block, stages=min(span // block, 9))
    return fit(card, tile, itemsize)


def _fp8_tile(card: Card, tokens: int, rows: int, inputs: int) -> Tile | None:
    if tokens > 128:
        return _many_tile(card, tokens, rows, fp8=True)
    tile = None if inputs % 256 else _plain_tile(card, tokens, rows, inputs // 2, 2)  # Same bytes.
    return tile and tile._replace(block=2 * tile.block, fp8=True)


def _many_tile(card: Card, tokens: int, rows: int, fp8: bool) -> Tile | None:
    """Programs work in waves, and the last is seldom full. So either one wave does it all, with the
    widest tile that nearly fills the card, or there must be several."""
    waves = _waves(card, tokens, rows)
    if tokens > 512 and waves < 3.5:
        return None
    width, stages = (256, 4) if waves > 0.7 else (128, 6) if waves > 0.35 else (64, 8)
    return Tile(128, width, 128 if fp8 else 64, 8, stages, fp8=fp8, kernel="many")


def _waves(card: Card, tokens: int, rows: int) -> float:
    """Of the widest tiles for many tokens."""
    return tokens // 128 * ceil_div(rows, 256) / card.multiprocessors


def _decoding_tile(card: Card, tokens: int, weight: Quantized) -> Tile:
    """A program decodes and multiplies in turn, so a multiprocessor needs several to stay busy."""
    rows, inputs = weight.shape
    nibbles, wide = weight.zeros is not None, rows > 128 * card.multiprocessors
    grouped = nibbles or weight.group < inputs
    if tokens <= 16:
        block, stages = (256, 3) if nibbles else (128, 4 if wide else 5)
        tile = Tile(max(tokens, 8), 64, block, 4, stages)
    elif tokens == 32:
        block, stages = (128, 4 if nibbles else 3) if wide else (256, 2 if nibbles else 3)
        tile = Tile(32, 64, block, 4, stages)
    elif tokens == 64:
        tile = Tile(64, 128, 128, 4, 4) if wide else Tile(64, 64, 256, 4, 2)
    elif grouped:  # A group's sums take as many registers again.
        tile = Tile(128, 64, 128, 4, 3)
    else:
        tile = Tile(128, 128 if wide else 64, 64, 4, 4)
    block = min(tile.block, inputs & -inputs, 4 * weight.group)
    programs = ceil_div(rows, tile.rows) * ceil_div(tokens, tile.tokens)
    room = card.multiprocessors * (4 if tokens <= (32 if nibbles else 16) else 2)
    most = min(room // programs, inputs // 512, 8 if nibbles or inputs > 4096 else 4)
    splits = max(n for n in (1, 2, 4, 8) if n == 1 or (n <= most and inputs % (n * block) == 0))
    return tile._replace(block=block, splits=splits, kernel="few")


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


def fit(card: Card, tile: Tile, itemsize: int) -> Tile:
    """Shorten the pipeline to what shared memory holds."""
    stage = (tile.tokens + tile.rows) * tile.block * itemsize
    return tile._replace(stages=min(tile.stages, (card.shared_bytes - 4096) // stage))
