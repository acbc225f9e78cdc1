"""How attention is cut into programs, from its shapes and the card's properties alone."""

from fleetwing.core.cache import CacheSpec
from fleetwing.kernels.cuda.card import Card, power_of_two
from fleetwing.kernels.cuda.tiles import Tile


def tile_rows(card: Card, spec: CacheSpec) -> int:
    """A row is one query head of one token."""
    halves = spec.dtype in ("bfloat16", "float16")
    if halves and spec.head_dim <= (256 if card.gluon else 128):
        rows = 128
    else:
        rows = 64 if spec.head_dim <= 256 else 32
    return max(rows, power_of_two(spec.heads // spec.kv_heads))


def hopper_block(dim: int) -> int:
    """Keys in a turn of Hopper's kernel. Registers hold their scores beside a row's sums."""
    return 128 if dim <= 128 else 64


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
