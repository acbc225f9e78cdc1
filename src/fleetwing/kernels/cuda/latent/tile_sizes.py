"""Latent attention's tile sizes, chosen from shapes and the GPU's properties."""

import torch
from torch import Tensor

from fleetwing.core.cache import CacheSpec
from fleetwing.kernels.cuda.device_info import DeviceInfo, ceil_div, power_of_two
from fleetwing.kernels.cuda.tile import Tile
from fleetwing.ops.latent_attention import LatentRows, LatentShape

MAX_HEADS = 64  # Of one program: two warpgroups' registers hold no more accumulators.


def expanded_spec(shape: LatentShape, dtype: torch.dtype) -> CacheSpec:
    """Expanded keys and values as an ordinary KV cache, in which both are padded to one size."""
    dim = max(power_of_two(max(shape.nope_dim + shape.rope_dim, shape.value_dim)), 16)
    return CacheSpec(shape.heads, shape.heads, dim, str(dtype).removeprefix("torch."))


def suits_hopper(gpu: DeviceInfo, shape: LatentShape, cache: LatentRows, q: Tensor) -> bool:
    """Whether Hopper's kernel for absorbed attention supports this cache."""
    same = cache.rope_keys.dtype == q.dtype
    return gpu.gluon and same and q.itemsize == 2 and (shape.rank, shape.rope_dim) == (512, 64)


def hopper_tile(heads: int, quantized: bool) -> Tile:
    """The tile of Hopper's kernel for absorbed attention. `rows` counts heads, and `block` keys."""
    rows = min(max(power_of_two(heads), 16), MAX_HEADS)
    # A warpgroup has registers for 32 heads, or for 16 if it also dequantizes.
    return Tile(1, rows, 64, 8 if rows > (16 if quantized else 32) else 4)


def absorbed_tile(gpu: DeviceInfo, heads: int, itemsize: int) -> Tile:
    """The tile of the Triton kernel for absorbed attention."""
    if itemsize == 4:  # Without tensor cores a dot is unrolled, and large ones compile slowly.
        return Tile(1, 16, 16, 8, 1)
    return Tile(1, 32, 64, 4, 1) if gpu.hopper and heads > 16 else Tile(1, 16, 32, 4, 1)


def lane_count(gpu: DeviceInfo, heads: int) -> int:
    """The lanes that fill the GPU. In Triton, it takes two programs on an SM to hide the loads."""
    if heads <= 16 and not gpu.gluon:
        return 2 * gpu.multiprocessors
    return max(gpu.multiprocessors // ceil_div(heads, MAX_HEADS), 1)


def projection_tile(gpu: DeviceInfo, tokens: int, itemsize: int) -> Tile:
    """The tile that absorbs the key projection into the queries. `rows` counts outputs."""
    if itemsize == 4:
        return Tile(16, 16, 0)
    return Tile(16 if tokens <= 64 and not gpu.invariant else 64, 64, 0)


def merge_tile(itemsize: int) -> Tile:
    """The tile that merges partials and projects them to values. `block` counts partials."""
    return Tile(16, 16, 16, 8) if itemsize == 4 else Tile(16, 32, 32, 4)


def expansion_tile(dim: int, itemsize: int) -> Tile:
    """The tile of the GEMM that expands latents. Two programs fit one SM on Hopper."""
    return Tile(0, 16, 16, 8, 1) if itemsize == 4 else Tile(0, min(dim, 128), 64, 4, 3)
