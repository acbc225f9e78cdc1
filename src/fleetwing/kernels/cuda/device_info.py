"""The GPU's properties, and the one way in which kernels are launched and compiled.

On Hopper, programmatic dependent launch (PDL) starts a kernel while the previous one still runs.
Every kernel calls `wait_for_inputs` before it writes anything or reads the previous kernel's
output. Kernels older than that are complete when it starts, so it may load weights and plans before
the wait. At least one program must wait even if it has no work, or the kernel could finish before
its predecessor.

A kernel too short to hide the next one's launch may pass EARLY, which starts the next one beside
its own predecessor. Several in a row, such as small linears, can all be waiting at once. So before
its wait, a kernel that can follow one of them reads only weights, the step's inputs, and what
earlier steps stored. The lookups and the embedding that begin a step are never EARLY.
"""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def wait_for_inputs(PDL: tl.constexpr, EARLY: tl.constexpr = False) -> None:
    """Wait for the previous kernel and let the next one launch. Without PDL, do nothing."""
    if PDL and EARLY:
        gdc_launch_dependents()
        gdc_wait()
    elif PDL:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def is_last_to_arrive(counter: tl.tensor, expected: tl.tensor) -> tl.tensor:
    """Whether this is the last of `expected` programs to reach `counter`.

    The last one sees the stores of all the others, so it can reduce their results without a second
    launch. It resets `counter` to zero.
    """
    tl.debug_barrier()
    last = tl.atomic_add(counter, 1, sem="acq_rel") == expected - 1
    tl.store(counter, 0, mask=last)
    return last


@dataclass(eq=False)
class DeviceInfo:
    """The properties that choose kernels and tiles, and the state that launches share."""

    device: torch.device
    multiprocessors: int
    shared_bytes: int  # The most shared memory that a program can have.
    hopper: bool  # Whether to use PDL and warpgroup MMA.
    invariant: bool = False  # Whether a token's results must not depend on the rest of its step.
    _counters: list[Tensor] = field(default_factory=list)
    _compiling: list[Any] | None = None

    @property
    def gluon(self) -> bool:
        """Whether to use the Gluon kernels: its API is experimental, so only with Triton 3.6."""
        return self.hopper and triton.__version__.startswith("3.6.")

    @property
    def slowdown(self) -> str | None:
        """Why this GPU runs slower than it could, if it does."""
        if self.gluon or not self.hopper:
            return None
        return (
            f"Triton {triton.__version__} turns off the kernels for Hopper GPUs, which costs up to "
            "8% of the speed. `pip install 'fleetwing[gpu]'` brings torch 2.11 and Triton 3.6."
        )

    def launch(self, kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
        """Launch `kernel`, or only compile it within `compiling()`. It must take a `PDL` argument.

        Constexpr arguments may depend on the token count only through its next power of two.
        Start-up compiles those variants, and any other would make a request wait for a compile.
        """
        dry = self._compiling is not None
        compiled = kernel.run(
            *args, grid=grid, warmup=dry, PDL=self.hopper, launch_pdl=self.hopper, **options
        )
        if self._compiling is not None:
            self._compiling.append(compiled)

    def indices(self, *shape: int) -> Tensor:
        """Allocate int32 indices. They are zeroed while compiling, when no kernel fills them."""
        make = torch.empty if self._compiling is None else torch.zeros
        return make(shape, dtype=torch.int32, device=self.device)

    def counters(self, count: int) -> Tensor:
        """Zeroed counters for `is_last_to_arrive`. Outgrown buffers stay alive for CUDA graphs."""
        if not self._counters or len(self._counters[-1]) < count:
            size = max(2 * count, 1 << 16)
            self._counters.append(torch.zeros(size, dtype=torch.int32, device=self.device))
        return self._counters[-1]

    @contextmanager
    def compiling(self) -> Iterator[None]:
        """Within this context, launches compile their kernels in parallel and run nothing."""
        kernels: list[Any] = []
        self._compiling = kernels
        try:
            with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 16)) as pool:
                with triton.AsyncCompileMode(pool):
                    yield
                ready = {k.result() if hasattr(k, "result") else k for k in kernels}
                list(pool.map(_build_launcher, ready))
        finally:
            self._compiling = None


def _build_launcher(kernel: Any) -> None:
    """Build a kernel's launcher into Triton's disk cache, and discard the loaded module.

    All launcher modules have the same name, so threads that load them concurrently may get each
    other's. The first real launch loads it instead.
    """
    triton.runtime.driver.active.launcher_cls(kernel.src, kernel.metadata)


def power_of_two(n: int) -> int:
    """The smallest power of two that is at least `n`."""
    return 1 << (n - 1).bit_length()


def ceil_div(a: int, b: int) -> int:
    """As triton.cdiv, which costs microseconds when called on the host."""
    return -(-a // b)
