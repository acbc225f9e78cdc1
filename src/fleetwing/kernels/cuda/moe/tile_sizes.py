"""The experts' tile sizes, chosen from shapes and the GPU's properties without autotuning."""

from fleetwing.kernels.cuda.device_info import DeviceInfo, power_of_two
from fleetwing.kernels.cuda.gemm.tile_sizes import (
    fit_shared_memory,
    gemv_tile,
    multiplies_in_block_fp8,
    packed_gemv_tile,
)
from fleetwing.kernels.cuda.quant.packed import is_packed, uses_packed_gemv
from fleetwing.kernels.cuda.tile import Tile
from fleetwing.ops.quantized import FP8_BLOCK, Quantized, Rows


def is_mxfp4(stack: Rows) -> bool:
    return isinstance(stack, Quantized) and stack.format == "mxfp4"


def uses_4bit_gemv(stack: Rows) -> bool:
    """Whether `gemv_4bit_loop` supports these weights."""
    return (
        isinstance(stack, Quantized) and stack.format in ("int4", "mxfp4") and stack.group % 32 == 0
    )


def up_tile(stack: Rows, top_k: int) -> Tile:
    """The tile of `moe_gemv_up`."""
    _, rows, inputs = stack.shape
    if uses_packed_gemv(stack):
        return packed_gemv_tile(stack)
    if uses_4bit_gemv(stack):
        # One iteration, if no lane is then idle.
        block = inputs if inputs in (2048, 4096) else 1024
        return Tile(1, 16 if block == 2048 else 8, block, block // 1024)
    return gemv_tile(rows * top_k, inputs, not isinstance(stack, Quantized))


def down_tile(stack: Rows, top_k: int) -> Tile:
    """The tile of `moe_gemv_down`. A program takes these rows of every chosen expert."""
    choices = power_of_two(top_k)
    if uses_packed_gemv(stack):
        block = min(power_of_two(stack.shape[2]), max(2048 // choices, 256))
        return Tile(1, 4, block, min(max(choices * block // 512, 1), 8))
    if uses_4bit_gemv(stack):
        block = min(power_of_two(stack.shape[2]), 1024, max(4096 // choices, 256))
        return Tile(1, 4, block, min(max(choices * block // 1024, 1), 8))
    # Rows times choices are padded to a power of two, which shared experts would leave half empty.
    if stack.shape[2] > 1024 and (top_k <= 4 or top_k == choices):
        return Tile(1, 2, 1024)
    if stack.shape[2] > 1024 and top_k == 5:
        return Tile(1, 3, 512)
    return Tile(1, min(max(32 // top_k, 1), 4), 256)


def _block_fp8_tile(load: float) -> Tile:
    tokens = 16 if load <= 8 else 32 if load <= 16 else 64
    return Tile(tokens, 64 if tokens < 64 else 128, FP8_BLOCK, 4, 4, fp8="group")


def persistent_tile(
    gpu: DeviceInfo, stacks: tuple[Rows, Rows], tokens: int, top_k: float
) -> Tile | None:
    """The tile of the kernel in grouped_hopper.py, or None where `grouped_tiles` applies.

    While most experts' tokens fit one tile of 64, the step is bound by reading the weights, and
    smaller jobs keep memory busy until its end.
    """
    size, hidden, width = stacks[1].shape
    plain = not any(isinstance(stack, Quantized) for stack in stacks)
    fits = all(length % 8 == 0 and length >= 256 for length in (hidden, width))
    if not (gpu.gluon and plain and fits and stacks[0].dtype.itemsize == 2):
        return None
    load = power_of_two(tokens) * top_k / size
    return Tile(128, 256, 64, 4, 4) if load > 32 else Tile(64, 128, 128, 4, 4)


def grouped_tiles(
    gpu: DeviceInfo, stacks: tuple[Rows, Rows], tokens: int, top_k: float
) -> tuple[Tile, Tile]:
    """The up and down tiles, with equal `tokens`, for a step of this many tokens.

    A decode step of a few hundred tokens reads nearly every expert, and is bound by that: on an
    H100 these tiles come within a tenth of the memory's limit, and no other is faster. `top_k` is
    how many of these stacks' experts a token takes on average.
    """
    load = power_of_two(tokens) * top_k / stacks[0].shape[0]  # Tokens for the average expert.
    block_fp8 = all(multiplies_in_block_fp8(gpu, stack, FP8_BLOCK) for stack in stacks)
    if block_fp8 and (tokens > 16 or gpu.invariant):
        return _block_fp8_tile(load), _block_fp8_tile(load)
    itemsize = stacks[0].dtype.itemsize
    plain = not any(isinstance(stack, Quantized) for stack in stacks)
    if load <= 8 or itemsize > 2:
        tile = Tile(16, 64, 128, 4, 4)
    elif load <= 16:
        tile = Tile(32, 64, 128, 4, 4)
    elif load <= 32 or not (gpu.hopper and (plain or all(map(is_mxfp4, stacks)))):
        tile = Tile(64, 128, 64, 4, 4)
    else:
        tile = Tile(128, 256, 64, 8, 4) if plain else Tile(128, 128, 128, 8, 3)
    if any(map(is_packed, stacks)):
        tile = tile._replace(stages=2)
    packed = tile._replace(block=256 if tile.tokens == 16 and itemsize == 2 else 128, stages=3)
    up, down = (
        packed if is_mxfp4(stack) else fit_shared_memory(gpu, tile, itemsize) for stack in stacks
    )
    return up, down
