"""How the experts' products are cut into programs."""

from fleetwing.kernels.cuda.card import Card, power_of_two
from fleetwing.kernels.cuda.tiles import Tile, fit, vector_tile
from fleetwing.ops.quantized import Quantized, Rows


def is_mxfp4(stack: Rows) -> bool:
    return isinstance(stack, Quantized) and stack.format == "mxfp4"


def in_nibbles(stack: Rows) -> bool:
    """Whether `nibble_product` reads it."""
    return isinstance(stack, Quantized) and "4" in stack.format and stack.group % 32 == 0


def up_tile(stack: Rows, top_k: int) -> Tile:
    """For one token's first product."""
    _, rows, inputs = stack.shape
    if in_nibbles(stack):
        block = inputs if inputs in (2048, 4096) else 1024  # In one turn, if no lane is then idle.
        return Tile(1, 16 if block == 2048 else 8, block, block // 1024)
    return vector_tile(rows * top_k, inputs, not isinstance(stack, Quantized))


def down_tile(stack: Rows, top_k: int) -> Tile:
    """For one token's last product. A program takes these rows of every chosen expert."""
    if in_nibbles(stack):
        choices = power_of_two(top_k)
        block = min(power_of_two(stack.shape[2]), 1024, max(4096 // choices, 256))
        return Tile(1, 4, block, min(max(choices * block // 1024, 1), 8))
    if stack.shape[2] > 1024:
        return Tile(1, 2, 1024)
    return Tile(1, min(max(32 // top_k, 1), 4), 256)


def grouped_tiles(card: Card, stacks: tuple[Rows, Rows], load: float) -> tuple[Tile, Tile]:
    """For both products, of experts that get `load` tokens each on average. They share `tokens`."""
    itemsize = stacks[0].dtype.itemsize
    plain = not any(isinstance(stack, Quantized) for stack in stacks)
    if load <= 8 or itemsize > 2:
        tile = Tile(16, 64, 128, 4, 4)
    elif load <= 16:
        tile = Tile(32, 64, 128, 4, 4)
    elif load <= 32 or not (card.hopper and (plain or all(map(is_mxfp4, stacks)))):
        tile = Tile(64, 128, 64, 4, 4)
    else:
        tile = Tile(128, 256, 64, 8, 4) if plain else Tile(128, 128, 128, 8, 3)
    packed = tile._replace(block=256 if tile.tokens == 16 and itemsize == 2 else 128, stages=3)
    up, down = (packed if is_mxfp4(stack) else fit(card, tile, itemsize) for stack in stacks)
    return up, down
