"""How attention is cut into programs, from its shapes and the card's properties alone."""

from fleetwing.core.cache import CacheSpec
from fleetwing.kernels.cuda.card import Card, power_of_two
from fleetwing.kernels.cuda.tiles import Tile

# For each head size that Hopper's kernel takes: the rows of a tile, and the keys in a turn.
HOPPER_TILES = {64: (128, 128), 128: (128, 128), 256: (128, 64), 512: (64, 32)}
HALVES = ("bfloat16", "float16")


def tile_rows(card: Card, spec: CacheSpec) -> int:
    """A row is one query head of one token."""
    dim, halves = spec.head_dim, spec.dtype in HALVES
    rows = 128 if halves and dim <= 128 else 64 if dim <= 256 else 32
    if halves and card.gluon and dim in HOPPER_TILES:
        rows = HOPPER_TILES[dim][0]
    return max(rows, power_of_two(spec.heads // spec.kv_heads))


def fills_card(entries: int, kv_heads: int) -> bool:
    """Whether decoding is cut into as many pieces as the card holds at once. Fewer rows would
    spend too long on merging them."""
    return power_of_two(entries) * kv_heads >= 256


def suits_hopper_pieces(card: Card, spec: CacheSpec, entries: int) -> bool:
    """Whether Hopper's kernel for pieces takes this cache, and has enough rows to be the faster."""
    fits = spec.dtype in HALVES and spec.head_dim == 128 and spec.heads <= 16 * spec.kv_heads
    return card.gluon and fits and fills_card(entries, spec.kv_heads)


def piece_tile(streamed: bool, rows: int, dim: int, itemsize: int) -> Tile:
    """For one token's attention. `block` counts keys."""
    if rows * dim <= 2048:  # One warp can hold it all, and then waits for no other.
        return Tile(1, rows, 64 // itemsize, 1, 1 if streamed else 5)
    fewest = 32 if itemsize == 2 and rows * dim <= 8192 else 16  # As shared memory allows.
    return Tile(1, rows, max(min(16384 // (dim * itemsize), 64), fewest), 4, 3)


def prompt_tile(card: Card, rows: int, dim: int, itemsize: int) -> Tile:
    """For a tile's attention. `block` counts keys."""
    if itemsize == 4:  # Without tensor cores a product is unrolled, and large ones compile slowly.
        return Tile(1, rows, 16, 8, 1)
    block = max(min(8192 // dim, 64), 16)
    # Looking up the slots takes half of the stages, so five of them hold two blocks.
    roomy = card.shared_bytes >= (rows + 7 * block) * dim * itemsize
    warps = 8 if rows * dim >= 16384 else 4
    return Tile(1, rows, block, warps, 5 if roomy else 3 if dim <= 256 else 1)
