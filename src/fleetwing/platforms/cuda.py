"""NVIDIA GPUs, from Ampere on."""

import gc
import mmap
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property

import numpy as np
import psutil
import torch
from torch import Tensor

from fleetwing.core.errors import ConfigError
from fleetwing.ops.copier import Copier
from fleetwing.platforms.address_range import AddressRange
from fleetwing.platforms.platform import Platform, Tuning

HOST_RESERVE = 0.05  # Of memory that is shared with the host: the page cache keeps this much.


class CudaPlatform(Platform):
    name = "cuda"
    collective_backend = "nccl"
    encoder_dtype = torch.float16
    formats = Platform.formats | {"nvfp4", "gguf"}
    tuning = Tuning(
        max_num_seqs=256,
        step_tokens=8192,
        depth=2,
        own_memory=True,
        plain_buckets=(1, 2, 4, 8, 16, 24, *range(32, 256, 16), *range(256, 1025, 64)),
        mixed_buckets=(
            *(16, *range(32, 256, 32), *range(256, 1024, 64)),
            *(*range(1024, 3072, 128), *range(3072, 8193, 512)),
        ),
        draft_entries=256,
        largest_max_num_seqs=1024,
        step_multiple=128,
        # Above this a layer runs longer than it takes to launch, so a graph would only add padding.
        largest_bucket=lambda hidden: max(3072, 2**25 // hidden**2 * 512),
        # GEMMs are near their peak rate at 2,048 tokens. Narrower layers need more tokens for that,
        # and also run them faster.
        paced_tokens=lambda hidden: max(2048, 2**26 // hidden**2 * 512),
    )

    def __init__(self, device: str = "cuda", hopper: bool = True) -> None:
        """With `hopper` off, a Hopper GPU runs the kernels that older GPUs do."""
        self.device = _find(device)
        self._properties = properties = torch.cuda.get_device_properties(self.device)
        if properties.major < 8:
            raise ConfigError(
                f"{properties.name} has compute capability "
                f"{properties.major}.{properties.minor}, below 8.0.",
                fix="Use an Ampere or newer GPU, or --device cpu.",
            )
        torch.cuda.set_device(self.device)

        from fleetwing.kernels.cuda import bind_kernels
        from fleetwing.kernels.cuda.device_info import DeviceInfo

        shared = properties.shared_memory_per_block_optin  # type: ignore[attr-defined]
        self.gpu = DeviceInfo(
            self.device, properties.multi_processor_count, shared, hopper and properties.major == 9
        )
        self.slowdown = self.gpu.slowdown
        self.ops = bind_kernels(self.gpu)
        self._capture_stream = torch.cuda.Stream(self.device)
        self._graph_memory = torch.cuda.graph_pool_handle()
        # Release memory that an earlier engine left cached.
        if torch.cuda.memory_reserved(self.device):
            gc.collect()
            torch.cuda.empty_cache()

    def describe(self) -> str:
        return self._properties.name

    def memory(self) -> tuple[int, int]:
        free, total = torch.cuda.mem_get_info(self.device)
        if self._properties.is_integrated:
            # The GPU shares the host's memory, and CUDA counts the page cache as used, although
            # the kernel gives it up on demand.
            spare = psutil.virtual_memory().available - int(total * HOST_RESERVE)
            free = min(max(free, spare), total)
        return free, total

    def batch_variance(self) -> str | None:
        if not self.gpu.gluon:
            return "the GPU's batch-invariant kernels need Hopper and Triton 3.6"
        return None if self.gpu.invariant else "the GPU's fastest kernels depend on the batch"

    def use_invariant_kernels(self) -> None:
        self.gpu.invariant = True

    def copier(self) -> Copier:
        return SideStream(self.device)

    @cached_property
    def keeps_addresses(self) -> bool:
        try:
            from fleetwing.platforms.cuda_memory import has_virtual_memory
        except ImportError:  # cuda-bindings comes with torch's wheels, but not with every build.
            return False
        return has_virtual_memory(self.device)

    def reserve(self, nbytes: int) -> AddressRange:
        from fleetwing.platforms.cuda_memory import CudaAddressRange

        return CudaAddressRange(self.device, nbytes)

    def trim(self) -> None:
        torch.cuda.set_device(self.device.index)  # A process may have models on several.
        torch.cuda.synchronize()
        gc.collect()
        torch.cuda.empty_cache()
        self._graph_memory = torch.cuda.graph_pool_handle()

    def upload(self, array: np.ndarray, out: Tensor | None = None) -> Tensor:
        # Each thread has a current device of its own, and every step begins with an upload.
        torch.cuda.set_device(self.device.index)
        pinned = torch.from_numpy(array).pin_memory()
        if out is None:
            return pinned.to(self.device, non_blocking=True)
        return out.copy_(pinned, non_blocking=True)

    def download(self, tensor: Tensor) -> Callable[[], np.ndarray]:
        pinned = tensor.to("cpu", non_blocking=True)
        done = torch.cuda.Event()
        done.record()

        def wait() -> np.ndarray:
            done.synchronize()
            return pinned.numpy()

        return wait

    def warm_up(self, steps: Callable[[], None]) -> None:
        with self.gpu.compiling():
            steps()
        # cuBLAS sets up a workspace for each stream, which it must not do within a capture.
        torch.cuda.synchronize()
        with torch.cuda.stream(self._capture_stream):
            steps()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()

    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        # torch.cuda.graph would also collect garbage and empty the allocator, for every bucket.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._capture_stream):
            graph.capture_begin(self._graph_memory, capture_error_mode="relaxed")
            try:
                step()
            finally:
                graph.capture_end()
        return graph.replay


class SideStream(Copier):
    """Copies on a second stream, ordered by events alone so that a CUDA graph can capture them."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._fence = torch.zeros(1, device=device)

    def empty_like(self, pattern: Tensor) -> Tensor:
        return torch.empty(pattern.shape, dtype=pattern.dtype, device="cpu", pin_memory=True)

    def host_buffer(self, rows: int, row_bytes: int) -> Tensor:
        """Pinned in place. torch's own allocator would round the size up to a power of two."""
        memory = mmap.mmap(-1, rows * row_bytes, flags=mmap.MAP_PRIVATE)
        with suppress(OSError):  # A kernel may have no huge pages.
            memory.madvise(mmap.MADV_HUGEPAGE)
        buffer = torch.frombuffer(memory, dtype=torch.uint8).view(rows, row_bytes)
        # The driver would fault the pages in on one core.
        with ThreadPoolExecutor() as pool:
            pages = np.frombuffer(memory, np.uint8)[:: mmap.PAGESIZE]
            list(pool.map(lambda part: part.fill(0), np.array_split(pages, 256)))
        if error := int(torch.cuda.cudart().cudaHostRegister(buffer.data_ptr(), buffer.nbytes, 0)):
            raise ConfigError(
                f"{buffer.nbytes / 2**30:,.1f} GiB of the host's memory cannot be pinned "
                f"(CUDA error {error}).",
                fix="Pin less: swapped weights and --kv-offloading-size take it.",
            )
        weakref.finalize(buffer, _unpin, self._stream, buffer.data_ptr(), memory).atexit = False
        return buffer

    def start(self, copies: list[tuple[Tensor, Tensor]]) -> Callable[[], None]:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            for destination, source in copies:
                destination.copy_(source, non_blocking=True)
        done = self._stream.record_event()

        def wait() -> None:
            torch.cuda.current_stream().wait_event(done)
            # Under PDL our kernels start early and read weights at once. This ordinary kernel does
            # not, so it absorbs the wait, and the kernels after it find the copy complete.
            self._fence.neg_()

        return wait


def _unpin(stream: torch.cuda.Stream, address: int, memory: mmap.mmap) -> None:
    """`memory` is passed so that it stays mapped until the copies have ended."""
    stream.synchronize()
    torch.cuda.cudart().cudaHostUnregister(address)


def _find(device: str) -> torch.device:
    if not torch.cuda.is_available():
        built = "finds no GPU" if torch.version.cuda else "was built without CUDA"
        raise ConfigError(
            f"--device is {device}, but torch {torch.__version__} {built}.",
            fix="Run `fleetwing doctor`, or use --device cpu.",
        )
    index, count = device.partition(":")[2] or "0", torch.cuda.device_count()
    if not index.isdecimal() or int(index) >= count:
        raise ConfigError(f"There is no device {device}.", fix=f"Use cuda:0 to cuda:{count - 1}.")
    return torch.device("cuda", int(index))
