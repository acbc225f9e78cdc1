"""Gives sequences their recurrent states, and chooses which ones the prefix cache gets to keep.

A state cannot be cut back to an earlier token, so a prefix is reusable only where a snapshot was
saved on the way. A sequence updates its own slot in place. A step that should leave a snapshot
saves to another slot, which the next step reads.
"""

import numpy as np

from fleetwing.core.step import StepPlan
from fleetwing.scheduler.pool import Pool
from fleetwing.scheduler.prefix_tree import Match, PrefixTree
from fleetwing.scheduler.sequence import Sequence

# Templates end a prompt with a few tokens, such as an opened thought, that the next turn drops.
PROMPT_TAIL = 8
# Snapshots on the way lie this share of the length apart, so that no more is ever computed again.
SPACING, MIN_SPACING = 1 / 12, 16
MARKS = 2  # The most snapshots within one chunk.


class States:
    def __init__(self, pool: Pool, tree: PrefixTree, caching: bool) -> None:
        self.pool, self._tree, self._caching = pool, tree, caching

    def has_room(self, cached: Match) -> bool:
        return self.pool.available > bool(cached.state and not self.pool.users[cached.state])

    def attach(self, seq: Sequence, cached: Match) -> None:
        if cached.state:
            self.pool.share(np.array([cached.state]))
            self._tree.touch(cached.state)
        seq.state, seq.own_state = cached.state, self._take()
        seq.marks, seq.next_snapshot = set(), self._after(seq.planned)
        self.mark(seq, len(seq.prompt) - PROMPT_TAIL)
        if cached.known - seq.planned >= MIN_SPACING:
            self.mark(seq, cached.known)  # Where it parts from an earlier request, others may too.

    def mark(self, seq: Sequence, position: int) -> None:
        """Ask for a snapshot after this many tokens, which it has yet to compute."""
        position -= position % self._tree.page_size
        if self._caching and position > seq.planned:
            seq.marks.add(position)

    def plan(self, sequences: list[Sequence], plan: StepPlan) -> None:
        """Add the states of each entry, whose sequences these are."""
        # Each draft saves a state of its own, since any may be the last one that is right.
        for_drafts = [self._take() for _ in plan.drafts]
        for entry, seq in enumerate(sequences):
            if entry in plan.drafts:
                plan.sources.append(plan.targets[-1])
                plan.targets.append(for_drafts.pop())
                continue
            start, end = plan.starts[entry], plan.starts[entry] + plan.counts[entry]
            if end > start + 1:
                for position in sorted(p for p in seq.marks if start < p < end)[-MARKS:]:
                    if self.pool.available:
                        plan.marks.setdefault(entry, []).append((position, self._take()))
            plan.sources.append(seq.state)
            seq.state = seq.own_state
            due = self._caching and end >= seq.next_snapshot and end % self._tree.page_size == 0
            if (due or end in seq.marks) and self.pool.available:
                seq.state, seq.next_snapshot = self._take(), self._after(end)
            plan.targets.append(seq.state)

    def commit(self, seq: Sequence, plan: StepPlan, entry: int, valid: bool) -> None:
        """Keep the entry's snapshots if it is `valid`, and let go of what only it needed."""
        source, target = plan.sources[entry], plan.targets[entry]
        if entry in plan.drafts:
            if valid:
                self._release(*{source, seq.own_state})
                seq.state = seq.own_state = target
            else:
                self._release(target)
            return
        if source and source != seq.own_state:
            self._release(source)
        for position, slot in plan.marks.get(entry, ()):
            if valid:
                self._offer(seq, position, slot)
            self._release(slot)
        if valid and target != seq.own_state:
            self._offer(seq, seq.committed, target, likely=seq.committed in seq.marks)

    def detach(self, seq: Sequence) -> None:
        """Its last state is where the conversation goes on, or where it resumes if preempted."""
        whole = seq.committed == seq.planned and seq.committed % self._tree.page_size == 0
        if self._caching and whole and seq.committed:
            self._offer(seq, seq.committed, seq.state)
        self._release(*{seq.state, seq.own_state} - {0})
        seq.state = seq.own_state = 0

    def _offer(self, seq: Sequence, position: int, slot: int, likely: bool = True) -> None:
        keys = seq.keys()[:position]
        self._tree.insert(seq.salt, keys, seq.pages)
        self._tree.insert_state(seq.salt, keys, slot, likely)

    def _after(self, position: int) -> int:
        """Where the next snapshot on the way is due."""
        due = position + max(int(position * SPACING), MIN_SPACING)
        return due - due % self._tree.page_size

    def _take(self) -> int:
        if not self.pool.free:
            self._tree.evict_state()
        return int(self.pool.take(1)[0])

    def _release(self, *slots: int) -> None:
        self.pool.release(np.array(slots))
