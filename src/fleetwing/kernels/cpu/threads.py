"""The process's one team of threads, which every engine in it shares."""

import ctypes
import functools
import math
import os
import threading
from array import array
from collections.abc import Callable
from pathlib import Path

import numpy as np
import psutil

from fleetwing.kernels.cpu.compiler import address
from fleetwing.kernels.cpu.isa import ISAS

# A program is stages laid end to end, then a 0. A stage is int64s: its kernel's address, its
# count of tasks and its own length, then the kernel's arguments.
HEADER = 3
# Places in the team's state, each on cache lines of its own. Each thread has one of the RANGES.
LINE_WORDS = 16
RUNNING, STAGE, PENDING, RANGES = (i * LINE_WORDS for i in range(4))

CGROUP = Path("/sys/fs/cgroup")
_Entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)  # It lets go of the GIL.


def thread_count() -> int:
    """One for each core that we may run on, within the container's quota."""
    logical = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else logical
    cores = min(allowed, psutil.cpu_count(logical=False) or allowed)
    return max(1, math.floor(min(cores, cpu_quota(CGROUP, Path("/proc/self/cgroup")))))


def cpu_quota(root: Path, membership: Path) -> float:
    """The tightest limit, in cores, of the control groups that we are in."""
    limits = [math.inf]
    for line in _text(membership).splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        own = Path(group.lstrip("/"))
        for folder in (
            root / ("cpu" if controllers else "") / part for part in (own, *own.parents)
        ):
            names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            words = [word for name in names for word in _text(folder / name).split()]
            if len(words) == 2 and words[0].isdigit():
                limits.append(int(words[0]) / int(words[1]))
    return min(limits)


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


class Team:
    def __init__(self, size: int) -> None:
        self.size = size
        self._state = np.zeros(RANGES + size * LINE_WORDS, np.int64)
        self._address = self._state.ctypes.data
        self._lead = _Entry(address(ISAS[-1], "threads.lead", ()))
        self._busy = threading.Lock()
        self._asleep: list[threading.Lock] | None = None  # Workers start at their first job.

    def run(self, program: "array[int]", together: bool) -> None:
        """If another engine has the workers just now, this thread runs the program by itself."""
        arguments = (ctypes.c_int64 * 2)(self._address, program.buffer_info()[0])
        if not together or self.size == 1 or not self._busy.acquire(blocking=False):
            self._lead(arguments, 1)
            return
        try:
            self._state[RUNNING] = 1
            self._wake()
            self._lead(arguments, self.size)
        finally:
            self._state[RUNNING] = 0
            self._busy.release()

    def _wake(self) -> None:
        if self._asleep is None:
            follow, self._asleep = _Entry(address(ISAS[-1], "threads.follow", ())), []
            for me in range(1, self.size):
                name, arguments = f"fleetwing-cpu-{me}", (follow, me, self._asleep)
                threading.Thread(None, self._work, name, arguments, daemon=True).start()
        while self._asleep:
            self._asleep.pop().release()

    def _work(self, follow: Callable[..., None], me: int, asleep: list[threading.Lock]) -> None:
        arguments = (ctypes.c_int64 * 2)(self._address, self.size)
        alarm = threading.Lock()
        alarm.acquire()
        while True:
            follow(arguments, me)
            if not self._state[RUNNING]:
                asleep.append(alarm)
                alarm.acquire()


@functools.cache
def team() -> Team:
    return Team(thread_count())


os.register_at_fork(after_in_child=team.cache_clear)
