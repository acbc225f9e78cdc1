"""Decides when drafts are worth their cost, and keeps their score."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from fleetwing.core.cache import Capacity
from fleetwing.core.config.speculation import Drafting
from fleetwing.core.step import StepPlan, StepResult
from fleetwing.scheduler.drafters import Drafter, ModelDrafter, NgramDrafter
from fleetwing.scheduler.sequence import Drafts, Sequence

WORTHWHILE = 0.2  # A try fails if fewer of its drafts than this are right, and its first is not.
FREE_FAILURES = 2
LONGEST_PAUSE = 128  # Steps.
# Requests that get drafts until some prove right. A draft model must first read all of each.
PROBES = 2


@dataclass
class Backoff:
    """Each failure in a row doubles the pause before the next try."""

    failures: int = 0
    resumes: int = 0  # At this step.

    def record(self, step: int, tries: int, drafted: int, accepted: int) -> None:
        if accepted >= min(WORTHWHILE * drafted, tries):
            self.failures = 0
            return
        self.failures += 1
        if self.failures > FREE_FAILURES:
            self.resumes = step + min(2 ** min(self.failures - 1, 30), LONGEST_PAUSE)


UNTRIED = Backoff()


class Speculator:
    """A request whose drafts fail pauses by itself. If most do, all pause, since a step with any
    draft keeps the host from working ahead of the device."""

    def __init__(self, config: Drafting, capacity: Capacity) -> None:
        ngram = config.method == "ngram"
        self.drafter: Drafter = NgramDrafter(*config.lookup) if ngram else ModelDrafter()
        self._config, self._capacity = config, capacity
        self._step, self._width = 0, PROBES
        self._overall = Backoff()
        self._each: WeakKeyDictionary[Sequence, Backoff] = WeakKeyDictionary()
        self.tries = self.drafted = self.accepted = 0

    def propose(self, running: Collection[Sequence]) -> Drafts:
        """As the batch grows, a token costs the device more, and each request gets fewer drafts."""
        config, capacity, batch = self._config, self._capacity, len(running)
        most = min(config.num_speculative_tokens, capacity.draft_entries // max(batch, 1) - 1)
        crowded = most < 1 or batch > (config.disable_by_batch_size or batch)
        if crowded or self._step < self._overall.resumes:
            return {}
        drafts: Drafts = {}
        for seq in sorted(running, key=lambda seq: self._each.get(seq, UNTRIED).failures):
            if len(drafts) == self._width:
                break
            count = min(most, min(seq.end, capacity.draft_length) - seq.length)
            decoding = seq.output and seq.planned + 1 == seq.length and not seq.finished
            paused = self._step < self._each.get(seq, UNTRIED).resumes
            if count > 0 and decoding and not paused and (new := self.drafter.propose(seq, count)):
                drafts[seq] = new
        return drafts

    def record(self, plan: StepPlan, result: StepResult, running: Mapping[int, Sequence]) -> None:
        """Score a step that is about to be committed."""
        self._step += 1
        if not plan.drafts:
            return
        drawn = dict(zip(plan.sampled, result.tokens, strict=True))
        scores: dict[int, list[int]] = {}  # By row: drafted, accepted.
        for entry, token in (result.drafts or plan.drafts).items():
            score = scores.setdefault(plan.rows[entry], [0, 0])
            score[1] += score[0] == score[1] and drawn[entry - 1] == token
            score[0] += 1
        for row, score in scores.items():
            self._each.setdefault(running[row], Backoff()).record(self._step, 1, *score)
        accepted = sum(score[1] for score in scores.values())
        self._overall.record(self._step, len(scores), len(plan.drafts), accepted)
        if not self._overall.failures:
            self._width = min(2 * self._width, self._capacity.rows)
        elif self._overall.failures > FREE_FAILURES:
            self._width = PROBES
        self.tries += len(scores)
        self.drafted += len(plan.drafts)
        self.accepted += accepted
