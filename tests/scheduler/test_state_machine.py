"""The scheduler against a pretend device, whose slots hold the very tokens that they came from."""

import itertools
import random
from collections import deque

import numpy as np
import pytest
from hypothesis import seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from fleetwing.core.cache import Capacity, PoolSpec
from fleetwing.core.output import StepOutput
from fleetwing.core.request import Request
from fleetwing.core.step import StepResult
from fleetwing.runner.inputs import Shape, find_runs, lay_out
from fleetwing.scheduler import slots
from fleetwing.scheduler.scheduler import Scheduler

MAX_LENGTH = 96
STOP = 0


def next_token(tokens):
    return hash(tuple(tokens)) % 40


def continuation(request):
    tokens = list(request.prompt)
    while len(tokens) < len(request.prompt) + request.max_tokens:
        tokens.append(next_token(tokens))
        if tokens[-1] in request.stop_ids:
            break
    return tokens[len(request.prompt) :]


class Device:
    def __init__(self, capacity):
        self.capacity = capacity
        self.tokens, self.salts, self.pages = {}, {}, {}
        self.memory = [{} for _ in capacity.pools]
        self.states = {}

    def run(self, plan):
        for admission in plan.admissions:
            self.tokens[admission.row] = admission.tokens.tolist()
            self.salts[admission.row] = admission.request.cache_salt
            self.pages[admission.row] = {}
        for grant in plan.grants:
            self.pages[grant.row].update(enumerate(grant.pages.T.tolist(), grant.first_page))
        for entry, token in plan.drafts.items():
            self.tokens[plan.rows[entry]][plan.starts[entry] :] = [token]
        assert len(plan.rows) <= self.capacity.entries
        if self.capacity.states:
            self.recur(plan)
        entries = list(zip(plan.rows, plan.starts, plan.counts, strict=True))
        assert sum(plan.counts) <= self.capacity.step_tokens
        for group, (pool, memory) in enumerate(zip(self.capacity.pools, self.memory, strict=True)):
            for row, start, count in entries:
                for position in range(start, start + count):
                    memory[self.slot(row, group, position)] = self.kv(row, position)
            for row, start, count in entries:
                for position in range(
                    max(start - (pool.window or start + 1) + 1, 0), start + count
                ):
                    assert memory[self.slot(row, group, position)] == self.kv(row, position)
        for length, members in plan.shared:
            assert len({self.kv(plan.rows[m], length - 1) for m in members}) == 1
            assert all(plan.starts[m] >= length for m in members)
        places = [(row, start + count) for row, start, count in (entries[i] for i in plan.sampled)]
        assert all(len(self.tokens[row]) >= length for row, length in places)
        drawn = [next_token(self.tokens[row][:length]) for row, length in places]
        for (row, length), token in zip(places, drawn, strict=True):
            self.tokens[row][length : length + 1] = [token]
        return StepResult(drawn)

    def recur(self, plan):
        """Hold the plan to the contract of `Runs`, in which a state is all the tokens so far."""
        tokens = sum(plan.counts)
        layout = lay_out(plan, Shape(tokens, False), self.capacity.entries)
        runs, saved = find_runs(plan, layout), {}
        for offset, count, source in zip(runs.offsets, runs.counts, runs.sources, strict=True):
            entry = layout.offsets.tolist().index(offset)
            row, start = plan.rows[entry], plan.starts[entry]
            assert self.states[source] == self.kv(row, start - 1) if source else start == 0
            assert runs.saves[offset + count - 1]
            for i in np.flatnonzero(runs.saves[offset : offset + count]):
                slot = runs.saves[offset + i]
                assert slot <= self.capacity.states and slot not in saved
                assert runs.sources.tolist().count(slot) == (slot == source)
                saved[slot] = self.kv(row, start + i)
        self.states |= saved

    def slot(self, row, group, position):
        index, offset = divmod(position, self.capacity.page_size)
        page = self.pages[row][index][group]
        assert 1 <= page <= self.capacity.pools[group].pages
        return page, offset

    def kv(self, row, position):
        assert position < len(self.tokens[row])
        return self.salts[row], tuple(self.tokens[row][: position + 1])


