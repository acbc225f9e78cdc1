"""Logprobs whose ties do not depend on how many are asked for."""

from torch import Tensor

from fleetwing.kernels.cpu.jit.launcher import Launcher
from fleetwing.ops.logits import ordered_logprobs


def logprobs(cpu: Launcher, logits: Tensor, token_ids: Tensor, count: int) -> tuple[Tensor, Tensor]:
    return ordered_logprobs(logits, token_ids, count)
