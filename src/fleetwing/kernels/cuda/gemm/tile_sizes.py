"""A linear's kernel and tile, chosen from shapes and the GPU's properties without autotuning."""

from functools import lru_cache

import torch

from fleetwing.kernels.cuda.device_info import DeviceInfo, ceil_div, power_of_two
from fleetwing.kernels.cuda.quant.packed import is_packed, uses_packed_gemv
from fleetwing.kernels.cuda.tile import Tile
from fleetwing.ops.quantized import FP8_BLOCK, Quantized, Rows

MAX_TILED_TOKENS = 4096  # Larger steps share these tiles, since warm-up runs only one such size.


def choose_tile(
    gpu: DeviceInfo, count: int, weight: Rows, itemsize: int, gated: bool
) -> Tile | None:
    """The tile for `count` tokens whose elements have `itemsize` bytes, or None for cuBLAS."""
    (rows, inputs), tokens = weight.shape, min(power_of_two(count), MAX_TILED_TOKENS)
    if not isinstance(weight, Quantized):
        if count == 1:
            return gemv_tile(rows, inputs, True)
        tile = _unquantized_tile(gpu, tokens, rows, inputs, itemsize)
        # cuBLAS multiplies a little faster, but needs a separate pass for the gated activation.
        fusing = gated and gpu.gluon and itemsize == 2 and inputs % 8 == 0
        pays = tokens > 1024 or (tokens > 128 and _waves(gpu, tokens, rows) <= 1)
        return tile or (_large_batch_tile(gpu, tokens, rows) if fusing and pays else None)
    if count == 1:
        if uses_packed_gemv(weight):
            return packed_gemv_tile(weight)
        if weight.zeros is not None and weight.group >= 32 and inputs > 1024:
            block = min(power_of_two(inputs), 4096)
            return Tile(1, 8, block, block // 1024)  # For `gemv_int4_loop`.
        return gemv_tile(rows, inputs, False)
    if tokens > 16 and multiplies_in_fp8(gpu, weight):
        return _fp8_tile(gpu, tokens, rows, inputs) if gpu.gluon else None
    if tokens > 16 and multiplies_in_block_fp8(gpu, weight, 2 * FP8_BLOCK if gated else 8):
        return _block_fp8_tile(gpu, tokens, rows, inputs)
    if tokens > 256:  # From here it pays to dequantize the whole weight for cuBLAS.
        return None
    if is_packed(weight):
        return packed_tile(gpu, tokens, rows, inputs, itemsize)
    if gpu.gluon and itemsize == 2 and inputs % 64 == 0 and weight.group >= 16:
        return dequant_tile(gpu, tokens, weight)
    tile = Tile(min(max(tokens, 16), 64), 64, 128 if itemsize == 2 else 32, 4, 4)
    return fit_shared_memory(
        gpu,
        _split_to_fill_gpu(gpu, tile, rows, inputs, waves=2) if tokens <= 64 else tile,
        itemsize,
    )


def gemv_tile(rows: int, inputs: int, plain: bool) -> Tile:
    """The tile for one token. `plain` means unquantized weights.

    The fewer rows the matrix has, the more of each row a program must load at once.
    """
    if not plain:
        return Tile(1, 4 if inputs <= 4096 else 8, 1024, 4)
    if rows >= 4096 and inputs <= 4096:
        narrow = inputs <= 1024 or inputs % 1024 == 512  # Or the last block would be half empty.
        return Tile(1, 4, 512, 2) if narrow else Tile(1, 4, 1024, 4)
    if rows >= 2 * inputs > 8192:
        return Tile(1, 2, 1024, 4)
    block = max(min(power_of_two(inputs), 2048 if inputs <= 4096 else 4096), 256)
    return Tile(1, 2 if block > 256 else 4, block, min(block // 256, 4))


def packed_gemv_tile(weight: Rows) -> Tile:
    """The tile for `gemv_packed_loop`. A warp takes 512 inputs at a time.

    Codes narrower than a byte make it bound by instructions, so more rows share each input's.
    """
    assert isinstance(weight, Quantized)
    block = min(max(power_of_two(weight.shape[-1]), 512), 2048)
    return Tile(1, 4 if weight.bits == 8 else 8, block, block // 512)


def packed_tile(gpu: DeviceInfo, tokens: int, rows: int, inputs: int, itemsize: int) -> Tile:
    """The tile for `gemm_packed_loop`, which needs several programs on an SM to hide its loads."""
    tile = Tile(min(max(tokens, 16), 128), 64, 128 if itemsize == 2 else 32, 4, 2)
    return _split_to_fill_gpu(gpu, tile, rows, inputs, waves=4 if tokens <= 64 else 2)


@lru_cache(maxsize=1024)
def _unquantized_tile(
    gpu: DeviceInfo, tokens: int, rows: int, inputs: int, itemsize: int
) -> Tile | None:
    """The small-batch tile for 16-bit weights, or None where cuBLAS is as fast.

    Above 128 tokens that is the case for all but small matrices.
    """
    gluon = gpu.gluon and inputs % 128 == 0
    if tokens > (256 if gluon else 64) or itemsize > 2:
        return None
    tile = Tile(max(tokens, 16), 64, 128, kernel="small_batch" if gluon else "triton")
    if rows > 128 * gpu.multiprocessors:  # Several waves of programs.
        return None if tokens == 256 else many_waves_tile(gpu, tile)
    large = rows * inputs >= 1 << 24
    tile = _split_to_fill_gpu(gpu, tile._replace(stages=6 if large else 4), rows, inputs)
    if tokens == 256 and (large or tile.tokens == 256):
        return None
    if gluon:  # A program has an SM to itself, so it can prefetch many weights before the PDL wait.
        span = inputs // tile.splits
        block = 256 if tile.tokens <= 32 and not large and span % 256 == 0 else 128
        tile = tile._replace(block=block, stages=min(span // block, 9))
    return fit_shared_memory(gpu, tile, itemsize)


def many_waves_tile(gpu: DeviceInfo, tile: Tile) -> Tile:
    """Adapt a small-batch tile to a 16-bit matrix that takes several waves of programs."""
    if tile.tokens == 128:
        return tile._replace(rows=128, warps=8, stages=3)
    # A short pipeline lets two programs share an SM.
    return fit_shared_memory(gpu, tile._replace(stages=4 if tile.tokens <= 32 else 3), 2)


def _fp8_tile(gpu: DeviceInfo, tokens: int, rows: int, inputs: int) -> Tile | None:
    """The tile for fp8 activations and fp8 weights, which has the bytes of a 16-bit tile."""
    if tokens > 128:
        tile = _large_batch_tile(gpu, tokens, rows)
    else:
        tile = None if inputs % 256 else _unquantized_tile(gpu, tokens, rows, inputs // 2, 2)
    return tile and tile._replace(block=2 * tile.block, fp8="token")


def _block_fp8_tile(gpu: DeviceInfo, tokens: int, rows: int, inputs: int) -> Tile:
    """The tile for fp8 activations and block fp8 weights, for which cuBLAS is no way out."""
    small = tokens <= 128 and inputs % 256 == 0
    tile = _unquantized_tile(gpu, tokens, rows, inputs // 2, 2) if small else None
    return in_block_fp8(gpu, tile or persistent_tile(gpu, max(tokens, 128), rows))


def in_block_fp8(gpu: DeviceInfo, tile: Tile) -> Tile:
    """The block fp8 tile with the bytes of this 16-bit one."""
    tile = tile._replace(block=2 * tile.block, fp8="group")
    if tile.kernel == "large_batch":
        return tile._replace(warps=8)  # Its two consumers always take half of the tokens each.
    stage = (tile.tokens + tile.rows) * (tile.block + 4 * tile.block // FP8_BLOCK)  # With scales.
    return tile._replace(stages=min(tile.stages, (gpu.shared_bytes - 4096) // stage))


def _large_batch_tile(gpu: DeviceInfo, tokens: int, rows: int) -> Tile | None:
    """The persistent kernel's tile, or None if a part-filled last wave would cost too much.

    Either one wave does everything, or there must be several waves.
    """
    wasteful = tokens > 512 and _waves(gpu, tokens, rows) < 3.5
    return None if wasteful else persistent_tile(gpu, tokens, rows)


def persistent_tile(gpu: DeviceInfo, tokens: int, rows: int) -> Tile:
    """The widest 16-bit tile of the persistent kernel that nearly fills the GPU."""
    if _waves(gpu, tokens, rows, 64) <= 1:
        return Tile(128, 64, 64, 4, 8, kernel="large_batch")
    width, stages = (256, 4) if _waves(gpu, tokens, rows) > 0.7 else (128, 6)
    return Tile(128, width, 64, 8, stages, kernel="large_batch")


def _waves(gpu: DeviceInfo, tokens: int, rows: int, width: int = 256) -> float:
    """How many waves of programs a large-batch tile of 128 tokens and `width` rows would take."""
    return tokens // 128 * ceil_div(rows, width) / gpu.multiprocessors


def dequant_tile(gpu: DeviceInfo, tokens: int, weight: Quantized) -> Tile:
    """The tile for Hopper's small-batch kernel with quantized weights and 16-bit activations.

    A program alternates between dequantizing and multiplying, so an SM needs several to stay busy.
    """
    rows, inputs = weight.shape
    int4, wide = weight.zeros is not None, rows > 128 * gpu.multiprocessors
    grouped = int4 or weight.group < inputs
    if tokens <= 16:
        block, stages = (256, 3) if int4 else (128, 4 if wide else 5)
        tile = Tile(max(tokens, 8), 64, block, 4, stages)
    elif tokens == 32:
        block, stages = (128, 4 if int4 else 3) if wide else (256, 2 if int4 else 3)
        tile = Tile(32, 64, block, 4, stages)
    elif tokens == 64:
        tile = Tile(64, 128, 128, 4, 4) if wide else Tile(64, 64, 256, 4, 2)
    elif grouped:  # A group's partial sums double the accumulator's registers.
        tile = Tile(128, 64, 128, 4, 3)
    else:
        tile = Tile(128, 128 if wide else 64, 64, 4, 4)
    block = min(tile.block, inputs & -inputs, 4 * weight.group)
    programs = ceil_div(rows, tile.rows) * ceil_div(tokens, tile.tokens)
    room = gpu.multiprocessors * (4 if tokens <= (32 if int4 else 16) else 2)
    most = min(room // programs, inputs // 512, 8 if int4 or inputs > 4096 else 4)
    splits = max(n for n in (1, 2, 4, 8) if n == 1 or (n <= most and inputs % (n * block) == 0))
    return tile._replace(block=block, splits=splits, kernel="small_batch")


def multiplies_in_fp8(gpu: DeviceInfo, weight: Quantized) -> bool:
    """Whether steps above 16 tokens quantize activations to fp8, and dequantize no weights."""
    return (
        gpu.hopper
        and (weight.values.dtype, weight.dtype) == (torch.float8_e4m3fn, torch.bfloat16)
        and weight.scales.shape[1] == 1
        and all(size % 16 == 0 for size in weight.shape)
    )


def multiplies_in_block_fp8(gpu: DeviceInfo, weight: Rows, rows_multiple: int) -> bool:
    """Whether steps above 16 tokens quantize activations to fp8 in groups of FP8_BLOCK.

    The count of rows must be a multiple of `rows_multiple`, so that the up rows, or each expert's,
    begin where a block does.
    """
    return (
        gpu.gluon
        and isinstance(weight, Quantized)
        and (weight.block_rows, weight.group, weight.dtype)
        == (FP8_BLOCK, FP8_BLOCK, torch.bfloat16)
        and weight.shape[-2] % rows_multiple == 0
    )


def _split_to_fill_gpu(gpu: DeviceInfo, tile: Tile, rows: int, inputs: int, waves: int = 1) -> Tile:
    """Halve the tile, along tokens or inputs, until every SM has a program.

    Splitting inputs costs a reduction, and splitting tokens costs rereading the weights from L2.
    """
    programs = ceil_div(rows, tile.rows)
    while 2 * programs <= waves * gpu.multiprocessors:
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


def fit_shared_memory(gpu: DeviceInfo, tile: Tile, itemsize: int) -> Tile:
    """Shorten the pipeline to what shared memory holds."""
    stage = (tile.tokens + tile.rows) * tile.block * itemsize
    return tile._replace(stages=min(tile.stages, (gpu.shared_bytes - 4096) // stage))
