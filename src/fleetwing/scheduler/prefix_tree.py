"""The prefix cache: a radix tree from token sequences to the pages that hold their KV.

Any page may be missing from a node (a 0 stands for it), whether it was evicted or had already left
its window. A prefix can be reused if every group still has the pages that the next token reads.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from fleetwing.scheduler.pool import Pool


def common_length(a: np.ndarray, b: np.ndarray) -> int:
    size = min(len(a), len(b))
    differing = np.flatnonzero(a[:size] != b[:size])
    return int(differing[0]) if len(differing) else size


@dataclass(eq=False)
class Node:
    keys: np.ndarray  # [pages * page_size]
    pages: np.ndarray  # [groups, pages]
    used: int = 0
    children: dict[bytes, "Node"] = field(default_factory=dict)  # By their first page's keys.


class PrefixTree:
    def __init__(self, pools: list[Pool], page_size: int) -> None:
        self.pools = pools
        self.page_size = page_size
        self._roots: dict[str, Node] = {}  # One for each salt.
        self._clock = 0

    def match(self, salt: str, keys: np.ndarray) -> np.ndarray:
        """The pages of the longest reusable prefix of `keys`: [groups, pages]."""
        found = [node.pages[:, :count] for node, count in self._descend(salt, keys)]
        pages = np.concatenate([self._no_pages(), *found], axis=1)
        ends = np.arange(pages.shape[1] + 1)
        usable = np.ones(len(ends), bool)
        for pool, row in zip(self.pools, pages, strict=True):
            if not row.all():
                holes = np.concatenate([[0], np.cumsum(row == 0)])
                reach = self.page_size * ends - (pool.window or len(keys) + 1) + 1
                usable &= holes == holes[np.maximum(reach, 0) // self.page_size]
        return pages[:, : np.flatnonzero(usable)[-1]]

    def insert(self, salt: str, keys: np.ndarray, pages: np.ndarray) -> None:
        """Keep the whole pages of `keys`. Where the tree has a page already, its own stays."""
        size, total, done = self.page_size, len(keys) // self.page_size, 0
        if total == 0:
            return
        node = self._roots.setdefault(salt, Node(keys[:0], self._no_pages()))
        count = 0
        for node, count in self._descend(salt, keys):
            self._fill(node.pages[:, :count], pages[:, done : done + count])
            done += count
        if done == total:
            return
        if count < node.pages.shape[1]:
            tail = Node(node.keys[count * size :], node.pages[:, count:], node.used, node.children)
            node.keys, node.pages = node.keys[: count * size], node.pages[:, :count]
            node.children = {tail.keys[:size].tobytes(): tail}
        new = pages[:, done:total]
        leaf = Node(keys[done * size : total * size].copy(), np.zeros_like(new), self._clock)
        self._fill(leaf.pages, new)
        node.children[leaf.keys[:size].tobytes()] = leaf

    def evict(self, group: int, count: int) -> None:
        """Free up to `count` idle pages of a group: the least recently used, deepest first."""
        pool = self.pools[group]
        nodes = self._deepest_first()
        for node in sorted(nodes, key=lambda node: node.used):
            row = node.pages[group]
            idle = np.flatnonzero((row > 0) & (pool.users[row] == 0))[-count:]
            pool.forget(row[idle])
            row[idle] = 0
            count -= len(idle)
            if count == 0:
                break
        for node in nodes:
            for key, child in list(node.children.items()):
                if not child.children and not self._is_useful(child):
                    self._empty(node.children.pop(key))
        self._roots = {salt: root for salt, root in self._roots.items() if root.children}

    def clear(self) -> None:
        for node in self._deepest_first():
            self._empty(node)
        self._roots = {}

    def _descend(self, salt: str, keys: np.ndarray) -> Iterator[tuple[Node, int]]:
        """Each node that `keys` runs through, and how many of its pages agree."""
        self._clock += 1
        node = self._roots.get(salt)
        while node and (node := node.children.get(keys[: self.page_size].tobytes())):
            count = common_length(node.keys, keys) // self.page_size
            node.used = self._clock
            yield node, count
            if count < node.pages.shape[1]:
                return
            keys = keys[count * self.page_size :]

    def _deepest_first(self) -> list[Node]:
        nodes = list(self._roots.values())
        for node in nodes:
            nodes.extend(node.children.values())
        return nodes[::-1]

    def _fill(self, ours: np.ndarray, theirs: np.ndarray) -> None:
        for pool, row, offered in zip(self.pools, ours, theirs, strict=True):
            new = (row == 0) & (offered > 0)
            row[new] = offered[new]
            pool.keep(offered[new])

    def _is_useful(self, leaf: Node) -> bool:
        has_pages = np.count_nonzero(leaf.pages, axis=1) > 0
        full = [pool.window is None for pool in self.pools]
        return bool(has_pages.any() and has_pages[full].all())

    def _empty(self, node: Node) -> None:
        for pool, row in zip(self.pools, node.pages, strict=True):
            pool.forget(row[row > 0])

    def _no_pages(self) -> np.ndarray:
        return np.zeros((len(self.pools), 0), np.int32)
