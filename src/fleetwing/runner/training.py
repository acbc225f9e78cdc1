"""What a training loop asks of each rank, between requests."""

import torch
from torch import Tensor

from fleetwing.core.cache import Capacity
from fleetwing.core.errors import EngineError
from fleetwing.runner.runner import Runner, on_platform


@on_platform
def check_weights(runner: Runner, tensors: dict[str, Tensor]) -> None:
    runner.residence.check(tensors)


@on_platform
def update_weights(runner: Runner, tensors: dict[str, Tensor]) -> None:
    runner.residence.update(tensors)
    runner.model.weights_changed()


@on_platform
def sleep(runner: Runner) -> None:
    for residence, model in runner.residents:
        residence.sleep(model)
    runner.drop_cache_and_steps()
    runner.platform.trim()


@on_platform
def wake_up(runner: Runner, capacity: Capacity, eager: bool) -> None:
    """Steps are captured anew, since the tensors that they read have moved."""
    runner.platform.trim()  # The trainer may have left memory in the allocator.
    try:
        for residence, _ in runner.residents:
            residence.wake()
        runner.allocate_cache(capacity)
        if not eager:
            runner.capture()
    except torch.OutOfMemoryError:
        raise EngineError(
            f"{runner.platform.describe()} no longer has room for the weights and the KV cache.",
            fix="Free what has taken their place, and call wake_up again.",
        ) from None
