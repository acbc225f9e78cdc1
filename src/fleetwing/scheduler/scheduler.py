"""Fills each step's token budget, and keeps the books when the step comes back."""

from collections import deque

import numpy as np

from fleetwing.core.cache import Capacity
from fleetwing.core.config.lora import LoraConfig
from fleetwing.core.output import Finish, Stats, StepOutput, TokenLogprobs
from fleetwing.core.request import Request
from fleetwing.core.step import FAULT, Admission, StepPlan, StepResult
from fleetwing.scheduler.adapters import AdapterPlaces
from fleetwing.scheduler.budget import step_budget
from fleetwing.scheduler.entries import write_entries
from fleetwing.scheduler.prefix_tree import common_length
from fleetwing.scheduler.sequence import Drafts, Sequence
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
        if seq := self._by_id.pop(request_id, None):
            seq.finished = True
            if seq.row < 0:
                self.waiting.remove(seq)
            else:
                self._release_if_idle(seq)

    def plan(self, drafts: Drafts | None = None) -> StepPlan | None:
        """The next step, or None if there is nothing to do until one commits.

        Drafts are for sequences with nothing in flight. A step that has any must commit before
        its sequences are planned again, since until then their lengths are not known.
        """
        budget = step_budget(self.capacity, self.running.values(), self.waiting)
        # Only the newest can still be in its prompt, so oldest first is also decodes first.
        while (chosen := self._continue_running(budget)) is None:
            if self._in_flight:
                return None
            self._preempt(next(reversed(self.running.values())))
        plan = StepPlan()
        if self.waiting:
            self._admit(chosen, plan, budget - sum(chosen.values()))
        if not chosen:
            return None
        write_entries(plan, chosen, self._fit_drafts(chosen, drafts) if drafts else {}, self.slots)
        plan.released, self._released = self._released, []
        self._in_flight += 1
        return plan

    def commit(self, plan: StepPlan, result: StepResult, out: StepOutput) -> None:
        """Take in the oldest step, and add its news to `out`."""
        self._in_flight -= 1
        out.started.update(self._started)
        self._started.clear()
        tokens = dict(zip(plan.sampled, result.tokens, strict=True))
        drafts, states = result.drafts or plan.drafts, self.slots.states
        for entry, row in enumerate(plan.rows):
            seq, token = self.running[row], tokens.get(entry)
            seq.in_flight -= 1
            # An entry counts if it follows the last that did, and computed the request's own token.
            end, known = seq.committed + plan.counts[entry], len(seq.prompt) + len(seq.output)
            valid = plan.starts[entry] == seq.committed and end <= known
            if entry in drafts and not (valid and seq.output[-1] == drafts[entry]):
                valid = False
                seq.planned -= 1
                seq.length -= 1
            if valid and (token == FAULT or row in result.refused):
                valid = False
                self._fail(seq, result.refused.get(row), out)
            was_in_prompt = seq.committed < len(seq.prompt)
            if valid:
                seq.committed = end
                if was_in_prompt:
                    self.slots.remember(seq)
            if states:
                states.commit(seq, plan, entry, valid)
            if valid and not seq.finished:
                if was_in_prompt and (scores := result.prompt_logprobs.get(entry)):
                    out.prompt_logprobs.setdefault(seq.request.id, []).extend(scores)
                self.slots.expire(seq)
                if token is not None:
                    self._append(seq, token, result.logprobs.get(entry), out)
            if seq.finished:
                self._release_if_idle(seq)

    def stats(self) -> Stats:
        pools, size = self.slots.pools, self.capacity.page_size
        states = [self.slots.states.pool] if self.slots.states else []
        return Stats(
            running=len(self._by_id) - len(self.waiting),
            waiting=len(self.waiting),
            slots_in_use=size * sum(pool.in_use for pool in pools) + sum(s.in_use for s in states),
            slots_total=size * sum(pool.size for pool in pools) + sum(s.size for s in states),
            preemptions=self._preemptions,
            prefix_queried_tokens=self._queried,
            prefix_hit_tokens=self._hits,
        )

    def _continue_running(self, budget: int) -> dict[Sequence, int] | None:
        """Token counts for the running sequences, or None if their slots cannot be had."""
        chosen = {}
        for seq in self.running.values():
            if seq.finished or seq.planned == seq.end or budget <= 0:
                continue
            count = seq.next_chunk(budget, self.capacity.overrun)
            upto = seq.planned + count
            if upto > seq.reserved and not self.slots.reserve(seq, upto):
                return None
            chosen[seq] = count
            budget -= count
        return chosen

    def _admit(self, chosen: dict[Sequence, int], plan: StepPlan, budget: int) -> None:
        passed: list[Sequence] = []
        unplaced: list[Sequence] = []  # Those of them whose adapter has no place.
        prompting = [seq for seq in self.running.values() if seq.committed < len(seq.prompt)]
        while self.waiting and budget > 0 and self._free_rows:
            seq = self.waiting[0]
            if (adapter := seq.request.adapter) and not self._adapters.admits(adapter, unplaced):
                unplaced.append(seq)
                passed.append(self.waiting.popleft())
                if len(passed) == self.capacity.rows:
                    break
                continue
            cached = self.slots.find_cached(seq)
            if leader := self._leader(seq, cached.pages.shape[1], prompting):
                if states := self.slots.states:
                    states.mark(leader, common_length(leader.prompt_keys, seq.prompt_keys[:-1]))
                passed.append(self.waiting.popleft())
                if len(passed) == self.capacity.rows:
                    break
                continue
            if not self.slots.has_room(seq, cached, len(self.running)):
                break
            self.slots.attach(seq, cached)
            count = seq.next_chunk(budget, self.capacity.overrun)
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

    def _leader(self, seq: Sequence, pages: int, prompting: list[Sequence]) -> Sequence | None:
        """A request for which the part of its prompt after `pages` is being computed right now."""
        size = self.capacity.page_size
        end = pages * size + max(WORTH_WAITING, size)
        if not self.slots.caching or end > min(seq.scored, len(seq.prompt) - 1):
            return None
        last = seq.request.prompt[end - 1]
        alike = (
            other
            for other in prompting
            if other.committed < end <= len(other.prompt)
            and other.request.prompt[end - 1] == last
            and other.salt == seq.salt
            and np.array_equal(other.prompt_keys[:end], seq.prompt_keys[:end])
        )
        return next(alike, None)

    def _fit_drafts(self, chosen: dict[Sequence, int], drafts: Drafts) -> Drafts:
        """Those for which the step has room. They never preempt a request."""
        capacity, states = self.capacity, self.slots.states
        room = min(capacity.draft_entries - len(chosen), capacity.budget - sum(chosen.values()))
        if states:
            room = min(room, states.pool.available)
        fitting = {}
        for seq, tokens in drafts.items():
            if seq not in chosen or seq.planned + 1 != seq.length:
                continue
            count = min(len(tokens), room, seq.end - seq.length)
            upto = seq.length + count
            if count > 0 and (upto <= seq.reserved or self.slots.reserve(seq, upto)):
                fitting[seq] = tokens[:count]
                room -= count
        return fitting

    def _append(
        self, seq: Sequence, token: int, logprobs: TokenLogprobs | None, out: StepOutput
    ) -> None:
        request = seq.request
        if request.max_tokens:
            seq.output.append(token)
            out.ids.append(request.id)
            out.tokens.append(token)
            if logprobs:
                out.logprobs.setdefault(request.id, []).append(logprobs)
        stopped = request.max_tokens and token in request.stop_ids
        if stopped or len(seq.output) == request.max_tokens:
            self._finish(seq, Finish("stop" if stopped else "length"), out)

    def _fail(self, seq: Sequence, refusal: str | None, out: StepOutput) -> None:
        if refusal is None:
            # Earlier chunks of this request may have left bad KV where others would find it.
            self.slots.tree.clear()
            seq.committed = 0
        if not seq.finished:
            self._finish(seq, Finish("error", refusal or FAULT_MESSAGE, bool(refusal)), out)

    def _finish(self, seq: Sequence, finish: Finish, out: StepOutput) -> None:
        seq.finished = True
        del self._by_id[seq.request.id]
        out.finished[seq.request.id] = finish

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
