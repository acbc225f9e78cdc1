"""NVIDIA GPUs, from Ampere on."""

import gc
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from fleetwing.core.errors import ConfigError
from fleetwing.ops.copier import Copier
from fleetwing.platforms.platform import Platform, Tuning


class CudaPlatform(Platform):
    name = "cuda"
    collective_backend = "nccl"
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
        draft_entries=128,
        # Beyond this a layer runs for longer than it takes to launch: a graph only adds padding.
        largest_bucket=lambda hidden: max(3072, 2**25 // hidden**2 * 512),
        # Products are near their best rate at 2,048 tokens. Narrower layers need more, and are soon
        # through them.
        paced_tokens=lambda hidden: max(2048, 2**26 // hidden**2 * 512),
    )

    def __init__(self, device: str = "cuda", hopper: bool = True) -> None:
        """With `hopper` off, a Hopper card runs the kernels that older ones do."""
        self.device = _find(device)
        self._properties = card = torch.cuda.get_device_properties(self.device)
        if card.major < 8:
            raise ConfigError(
                f"{card.name} has compute capability {card.major}.{card.minor}, below 8.0.",
                fix="Use an Ampere or newer GPU, or --device cpu.",
            )
        torch.cuda.set_device(self.device)

        from fleetwing.kernels.cuda import Card, twins

        shared = card.shared_memory_per_block_optin  # type: ignore[attr-defined]
        self.card = Card(
            self.device, card.multi_processor_count, shared, hopper and card.major == 9
        )
        self.ops = twins(self.card)
        self._capture_stream = torch.cuda.Stream(self.device)
        self._graph_memory = torch.cuda.graph_pool_handle()
        if torch.cuda.memory_reserved(self.device):  # An earlier engine's, which we could not use.
            gc.collect()
            torch.cuda.empty_cache()

    def describe(self) -> str:
        return self._properties.name

    def memory(self) -> tuple[int, int]:
        return torch.cuda.mem_get_info(self.device)

    def copier(self) -> Copier:
        return SideStream(self.device)

    def trim(self) -> None:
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
        with self.card.compiling():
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
    """Ordered by events alone, so that a graph can capture the copies too."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._fence = torch.zeros(1, device=device)

    def empty_like(self, pattern: Tensor) -> Tensor:
        return torch.empty(pattern.shape, dtype=pattern.dtype, device="cpu", pin_memory=True)

    def start(self, copies: list[tuple[Tensor, Tensor]]) -> Callable[[], None]:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            for destination, source in copies:
                destination.copy_(source, non_blocking=True)
        done = self._stream.record_event()

        def wait() -> None:
            torch.cuda.current_stream().wait_event(done)
            # Our kernels may start early, and read weights at once. An ordinary one does not, so
            # it takes the wait, and whatever follows it finds the copy complete.
            self._fence.neg_()

        return wait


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
