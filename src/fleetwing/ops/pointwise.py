"""Small steps that some families take between the fused ops."""

import torch.nn.functional as F
from torch import Tensor

from fleetwing.ops.activation import ACTIVATIONS
from fleetwing.ops.op import op


@op
def add(x: Tensor, y: Tensor) -> Tensor:
    return x + y


@op
def scaled(x: Tensor, factor: float) -> Tensor:
    return x * factor


@op
def activate(x: Tensor, activation: str) -> Tensor:
    return ACTIVATIONS[activation](x)


@op
def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """Centre and normalize the last dimension."""
    return F.layer_norm(x, weight.shape, weight, bias, eps)


@op
def cap_logits(logits: Tensor, scale: float, cap: float) -> None:
    """In place: cap * tanh(scale * logits / cap), or just the scaling if `cap` is 0."""
    if cap:
        logits.mul_(scale / cap).tanh_().mul_(cap)
    else:
        logits.mul_(scale)
