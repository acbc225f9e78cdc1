"""Norm weights. The ops that follow an RMSNorm apply it, so that it can be fused into them."""

from typing import NamedTuple

from torch import Tensor

from fleetwing.layers.spec import NormSpec
from fleetwing.layers.weights import Weights
from fleetwing.ops.norm import Norm
from fleetwing.ops.pointwise import layer_norm


class LayerNorm(NamedTuple):
    weight: Tensor
    bias: Tensor
    eps: float


def make_norm(weights: Weights, name: str, size: int, spec: NormSpec) -> Norm:
    return Norm(weights.tensor(f"{name}.weight", size), spec.eps, spec.offset)


def make_input_norm(weights: Weights, name: str, size: int, spec: NormSpec) -> Norm | LayerNorm:
    if not spec.centred:
        return make_norm(weights, name, size, spec)
    weight, bias = (weights.tensor(f"{name}.{part}", size) for part in ("weight", "bias"))
    return LayerNorm(weight, bias, spec.eps)


def normed(x: Tensor, norm: Norm | LayerNorm) -> tuple[Tensor, Norm | None]:
    """The input of the next op, and the norm that is left for that op to apply."""
    return (layer_norm(x, *norm), None) if isinstance(norm, LayerNorm) else (x, norm)
