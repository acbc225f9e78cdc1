"""Finds out what a module computes by running it. Its name and its class prove nothing."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from fleetwing.layers.spec import NormSpec
from fleetwing.models.hf.passes import Unconvertible
from fleetwing.ops.activation import ACTIVATIONS
from fleetwing.ops.norm import Norm, rms_norm

EPSILONS = ("variance_epsilon", "eps", "epsilon", "norm_eps")
CAP_PROBE = torch.tensor([1e-3, 1e9, -300.0, -20.0, -1.0, 0.0, 0.5, 4.0, 50.0])


def close(got: Tensor, wanted: Tensor, tolerance: float = 2e-5) -> bool:
    if got.shape != wanted.shape:
        return False
    return bool((got - wanted).abs().max() <= tolerance * wanted.abs().max())


def noise(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape)))


def norm_of(module: nn.Module) -> NormSpec | None:
    """The RMSNorm that it is, if it is one. It may be on the meta device."""
    parameters = dict(module.named_parameters())
    eps = next((x for name in EPSILONS if isinstance(x := getattr(module, name, 0), float)), None)
    weight = parameters.pop("weight", None)
    if eps is None or parameters or (weight is not None and weight.ndim != 1):
        return None
    width = 48 if weight is None else len(weight)
    values = {} if weight is None else {"weight": noise(width)}
    # Off centre, to tell a LayerNorm; tiny, so that epsilon matters; huge, to meet any clamp.
    x = (noise(1, 3, width) + 1) * torch.tensor([1.0, eps**0.5, 1e4])[:, None]
    try:
        wanted = functional_call(module, values, (x,))
    except (RuntimeError, TypeError, ValueError):
        return None
    for offset in (0.0, 1.0):
        got = rms_norm(x, Norm(values.get("weight"), eps, offset))
        if isinstance(wanted, Tensor) and close(got, wanted):
            return NormSpec(eps, offset)
    return None


def activation_of(function: Any) -> str | None:
    if not callable(function):
        return None
    x = torch.cat([torch.linspace(-8, 8, 64), torch.tensor([-1e4, 30.0, 1e4])])
    try:
        wanted = function(x.clone())
    except (RuntimeError, TypeError, ValueError):
        return None
    matches = (n for n, ours in ACTIVATIONS.items() if torch.allclose(ours(x), wanted, atol=2e-6))
    return next(matches, None)


def embedding_scale(module: Any) -> float:
    table, ids = noise(len(module.weight), 4), torch.arange(3, 9)[None]
    wanted = functional_call(module, {"weight": table}, (ids,))
    scale = float(wanted[0, 0, 0] / table[3, 0])
    if not close(table[ids] * scale, wanted):
        raise Unconvertible("its embedding is more than a table")
    return scale


def logit_curve(answered: Tensor) -> tuple[float, float]:
    """The scale and the soft cap that turn `CAP_PROBE` into `answered`."""
    answered = answered.flatten().float().cpu()
    if answered.shape == CAP_PROBE.shape:
        scale, largest = float(answered[0] / CAP_PROBE[0]), float(answered[1])
        cap = 0.0 if largest > 1e8 * scale else largest
        fitted = cap * torch.tanh(CAP_PROBE * scale / cap) if cap else CAP_PROBE * scale
        if torch.allclose(fitted, answered, rtol=1e-5):
            return 1.0 if abs(scale - 1) < 1e-6 else scale, cap
    raise Unconvertible("it does more to its logits than to scale and cap them")
