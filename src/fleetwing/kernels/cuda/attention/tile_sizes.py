"""Attention's tile sizes, chosen from shapes and the GPU's properties without autotuning."""

from fleetwing.core.cache import CacheSpec
from fleetwing.kernels.cuda.device_info import DeviceInfo, power_of_two
from fleetwing.kernels.cuda.tile import Tile

# Head size -> (query rows, keys in one iteration), for Hopper's prefill kernel.
HOPPER_PREFILL_TILES = {64: (128, 128), 128: (128, 128), 256: (128, 64), 512: (64, 32)}
HALF_DTYPES = ("bfloat16", "float16")
BYTE_DTYPES = ("fp8", "int8")


def suits_hopper_8bit(gpu: DeviceInfo, spec: CacheSpec) -> bool:
    """Whether this is an 8-bit cache that Hopper's kernels read."""
    return gpu.gluon and spec.dtype in BYTE_DTYPES and spec.head_dim in (64, 128, 256)


def q_block_rows(gpu: DeviceInfo, spec: CacheSpec) -> int:
    """The rows of a query block. A row is one query head of one token."""
    dim, halves = spec.head_dim, spec.dtype in HALF_DTYPES
    rows = 128 if halves and dim <= 128 else 64 if dim <= 256 else 32
    if (halves and gpu.gluon and dim in HOPPER_PREFILL_TILES) or suits_hopper_8bit(gpu, spec):
        rows = HOPPER_PREFILL_TILES[dim][0]
    return max(rows, power_of_two(spec.heads // spec.kv_heads))


def fills_gpu(entries: int, kv_heads: int) -> bool:
    """Whether decode has enough rows to use as many KV splits as the GPU runs at once.

    With fewer rows, merging that many splits would take too long.
    """
    return power_of_two(entries) * kv_heads >= 256


def suits_hopper_decode(gpu: DeviceInfo, spec: CacheSpec, entries: int) -> bool:
    """Whether Hopper's decode kernel supports this cache, and has enough rows to be faster."""
    halves = gpu.gluon and spec.dtype in HALF_DTYPES and spec.head_dim == 128
    faster = suits_hopper_8bit(gpu, spec) or (halves and fills_gpu(entries, spec.kv_heads))
    return faster and spec.heads <= 16 * spec.kv_heads


def hopper_decode_buffers(spec: CacheSpec) -> tuple[int, int]:
    """The keys in each buffer of Hopper's decode kernel, and its count of buffers."""
    return 32, 3 if spec.dtype in BYTE_DTYPES and spec.head_dim <= 128 else 2


def decode_tile(streamed: bool, rows: int, dim: int, itemsize: int) -> Tile:
    """The decode kernel's tile. `block` counts keys."""
    if rows * dim <= 2048:  # One warp holds the accumulator, and so needs no barriers.
        return Tile(1, rows, 64 // itemsize, 1, 1 if streamed else 5)
    fewest = 32 if itemsize == 2 and rows * dim <= 8192 else 16  # As shared memory allows.
    return Tile(1, rows, max(min(16384 // (dim * itemsize), 64), fewest), 4, 3)


def prefill_tile(gpu: DeviceInfo, rows: int, dim: int, itemsize: int) -> Tile:
    """The Triton prefill kernel's tile. `block` counts keys."""
    if itemsize == 4:  # Without tensor cores a dot is unrolled, and large ones compile slowly.
        return Tile(1, rows, 16, 8, 1)
    block = max(min(8192 // dim, 64), 16)
    # The slot lookup takes half of the pipeline's stages, so five stages hold two blocks of keys.
    roomy = gpu.shared_bytes >= (rows + 7 * block) * dim * itemsize
    warps = 8 if rows * dim >= 16384 else 4
    return Tile(1, rows, block, warps, 5 if roomy else 3 if dim <= 256 else 1)


def invariant_rows(spec: CacheSpec) -> int:
    """The rows of a query block in batch-invariant attention."""
    rows = (
        32 if spec.dtype == "float32" or spec.head_dim > 256 else 64 if spec.head_dim > 128 else 128
    )
    return max(rows, power_of_two(spec.heads // spec.kv_heads))


def invariant_tile(gpu: DeviceInfo, spec: CacheSpec, itemsize: int, decodes: int | None) -> Tile:
    """The batch-invariant kernel's tile for a step's query blocks, or for up to `decodes` tokens.

    A model's tiles must agree in `block`, and in how a row is spread over threads, since those
    order its sums. So either each warp has 16 whole rows, or one tile serves for everything.
    """
    rows, dim = invariant_rows(spec), max(power_of_two(spec.head_dim), 16)
    group = spec.heads // spec.kv_heads
    if itemsize == 4 or dim > 128 or group > 64:
        return prefill_tile(gpu, rows, dim, itemsize)
    if spec.dtype in BYTE_DTYPES:  # For one warp, Triton would reorder the codes within an MMA.
        rows = rows if decodes is None else 64
        return Tile(1, rows, 64, rows // 16, 5)
    if decodes is not None:
        rows = 16 if group <= 16 and fills_gpu(decodes, spec.kv_heads) else 64
    return Tile(1, rows, 32, rows // 16, 7 if rows == 64 else 5)


def invariant_programs(gpu: DeviceInfo, tile: Tile) -> int:
    """As many programs of the batch-invariant kernel as the GPU runs at once."""
    return gpu.multiprocessors * min(8 // tile.warps, 4)
