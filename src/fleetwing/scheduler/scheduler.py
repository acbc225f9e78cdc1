"""Fills each step's token budget, and keeps the books when the step comes back."""

from collections import deque

import numpy as np

from fleetwing.core.cache import Capacity
from fleetwing.core.config.lora import LoraConfig
from fleetwing.core.output import Finish, Stats, StepOutput
from fleetwing.core.request import Request
from fleetwing.core.step import FAULT, Admission, Scoring, StepPlan, StepResult
from fleetwing.scheduler.adapters import AdapterPlaces
from fleetwing.scheduler.sequence import Sequence, SharedPrefix
from fleetwing.scheduler.slots import Slots

WORTH_WAITING = 32  # Tokens. A request waits for another to compute this much of its prompt.
FAULT_MESSAGE = (
    "No token could be drawn: the logits hold NaN or infinity, or every token is ruled out. "
    "If the model runs in float16, try --dtype bfloat16."
)


class Scheduler:
    """Plans may run ahead of commits, which must come in the plans' order."""

    def __init__(
        self, capacity: Capacity, prefix_caching: bool, lora: LoraConfig | None = None
    ) -> None:
        self.capacity = capacity
        self._adapters = AdapterPlaces(lora or LoraConfig(), patience=capacity.rows)
        self.slots = Slots(capacity, prefix_caching)
        self.waiting: deque[Sequence] = deque()
        self.running: dict[int, Sequence] = {}  # By row, oldest first.
        self._by_id: dict[int, Sequence] = {}  # The unfinished ones.
        self._free_rows = list(range(capacity.rows))[::-1]
        self._released: list[int] = []
        self._started: dict[int, int] = {}
        self._in_flight = 0
        self._preemptions = self._queried = self._hits = 0

    def add(self, request: Request) -> None:
        assert request.prompt and request.id not in self._by_id
        assert len(request.prompt) + request.max_tokens <= self.capacity.max_length
        seq = self._by_id[request.id] = Sequence(request)
        self.waiting.append(seq)

    def abort(self, request_id: int) -> None:
        if seq := self._by_id.get(request_id):
            self._finish(seq)

    def plan(self) -> StepPlan | None:
        """The next step, or None if there is nothing to do until one commits."""
        # Only the newest can still be in its prompt, so oldest first is also decodes first.
        while (chosen := self._continue_running()) is None:
            if self._in_flight:
                return None
            self._preempt(next(reversed(self.running.values())))
        plan = StepPlan()
        if self.waiting:
            self._admit(chosen, plan)
        if not chosen:
            return None
        self._write(chosen, plan)
        plan.released, self._released = self._released, []
        self._in_flight += 1
        return plan

    def commit(self, plan: StepPlan, result: StepResult, out: StepOutput) -> None:
        """Take in the oldest step, and add its news to `out`."""
        self._in_flight -= 1
        out.started.update(self._started)
        self._started.clear()
        tokens = dict(zip(plan.sampled, result.tokens, strict=True))
        for entry, row in enumerate(plan.rows):
            seq = self.running[row]
            seq.in_flight -= 1
            if seq.finished:
                self._release_if_idle(seq)
                continue
            token = tokens.get(entry)
            if row in result.refused:
                out.finished[seq.request.id] = Finish(
                    "error", result.refused[row], bad_request=True
                )
                self._finish(seq)
                continue
            if token == FAULT:
                # Earlier chunks of this request may have left bad KV where others would find it.
                self.slots.tree.clear()
                seq.committed = 0
                out.finished[seq.request.id] = Finish("error", FAULT_MESSAGE)
                self._finish(seq)
                continue
            was_in_prompt = seq.committed < len(seq.prompt)
            seq.committed += plan.counts[entry]
            if was_in_prompt:
                self.slots.remember(seq)
                if scores := result.prompt_logprobs.get(entry):
                    out.prompt_logprobs.setdefault(seq.request.id, []).extend(scores)
            self.slots.expire(seq)
            if token is not None:
                if entry in result.logprobs and seq.request.max_tokens:
                    out.logprobs.setdefault(seq.request.id, []).append(result.logprobs[entry])
                self._append(seq, token, out)

    def stats(self) -> Stats:
        pools, size = self.slots.pools, self.capacity.page_size
        return Stats(
            running=len(self._by_id) - len(self.waiting),
            waiting=len(self.waiting),
            slots_in_use=size * sum(pool.in_use for pool in pools),
            slots_total=size * sum(pool.size for pool in pools),
            preemptions=self._preemptions,
            prefix_queried_tokens=self._queried,
            prefix_hit_tokens=self._hits,
        )

    def _continue_running(self) -> dict[Sequence, int] | None:
        """Token counts for the running sequences, or None if their slots cannot be had."""
        chosen, budget = {}, self.capacity.step_tokens
        for seq in self.running.values():
            if seq.finished or seq.planned == seq.end or not budget:
                continue
            count = min(seq.length - seq.planned, budget)
            upto = seq.planned + count
            if upto > seq.reserved and not self.slots.reserve(seq, upto):
                return None
            chosen[seq] = count
            budget -= count
        return chosen

    def _admit(self, chosen: dict[Sequence, int], plan: StepPlan) -> None:
        budget = self.capacity.step_tokens - sum(chosen.values())
        passed: list[Sequence] = []
        unplaced: list[Sequence] = []  # Those of them whose adapter has no place.
        prompting = [seq for seq in self.running.values() if seq.committed < len(seq.prompt)]
        while self.waiting and budget and self._free_rows:
            seq = self.waiting[0]
            if (adapter := seq.request.adapter) and not self._adapters.admits(adapter, unplaced):
                unplaced.append(seq)
                passed.append(self.waiting.popleft())
                if len(passed) == self.capacity.rows:
                    break
                continue
            cached = self.slots.find_cached(seq)
            if self._gains_by_waiting(seq, cached.shape[1] * self.capacity.page_size, prompting):
                passed.append(self.waiting.popleft())
                if len(passed) == self.capacity.rows:
                    break
                continue
            if not self.slots.has_room(seq, cached, len(self.running)):
                break
            self.slots.attach(seq, cached)
            count = min(seq.length - seq.planned, budget)
            reserved = self.slots.reserve(seq, seq.planned + count)
            assert reserved
            if adapter:
                self._adapters.take(adapter, unplaced)
            seq.row = self._free_rows.pop()
            self.running[seq.row] = self.waiting.popleft()
            plan.admissions.append(Admission(seq.row, seq.request, seq.tokens()))
            if not seq.started:
                seq.started = True
                self._started[seq.request.id] = seq.committed
                self._queried += len(seq.prompt)
                self._hits += seq.committed
            prompting.append(seq)
            chosen[seq] = count
            budget -= count
        self.waiting.extendleft(reversed(passed))

    def _gains_by_waiting(self, seq: Sequence, cached: int, prompting: list[Sequence]) -> bool:
        """Whether the next part of its prompt is being computed for another request right now."""
        end = cached + max(WORTH_WAITING, self.capacity.page_size)
        if not self.slots.caching or end > min(seq.scored, len(seq.prompt) - 1):
            return False
        last = seq.request.prompt[end - 1]
        return any(
            other.committed < end <= len(other.prompt)
            and other.request.prompt[end - 1] == last
            and other.salt == seq.salt
            and np.array_equal(other.prompt_keys[:end], seq.prompt_keys[:end])
            for other in prompting
        )

    def _write(self, chosen: dict[Sequence, int], plan: StepPlan) -> None:
        shared: dict[SharedPrefix, list[int]] = {}
        page_size = self.capacity.page_size
        plan.rows = [seq.row for seq in chosen]
        plan.starts = [seq.planned for seq in chosen]
        plan.counts = list(chosen.values())
        for entry, (seq, count) in enumerate(chosen.items()):
            seq.in_flight += 1
            seq.planned += count
            if seq.published * page_size < seq.reserved:
                plan.grants.append(self.slots.publish(seq))
            if seq.planned == seq.length:
                plan.sampled.append(entry)
                seq.length += 1
            if seq.shared and count == 1:
                shared.setdefault(seq.shared, []).append(entry)
            if seq.request.prompt_logprobs is not None:
                upto = min(seq.planned, len(seq.prompt) - 1)
                if upto > seq.scored:
                    alternatives = seq.request.prompt_logprobs
                    plan.scorings.append(
                        Scoring(entry, seq.scored, upto - seq.scored, alternatives)
                    )
                    seq.scored = upto
        plan.shared = [(len(p.keys), entries) for p, entries in shared.items() if len(entries) > 1]

    def _append(self, seq: Sequence, token: int, out: StepOutput) -> None:
        request = seq.request
        if request.max_tokens:
            seq.output.append(token)
            out.ids.append(request.id)
            out.tokens.append(token)
        stopped = request.max_tokens and token in request.stop_ids
        if stopped or len(seq.output) == request.max_tokens:
            out.finished[request.id] = Finish("stop" if stopped else "length")
            self._finish(seq)

    def _finish(self, seq: Sequence) -> None:
        seq.finished = True
        del self._by_id[seq.request.id]
        if seq.row < 0:
            self.waiting.remove(seq)
        else:
            self._release_if_idle(seq)

    def _release_if_idle(self, seq: Sequence) -> None:
        if seq.in_flight:
            return
        self.slots.remember(seq)
        self.slots.detach(seq)
        if seq.request.adapter:
            self._adapters.release(seq.request.adapter)
        del self.running[seq.row]
        self._free_rows.append(seq.row)
        self._released.append(seq.row)
        seq.row = -1

    def _preempt(self, seq: Sequence) -> None:
        assert len(self.running) > 1, "the memory plan has room for any one request"
        self._release_if_idle(seq)
        self.waiting.appendleft(seq)
        self._preemptions += 1
