"""Norm weights. The ops that follow a norm apply it, so that it can be fused into them."""

from fleetwing.layers.spec import NormSpec
from fleetwing.layers.weights import Weights
from fleetwing.ops.norm import Norm


def make_norm(weights: Weights, name: str, size: int, spec: NormSpec) -> Norm:
    return Norm(weights.tensor(f"{name}.weight", size), spec.eps, spec.offset)
