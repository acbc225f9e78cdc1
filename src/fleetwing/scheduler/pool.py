"""The pages of one cache group, and who holds them."""

import numpy as np

from fleetwing.core.cache import PoolSpec


class Pool:
    """A page is free once no request uses it and the prefix tree does not keep it."""

    def __init__(self, spec: PoolSpec) -> None:
        self.size = spec.pages
        self.window = spec.window
        self.users = np.zeros(spec.pages + 1, np.int32)
        self.kept = np.zeros(spec.pages + 1, bool)
        self.in_use = 0
        self.free = spec.pages
        # Pages go back on this stack in sorted order, so runs come off it whole.
        self._stack = np.arange(spec.pages, 0, -1, dtype=np.int32)

    @property
    def available(self) -> int:
        """Pages that are free, or that the prefix tree would give up."""
        return self.size - self.in_use

    def take(self, count: int) -> np.ndarray:
        assert count <= self.free
        pages = self._stack[self.free - count : self.free][::-1].copy()
        self.free -= count
        self.users[pages] = 1
        self.in_use += count
        return pages

    def share(self, pages: np.ndarray) -> None:
        self.in_use += self.count_idle(pages)
        self.users[pages] += 1

    def release(self, pages: np.ndarray) -> None:
        self.users[pages] -= 1
        idle = pages[self.users[pages] == 0]
        self.in_use -= len(idle)
        self._put_back(idle[~self.kept[idle]])

    def keep(self, pages: np.ndarray) -> None:
        self.kept[pages] = True

    def forget(self, pages: np.ndarray) -> None:
        self.kept[pages] = False
        self._put_back(pages[self.users[pages] == 0])

    def count_idle(self, pages: np.ndarray) -> int:
        return len(pages) - int(np.count_nonzero(self.users[pages]))

    def _put_back(self, pages: np.ndarray) -> None:
        self._stack[self.free : self.free + len(pages)] = np.sort(pages)[::-1]
        self.free += len(pages)
