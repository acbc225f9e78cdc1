"""The host's processor."""

import platform
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import torch

from fleetwing.kernels.cpu.isa import Isa, available
from fleetwing.kernels.cpu.launcher import Launcher
from fleetwing.kernels.cpu.packing import pack
from fleetwing.kernels.cpu.replay import Replay
from fleetwing.kernels.cpu.threads import thread_count
from fleetwing.kernels.cpu.twins import twins
from fleetwing.platforms.platform import Platform, Tuning

CGROUP = Path("/sys/fs/cgroup")


class CpuPlatform(Platform):
    name = "cpu"
    # Padding costs a processor as much as real tokens do, and a size costs nothing until it is
    # first used. So every size is a bucket, up to where a step dwarfs the calls that launch it.
    tuning = Tuning(
        max_num_seqs=64,
        step_tokens=512,
        plain_buckets=tuple(range(1, 129)),
        mixed_buckets=tuple(range(2, 33)),
    )

    def __init__(self, device: str = "cpu", isa: Isa | None = None) -> None:
        """`isa` defaults to the best instruction set that the processor has."""
        self.device = torch.device("cpu")
        self._launcher = Launcher(isa or available()[0])
        self.ops = twins(self._launcher)

    def describe(self) -> str:
        return f"{platform.machine()} CPU ({self._launcher.isa.name}), {thread_count()} threads"

    def memory(self) -> tuple[int, int]:
        host = psutil.virtual_memory()
        try:
            limit = int((CGROUP / "memory.max").read_text())
        except (OSError, ValueError):  # No container, or one without a limit.
            return host.available, host.total
        ours = psutil.Process().memory_info().rss
        return min(host.available, limit - ours), min(host.total, limit)

    def pack(self, weight: Any) -> Any:
        return pack(self._launcher, weight) if "linear" in self.ops else weight

    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        return Replay(self._launcher, step)
