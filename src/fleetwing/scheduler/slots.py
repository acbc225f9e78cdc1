"""Gives sequences their KV slots, in every cache group at once."""

import numpy as np

from fleetwing.core.cache import Capacity, PoolSpec
from fleetwing.core.step import RUN, Grant
from fleetwing.scheduler.pool import Pool
from fleetwing.scheduler.prefix_tree import Match, PrefixTree, common_length
from fleetwing.scheduler.sequence import Sequence, SharedPrefix
from fleetwing.scheduler.states import States

MIN_SHARED = 256  # Reading a shorter prefix once saves less than the extra kernel costs.


class Slots:
    def __init__(self, capacity: Capacity, prefix_caching: bool) -> None:
        self.pools = [Pool(spec) for spec in capacity.pools]
        self.page_size = capacity.page_size
        self.caching = prefix_caching and bool(self.pools)
        states = Pool(PoolSpec(capacity.states)) if capacity.states else None
        self.tree = PrefixTree(self.pools, self.page_size, states)
        self.states = States(states, self.tree, self.caching) if states else None
        self._step_tokens, self._whole_images = capacity.step_tokens, bool(capacity.overrun)
        self._windowed = [group for group, pool in enumerate(self.pools) if pool.window]
        self._full = [group for group, pool in enumerate(self.pools) if not pool.window]
        self._shared: dict[int, SharedPrefix] = {}

    def find_cached(self, seq: Sequence) -> Match:
        """What `seq` need not compute. It must compute what it samples from or scores."""
        limit = seq.scored if seq.scored < len(seq.prompt) - 1 else seq.length - 1
        cached = self.tree.match(seq.salt, seq.keys()[:limit])
        if self._whole_images and seq.request.images:
            # An image's tokens see all of it, even beyond the window that a match would bring.
            for where in reversed(seq.request.images.positions):
                if where[0] < cached.pages.shape[1] * self.page_size <= where[-1]:
                    cached = self.tree.match(seq.salt, seq.keys()[: where[0]])
        pages = cached.pages
        for group in self._windowed:
            pages[group, : self._first_needed(group, pages.shape[1] * self.page_size)] = 0
        return cached

    def has_room(self, seq: Sequence, cached: Match, running: int) -> bool:
        """Whether all of its known tokens fit, and leave each running sequence room to grow."""
        for pool, row in zip(self.pools, cached.pages, strict=True):
            tokens = seq.length - len(row) * self.page_size
            if pool.window:
                tokens = min(tokens, pool.window + self._step_tokens)
            needed = self._pages(tokens) + running * self._pages(RUN)
            if needed + pool.count_idle(row[row > 0]) > pool.available:
                return False
        return not self.states or self.states.has_room(cached)

    def attach(self, seq: Sequence, cached: Match) -> None:
        count = cached.pages.shape[1]
        seq.pages = np.zeros((len(self.pools), self._pages(seq.end)), np.int32)
        seq.pages[:, :count] = cached.pages
        seq.committed = seq.planned = seq.reserved = count * self.page_size
        seq.published = 0
        seq.expired = [0] * len(self.pools)
        for pool, row in zip(self.pools, cached.pages, strict=True):
            pool.share(row[row > 0])
        if self.states:
            self.states.attach(seq, cached)
        if self._full and seq.committed >= MIN_SHARED:
            self._join_shared(seq)

    def reserve(self, seq: Sequence, tokens: int) -> bool:
        """Give slots to its first `tokens` positions, and if possible to the rest of a run."""
        have = seq.reserved // self.page_size
        needed = self._pages(tokens) - have
        wanted = self._pages(min(tokens + -tokens % RUN, seq.end)) - have
        count = min([wanted, *(pool.available for pool in self.pools)])
        if count < needed:
            return False
        for group, pool in enumerate(self.pools):
            if pool.free < count:
                # Evicting walks the tree, so take enough to last a while.
                self.tree.evict(group, max(count - pool.free, pool.size // 32))
            seq.pages[group, have : have + count] = pool.take(count)
        seq.reserved += count * self.page_size
        return True

    def publish(self, seq: Sequence) -> Grant:
        first, seq.published = seq.published, seq.reserved // self.page_size
        return Grant(seq.row, first, seq.pages[:, first : seq.published].copy())

    def remember(self, seq: Sequence) -> None:
        """Offer its committed KV to the prefix cache."""
        if self.caching:
            self.tree.insert(seq.salt, seq.keys()[: seq.committed], seq.pages)

    def expire(self, seq: Sequence) -> None:
        """Give back the pages that no token still to come can see."""
        for group in self._windowed:
            first = self._first_needed(group, seq.committed)
            if first > seq.expired[group]:
                row = seq.pages[group, seq.expired[group] : first]
                self.pools[group].release(row[row > 0])
                row[:] = 0
                seq.expired[group] = first

    def detach(self, seq: Sequence) -> None:
        if self.states:
            self.states.detach(seq)
        for pool, row in zip(self.pools, seq.pages, strict=True):
            held = row[: seq.reserved // self.page_size]
            pool.release(held[held > 0])
        if shared := seq.shared:
            shared.members -= 1
            if not shared.members:
                del self._shared[shared.page]
        seq.committed = seq.planned = seq.reserved = 0
        seq.shared = None

    def _join_shared(self, seq: Sequence) -> None:
        page = int(seq.pages[self._full[0], (MIN_SHARED - 1) // self.page_size])
        keys = seq.keys()[: seq.committed]
        shared = seq.shared = self._shared.setdefault(page, SharedPrefix(page, keys))
        shared.keys = keys[: common_length(keys, shared.keys)]
        shared.members += 1

    def _first_needed(self, group: int, position: int) -> int:
        window = self.pools[group].window
        assert window
        return max(position - window + 1, 0) // self.page_size

    def _pages(self, tokens: int) -> int:
        return -(-tokens // self.page_size)
