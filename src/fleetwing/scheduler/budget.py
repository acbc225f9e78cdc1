"""How many tokens the next step may take."""

from collections.abc import Collection
from itertools import chain

from fleetwing.core.cache import Capacity
from fleetwing.scheduler.sequence import Sequence


def step_budget(
    capacity: Capacity, running: Collection[Sequence], waiting: Collection[Sequence]
) -> int:
    """Every request that decodes waits for the whole step, so beside them a few prompts are spread
    over short steps. A backlog is better cleared in long ones, and gets half of its tokens in each.
    """
    most, paced = capacity.budget, capacity.paced_tokens
    if paced is None or paced >= most or all(seq.planned < len(seq.prompt) for seq in running):
        return most
    backlog = 0
    for seq in chain(running, waiting):
        backlog += seq.length - seq.planned
        if backlog >= 2 * most:
            return most
    # However many decode, they all fit, and prompts get as much again.
    return min(max(paced, backlog // 2, 2 * len(running)), most)
