"""How products are cut into programs, from their shapes and the card's properties alone."""

from typing import NamedTuple

from fleetwing.kernels.cuda.card import Card, ceil_div, power_of_two


class Tile(NamedTuple):
    tokens: int
    rows: int  # Of the weight.
    block: int  # Inputs in one turn of the loop.
    warps: int = 4
    stages: int = 1
    splits: int = 1  # Programs that share the inputs of one tile.
    prefetch: int = 0  # Inputs of each row that are fetched before the tokens are ready.

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages}


def vector_tile(rows: int, inputs: int) -> Tile:
    block = max(min(power_of_two(inputs), 2048), 256)
    return Tile(1, 4, block, warps=min(block // 256, 4))


def linear_tile(card: Card, tokens: int, rows: int, inputs: int, itemsize: int) -> Tile | None:
    """For up to `tokens` tokens, a power of two. None leaves the product to cuBLAS."""
    if tokens > 64 or itemsize > 2:
        return None
    splits = 1
    while (
        2 * splits * ceil_div(rows, 64) <= 2 * card.multiprocessors
        and inputs % (2 * splits * 512) == 0
    ):
        splits *= 2
    return fit(card, Tile(max(tokens, 16), 64, 128, 4, 4, splits, 512), itemsize)


def expert_tile(card: Card, load: float, itemsize: int) -> Tile:
    """For experts that get `load` tokens each, on average."""
    if load <= 8 or itemsize > 2:
        return fit(card, Tile(16, 64, 128, 4, 4), itemsize)
    if load <= 16:
        return fit(card, Tile(32, 64, 128, 4, 4), itemsize)
    if load <= 64 or not card.hopper:
        return fit(card, Tile(64, 128, 64, 4, 4), itemsize)
    return fit(card, Tile(128, 256, 64, 8, 4), itemsize)


def fit(card: Card, tile: Tile, itemsize: int) -> Tile:
    """Shorten the pipeline to what shared memory holds."""
    stage = (tile.tokens + tile.rows) * tile.block * itemsize
    return tile._replace(stages=min(tile.stages, (card.shared_bytes - 4096) // stage))


def piece_tile(card: Card, rows: int, dim: int, itemsize: int) -> Tile:
    """For one token's attention. `block` counts keys."""
    return Tile(1, rows, max(min(16384 // (dim * itemsize), 64), 16), 4, 3)


def prompt_tile(card: Card, rows: int, dim: int, itemsize: int) -> Tile:
    """For a tile's attention. `block` counts keys."""
    block = max(min(16384 // (dim * itemsize), 64), 16)
    roomy = card.shared_bytes >= (rows + 7 * block) * dim * itemsize
    return Tile(
        1, rows, block, 8 if rows * dim >= 16384 else 4, 3 if roomy else 2 if dim <= 256 else 1
    )
