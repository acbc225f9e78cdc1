import pytest

from fleetwing.core.cache import Capacity, PoolSpec
from fleetwing.core.output import StepOutput
from fleetwing.core.request import Request
from fleetwing.core.step import StepResult
from fleetwing.scheduler.scheduler import Scheduler


def steps_for(lengths, decoding, paced=20):
    """The tokens in each step that computes these prompts, while some other requests decode."""
    capacity = Capacity(64, 100, 1000, 1, (PoolSpec(5000),), paced_tokens=paced)
    scheduler = Scheduler(capacity, prefix_caching=False)

    def step():
        plan, out = scheduler.plan(), StepOutput()
        scheduler.commit(plan, StepResult([7] * len(plan.sampled)), out)
        assert set(out.ids) >= set(range(decoding))
        return sum(plan.counts)

    for id_ in range(decoding):
        scheduler.add(Request(id_, [1], 500))
    if decoding:
        step()
    for id_, length in enumerate(lengths, decoding):
        scheduler.add(Request(id_, [1] * length, 1))
    sizes = []
    while len(scheduler.running) + len(scheduler.waiting) > decoding:
        sizes.append(step())
    return sizes


@pytest.mark.parametrize(
    ("lengths", "decoding", "sizes"),
    [
        pytest.param([15], 2, [17], id="a short prompt is computed whole"),
        pytest.param([15, 15], 2, [20, 14], id="a few prompts take short steps"),
        pytest.param([50] * 6, 2, [100, 100, 53, 27, 20, 12], id="a backlog takes long ones"),
        pytest.param([300], 2, [100, 100, 53, 27, 20, 12], id="and so does a long prompt"),
        pytest.param([150], 0, [100, 50], id="with nothing decoding, nobody is kept waiting"),
        pytest.param([40], 30, [60, 40], id="many decodes leave room for prompts"),
    ],
)
def test_prompts_keep_decodes_waiting_only_as_long_as_their_backlog_calls_for(
    lengths, decoding, sizes
):
    assert steps_for(lengths, decoding) == sizes


@pytest.mark.parametrize("paced", [None, 500])
def test_without_a_pace_below_the_budget_steps_are_filled(paced):
    assert steps_for([15, 115], 2, paced) == [100, 34]
