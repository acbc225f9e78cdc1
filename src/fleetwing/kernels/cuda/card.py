"""What the kernels know of their GPU, and the one way in which they are launched.

On Hopper a kernel starts while the one before it still runs (programmatic dependent launch). Each
calls `wait_for_inputs` before it writes anything, or reads what the kernel just before it wrote.
Everything older is complete by the time it starts, so weights and plans may be read first.

A kernel that is over too soon to hide the next one's start may let it start EARLY, beside the one
before. Whatever can follow such a kernel must not read that one's output before waiting either.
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
    if PDL and EARLY:
        gdc_launch_dependents()
        gdc_wait()
    elif PDL:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def is_last_to_arrive(counter: tl.tensor, expected: tl.tensor) -> tl.tensor:
    """Publish this program's stores. The last one to do so sees them all, and resets `counter`."""
    tl.debug_barrier()
    last = tl.atomic_add(counter, 1, sem="acq_rel") == expected - 1
    tl.store(counter, 0, mask=last)
    return last


@dataclass(eq=False)
class Card:
    device: torch.device
    multiprocessors: int
    shared_bytes: int  # The most shared memory that a program can have.
    hopper: bool  # Whether to use dependent launch and warpgroup products.
    _counters: list[Tensor] = field(default_factory=list)
    _compiling: list[Any] | None = None

    @property
    def gluon(self) -> bool:
        """Gluon is experimental and changes with each release; ours has been run with one."""
        return self.hopper and triton.__version__.startswith("3.6.")

    def launch(self, kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
        """Every kernel has a `PDL` parameter. No variant may depend on a count of tokens more
        finely than on its next power of two, or a request could have to wait for a compile."""
        dry = self._compiling is not None
        compiled = kernel.run(
            *args, grid=grid, warmup=dry, PDL=self.hopper, launch_pdl=self.hopper, **options
        )
        if self._compiling is not None:
            self._compiling.append(compiled)

    def indices(self, *shape: int) -> Tensor:
        """Room for int32 results that torch may index with, even if no kernel fills it."""
        make = torch.empty if self._compiling is None else torch.zeros
        return make(shape, dtype=torch.int32, device=self.device)

    def counters(self, count: int) -> Tensor:
        """Zeros for `is_last_to_arrive`. Outgrown ones are kept, since captured steps use them."""
        if not self._counters or len(self._counters[-1]) < count:
            size = max(2 * count, 1 << 16)
            self._counters.append(torch.zeros(size, dtype=torch.int32, device=self.device))
        return self._counters[-1]

    @contextmanager
    def compiling(self) -> Iterator[None]:
        """Within this, kernels are not run but compiled, on all cores."""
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
    """Get a kernel's launcher into Triton's disk cache, and drop it. All launchers are modules of
    one name, so threads that load them at once may get each other's. The first launch loads it."""
    triton.runtime.driver.active.launcher_cls(kernel.src, kernel.metadata)


def power_of_two(n: int) -> int:
    """The least one that is at least `n`."""
    return 1 << (n - 1).bit_length()


def ceil_div(a: int, b: int) -> int:
    """As triton.cdiv, which costs microseconds when called on the host."""
    return -(-a // b)
