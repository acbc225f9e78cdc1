"""The scheduler against a pretend device, whose slots hold the very tokens that they came from."""

import itertools
from collections import deque

import numpy as np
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

    def run(self, plan):
        for admission in plan.admissions:
            self.tokens[admission.row] = admission.tokens.tolist()
            self.salts[admission.row] = admission.request.cache_salt
            self.pages[admission.row] = {}
        for grant in plan.grants:
            self.pages[grant.row].update(enumerate(grant.pages.T.tolist(), grant.first_page))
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
        drawn = []
        for row, start, count in (entries[i] for i in plan.sampled):
            assert len(self.tokens[row]) == start + count
            drawn.append(next_token(self.tokens[row]))
            self.tokens[row].append(drawn[-1])
        return StepResult(drawn)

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
    )
    def start(self, page, windows, tokens, budget, depth, caching):
        pools = tuple(PoolSpec(tokens // page, window) for window in windows)
        self.capacity = Capacity(4, budget, MAX_LENGTH, page, pools, depth)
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

    def step(self):
        if plan := self.scheduler.plan():
            self.in_flight.append((plan, self.device.run(plan)))
            self.reached.update(["shared"] * len(plan.shared))
        assert self.in_flight or not self.open, "requests wait, and nothing is under way"
        if self.in_flight and (plan is None or len(self.in_flight) == self.capacity.depth):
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
    thorough = settings(max_examples=120, stateful_step_count=20, deadline=None, database=None)

    run_state_machine_as_test(seed(0)(Machine), settings=thorough)

    assert Machine.reached == {"preemptions", "prefix_hit_tokens", "shared"}
