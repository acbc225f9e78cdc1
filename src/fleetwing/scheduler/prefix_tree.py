"""The prefix cache: a radix tree from token sequences to the pages that hold their KV.

Any page may be missing from a node (a 0 stands for it), whether it was evicted or had already left
its window. A prefix can be reused if every group still has the pages that the next token reads,
and, in a model with recurrent layers, if it ends with a node that has a snapshot of their state.
"""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

import numpy as np

from fleetwing.scheduler.pool import Pool

UNLIKELY_SHARE = 1 / 3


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
    state: int = 0  # The slot of the snapshot after its last token.


class Match(NamedTuple):
    pages: np.ndarray  # [groups, pages], of the longest reusable prefix.
    state: int  # The snapshot at its end.
    known: int  # Tokens that an earlier request had too, whether reusable or not.


class PrefixTree:
    def __init__(self, pools: list[Pool], page_size: int, states: Pool | None = None) -> None:
        self.pools, self._states = pools, states
        self._snapshots: OrderedDict[int, Node] = OrderedDict()  # Least recently used first.
        self._unlikely: dict[int, None] = {}  # Those that were only taken on the way, oldest first.
        self.page_size = page_size
        self._roots: dict[str, Node] = {}  # One for each salt.
        self._clock = 0

    def match(self, salt: str, keys: np.ndarray) -> Match:
        found, total, states = [self._no_pages()], 0, {0: 0}
        for node, count in self._descend(salt, keys):
            found.append(node.pages[:, :count])
            total += count
            if node.state and count == node.pages.shape[1]:
                states[total] = node.state
        pages = np.concatenate(found, axis=1)
        ends = np.arange(total + 1)
        usable = np.full(len(ends), self._states is None)
        usable[list(states)] = True
        for pool, row in zip(self.pools, pages, strict=True):
            if not row.all():
                holes = np.concatenate([[0], np.cumsum(row == 0)])
                reach = self.page_size * ends - (pool.window or len(keys) + 1) + 1
                usable &= holes == holes[np.maximum(reach, 0) // self.page_size]
        end = int(np.flatnonzero(usable)[-1])
        return Match(pages[:, :end], states.get(end, 0), total * self.page_size)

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
        self._split(node, count)
        new = pages[:, done:total]
        leaf = Node(keys[done * size : total * size].copy(), np.zeros_like(new), self._clock)
        self._fill(leaf.pages, new)
        node.children[leaf.keys[:size].tobytes()] = leaf

    def insert_state(self, salt: str, keys: np.ndarray, slot: int, likely: bool) -> None:
        """Keep a snapshot after `keys`, which were just inserted."""
        assert self._states
        *_, (node, count) = self._descend(salt, keys)
        self._split(node, count)
        if not node.state:
            node.state, self._snapshots[slot], self._unlikely[slot] = slot, node, None
            self._states.keep(np.array([slot]))
        if likely:
            self.touch(node.state)

    def touch(self, slot: int) -> None:
        self._snapshots.move_to_end(slot)
        self._unlikely.pop(slot, None)

    def evict_state(self) -> None:
        """Free the oldest idle snapshot. Unlikely ones go first, once they have had their share."""
        assert self._states
        crowding = len(self._unlikely) > UNLIKELY_SHARE * len(self._snapshots)
        slots = chain(self._unlikely if crowding else (), self._snapshots)
        self._forget_state(self._snapshots[next(s for s in slots if not self._states.users[s])])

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

    def _split(self, node: Node, count: int) -> None:
        """Make the node end after `count` pages."""
        if count == node.pages.shape[1]:
            return
        cut = count * self.page_size
        tail = Node(node.keys[cut:], node.pages[:, count:], node.used, node.children, node.state)
        node.keys, node.pages, node.state = node.keys[:cut], node.pages[:, :count], 0
        node.children = {tail.keys[: self.page_size].tobytes(): tail}
        if tail.state:
            self._snapshots[tail.state] = tail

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
        self._forget_state(node)

    def _forget_state(self, node: Node) -> None:
        if node.state and self._states:
            del self._snapshots[node.state]
            self._unlikely.pop(node.state, None)
            self._states.forget(np.array([node.state]))
            node.state = 0

    def _no_pages(self) -> np.ndarray:
        return np.zeros((len(self.pools), 0), np.int32)
