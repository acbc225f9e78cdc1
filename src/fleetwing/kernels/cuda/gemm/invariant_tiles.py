"""A linear's kernel and tile where a token's result must not depend on the size of its step.

Tensor cores give the same sums for any tile, and for either order of the operands, if they take the
inputs in the same order. So the token count may choose the tile. Only the weight may choose what
changes the arithmetic: the split of the inputs, where scales are applied, and whether activations
are quantized. That rules out cuBLAS and the one-token kernels.
"""

from fleetwing.kernels.cuda.device_info import DeviceInfo, ceil_div, power_of_two
from fleetwing.kernels.cuda.gemm import tile_sizes
from fleetwing.kernels.cuda.quant.packed import is_packed
from fleetwing.kernels.cuda.tile import Tile
from fleetwing.ops.quantized import FP8_BLOCK, Quantized, Rows


def invariant_tile(gpu: DeviceInfo, count: int, weight: Rows, itemsize: int, gated: bool) -> Tile:
    """As `choose_tile`."""
    (rows, inputs), tokens = weight.shape, min(power_of_two(count), tile_sizes.MAX_TILED_TOKENS)
    if gpu.gluon and itemsize == 2 and not is_packed(weight):
        if not isinstance(weight, Quantized):
            if inputs % 8 == 0:
                return _unsplit_tile(gpu, tokens, rows, inputs)
        elif tile_sizes.multiplies_in_fp8(gpu, weight):
            tile = _unsplit_tile(gpu, tokens, rows, inputs // 2)  # Same bytes.
            return tile._replace(block=2 * tile.block, fp8="token")
        elif tile_sizes.multiplies_in_block_fp8(gpu, weight, 2 * FP8_BLOCK if gated else 8):
            return tile_sizes.in_block_fp8(gpu, _unsplit_tile(gpu, tokens, rows, inputs // 2))
        elif inputs % 64 == 0 and weight.group >= 16:
            return _dequant_tile(gpu, tokens, weight)
    fewest, own = (tile_sizes.packed_tile(gpu, n, rows, inputs, itemsize) for n in (16, tokens))
    return own._replace(splits=fewest.splits)


def _unsplit_tile(gpu: DeviceInfo, tokens: int, rows: int, inputs: int) -> Tile:
    """The tile for 16-bit weights. Only tokens and rows are divided among the programs."""
    programs = ceil_div(rows, 64)
    if inputs % 128 or (tokens > 128 and tokens // 64 * programs > gpu.multiprocessors):
        return tile_sizes.persistent_tile(gpu, max(tokens, 128), rows)
    if programs > 2 * gpu.multiprocessors:
        return tile_sizes.many_waves_tile(gpu, Tile(max(tokens, 16), 64, 128, kernel="small_batch"))
    height = min(max(tokens, 16), 128)
    while height > 16 and 2 * tokens // height * programs <= gpu.multiprocessors:
        height //= 2
    block = 256 if height <= 32 and inputs % 256 == 0 else 128
    tile = Tile(height, 64, block, stages=min(inputs // block, 9), kernel="small_batch")
    return tile_sizes.fit_shared_memory(gpu, tile, 2)


def _dequant_tile(gpu: DeviceInfo, tokens: int, weight: Quantized) -> Tile:
    """Every step is split as the smallest are, which need that to fill the GPU."""
    fewest, own = (tile_sizes.dequant_tile(gpu, n, weight) for n in (16, tokens))
    span = weight.shape[1] // fewest.splits
    # A sum is scaled at the end of each group, and of each block that lies within one.
    block = min(own.block, span & -span, 128 if weight.group > 128 else 256)
    return own._replace(block=block, splits=fewest.splits)
