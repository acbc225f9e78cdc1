"""Scaling a block's branches, and joining them to the residual stream."""

from torch import Tensor

from fleetwing.ops.activation import ACTIVATIONS
from fleetwing.ops.norm import Norm, rms_norm
from fleetwing.ops.op import op
from fleetwing.ops.pointwise import add


@op
def add_normed(x: Tensor, y: Tensor, norm: Norm, scale: Tensor | None = None) -> Tensor:
    """(x + norm(y)) * scale, where `x` and `y` are [rows, width] and `scale` is one number."""
    total = add(x, rms_norm(y, norm))
    return total if scale is None else total * scale


@op
def gate_values(gate: Tensor, values: Tensor, activation: str) -> Tensor:
    """activation(gate) * values. Both are [tokens, width], and the rows of `values` lie apart."""
    return (ACTIVATIONS[activation](gate.float()) * values.float()).to(gate.dtype)
