"""The host's processor."""

import platform
from pathlib import Path

import psutil
import torch

from fleetwing.platforms.platform import Platform, Tuning

CGROUP = Path("/sys/fs/cgroup")


class CpuPlatform(Platform):
    name = "cpu"
    tuning = Tuning(max_num_seqs=64, step_tokens=512)

    def __init__(self, device: str = "cpu") -> None:
        self.device = torch.device("cpu")
        self.ops = {}

    def describe(self) -> str:
        return f"{platform.machine()} CPU, {torch.get_num_threads()} threads"

    def memory(self) -> tuple[int, int]:
        host = psutil.virtual_memory()
        try:
            limit = int((CGROUP / "memory.max").read_text())
        except (OSError, ValueError):  # No container, or one without a limit.
            return host.available, host.total
        ours = psutil.Process().memory_info().rss
        return min(host.available, limit - ours), min(host.total, limit)