class Machine(RuleBasedStateMachine):
    reached = set()

    @initialize(
        page=st.sampled_from([1, 16]),
        windows=st.sampled_from([(None,), (None, 5), (20,)]),
        tokens=st.sampled_from([MAX_LENGTH, 2 * MAX_LENGTH]),
        budget=st.sampled_from([3, 16, 200]),
        depth=st.integers(1, 3),
        caching=st.sampled_from([True, True, False]),
        states=st.sampled_from([0, 0, 2, 5, 20]),
        paced=st.sampled_from([None, 9]),
    )
    def start(self, page, windows, tokens, budget, depth, caching, states, paced):
        pools = tuple(PoolSpec(tokens // page, window) for window in windows)
        self.capacity = Capacity(
            4, budget, MAX_LENGTH, page, pools, depth, states, 8, paced_tokens=paced
        )
        self.scheduler, self.device = Scheduler(self.capacity, caching), Device(self.capacity)
        self.ids, self.open, self.outputs, self.in_flight = itertools.count(), {}, {}, deque()

    @rule(
        stem=st.sampled_from([0, 17, 50]),
        tail=st.lists(st.integers(1, 2), min_size=1, max_size=4),
        count=st.sampled_from([0, 1, 7, MAX_LENGTH]),
        salt=st.sampled_from(["", "", "other"]),
        stops=st.booleans(),
        copies=st.integers(1, 3),
    )
    def add(self, stem, tail, count, salt, stops, copies):
        prompt = [*range(3, 3 + stem), *tail]
        count = min(count, MAX_LENGTH - len(prompt))
        for id_ in itertools.islice(self.ids, copies):
            stop_ids = frozenset([STOP] * stops)
            self.open[id_] = Request(id_, prompt, count, stop_ids=stop_ids, cache_salt=salt)
            self.outputs[id_] = []
            self.scheduler.add(self.open[id_])

    @precondition(lambda self: self.open)
    @rule(choice=st.integers(0, 9))
    def abort(self, choice):
        id_ = list(self.open)[choice % len(self.open)]
        self.scheduler.abort(self.open.pop(id_).id)

    @rule(count=st.integers(1, 20))
    def steps(self, count):
        for _ in range(count):
            self.step()

    @rule(right=st.lists(st.booleans(), min_size=1, max_size=3), abort=st.booleans())
    def draft(self, right, abort):
        while self.in_flight:
            self.commit()
        drafts = {}
        for seq in self.scheduler.running.values():
            tokens = seq.tokens().tolist()
            for is_right in right:
                tokens.append(next_token(tokens) + (not is_right))
            drafts[seq] = tokens[-len(right) :] if seq.output else []
        if plan := self.scheduler.plan(drafts):
            self.in_flight.append((plan, self.device.run(plan)))
            self.reached.update(["drafts"] * len(plan.drafts))
            if abort:
                self.abort(0)
            self.commit()

    def step(self):
        if plan := self.scheduler.plan():
            self.in_flight.append((plan, self.device.run(plan)))
            self.reached.update(["shared"] * len(plan.shared))
            self.reached.update(["marks"] * len(plan.marks))
        assert self.in_flight or not self.open, "requests wait, and nothing is under way"
        if self.in_flight and (plan is None or len(self.in_flight) == self.capacity.depth):
            self.commit()

    def commit(self):
        out = StepOutput()
        self.scheduler.commit(*self.in_flight.popleft(), out)
        for id_, token in zip(out.ids, out.tokens, strict=True):
            assert id_ in self.open
            self.outputs[id_].append(token)
        for id_ in out.finished:
            assert self.outputs[id_] == continuation(self.open.pop(id_))

    @invariant()
    def every_page_is_accounted_for(self):
        nodes = self.scheduler.slots.tree._deepest_first()
        for group, pool in enumerate(self.scheduler.slots.pools):
            used = [p for s in self.scheduler.running.values() for p in s.pages[group] if p]
            kept = [p for node in nodes for p in node.pages[group] if p]
            free = pool._stack[: pool.free].tolist()
            assert np.array_equal(np.bincount(used, minlength=pool.size + 1), pool.users)
            assert sorted(kept) == np.flatnonzero(pool.kept).tolist()
            assert sorted([*free, *{*used, *kept}]) == list(range(1, pool.size + 1))
            assert pool.in_use == len(set(used))
        if states := self.scheduler.slots.states:
            pool, kept = states.pool, [node.state for node in nodes if node.state]
            assert sorted(kept) == np.flatnonzero(pool.kept).tolist()
            held = {*kept, *np.flatnonzero(pool.users).tolist()}
            assert sorted([*pool._stack[: pool.free], *held]) == list(range(1, pool.size + 1))
            assert pool.users.min() == 0

    def teardown(self):
        if not hasattr(self, "scheduler"):
            return
        for _ in range(4 * MAX_LENGTH * len(self.open) + 3):
            self.step()
        assert not self.open, "a request starved"
        self.every_page_is_accounted_for()
        stats = self.scheduler.stats()
        assert (stats.running, stats.waiting, stats.slots_in_use) == (0, 0, 0)
        self.reached.update(k for k in ("preemptions", "prefix_hit_tokens") if getattr(stats, k))


def test_no_slot_leaks_or_is_shared_wrongly_and_no_request_starves(monkeypatch):
    monkeypatch.setattr(slots, "MIN_SHARED", 16)
    thorough = settings(max_examples=60, stateful_step_count=20, deadline=None, database=None)

    run_state_machine_as_test(seed(0)(Machine), settings=thorough)


@pytest.mark.parametrize("states", [0, 2, 6, 30])
def test_the_same_holds_under_steady_pressure(monkeypatch, states):
    """Hypothesis favours short runs, in which memory seldom runs out."""
    monkeypatch.setattr(slots, "MIN_SHARED", 16)
    monkeypatch.setattr(Machine, "reached", set())
    pick = random.Random(states).choice
    for page, windows, depth in itertools.product([1, 16], [(None,), (None, 5), (20,)], [1, 2, 3]):
        machine, (budget, paced) = Machine(), pick([(7, None), (200, None), (200, 9)])
        machine.start(page, windows, 2 * MAX_LENGTH, budget, depth, True, states, paced)
        for _ in range(25):
            if len(machine.open) < 5:
                tail, count = [pick([1, 2]) for _ in range(3)], pick([1, 7, MAX_LENGTH])
                machine.add(pick([0, 17, 50]), tail, count, "", pick([0, 1]), pick([1, 2, 3]))
            machine.steps(pick([1, 3, 9]))
            machine.draft([pick([True, True, False]) for _ in range(3)], pick(range(9)) == 0)
            if machine.open and pick(range(6)) == 0:
                machine.abort(pick(range(9)))
            machine.every_page_is_accounted_for()
        machine.teardown()

    assert Machine.reached >= {"prefix_hit_tokens", "drafts"} | ({"marks"} if states else set())
    assert states == 2 or Machine.reached >= {"preemptions", "shared"}
