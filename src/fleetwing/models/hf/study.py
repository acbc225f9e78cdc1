"""Runs a small untouched model once, to learn which of its modules ours can stand in for."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from fleetwing.models.hf import hook
from fleetwing.models.hf.passes import WholePass
from fleetwing.models.hf.probes import activation_of, close, norm_of
from fleetwing.models.hf.skeleton import HfModel, text_modules
from fleetwing.models.hf.watch import watching
from fleetwing.ops.activation import gated
from fleetwing.ops.experts import experts
from fleetwing.ops.norm import Norm
from fleetwing.ops.rope import rope_and_store

QKV, HEAD_NORMS = ("q_proj", "k_proj", "v_proj"), ("q_norm", "k_norm")
MLP = ("gate_proj", "up_proj", "down_proj")
# Agreement on one input says nothing of a clamp or a threshold that it did not reach. So a block
# is replaced whole only if it ran nothing but these.
SMOOTH = frozenset(
    """_to_copy _unsafe_view add addmm alias arange bmm cat clone constant_pad_nd detach empty
    expand gelu mean mm mul neg permute pow rsqrt select silu slice split t transpose unsqueeze
    view""".split()  # noqa: SIM905
)


@dataclass
class Recipe:
    """Modules by name, each with what its replacement must know."""

    linears: set[str] = field(default_factory=set)
    norms: set[str] = field(default_factory=set)
    experts: dict[str, str] = field(default_factory=dict)  # The activation.
    mlps: dict[str, str] = field(default_factory=dict)
    attention: dict[str, tuple[bool, bool]] = field(default_factory=dict)  # Rotates, has a cap.
    tuples: dict[str, int] = field(default_factory=dict)  # Those that answer with one: its length.


@dataclass
class Visit:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    smooth: bool
    calls: list[Any]  # Of attention, within it.
    last: Any


def study(model: HfModel, ids: Tensor) -> Recipe:
    modules = text_modules(model)
    recipe = Recipe()
    for name, visits in _visit(model, modules, ids).items():
        module = modules[name]
        if isinstance(visits[0].result, tuple):
            recipe.tuples[name] = len(visits[0].result)
        one_input = all(len(v.args) == 1 and not v.kwargs for v in visits)
        if one_input and type(module).forward in (nn.Linear.forward, Conv1D.forward):
            recipe.linears.add(name)
        elif one_input and "norm" in type(module).__name__.lower():
            recipe.norms.add(name)
        elif one_input and (activation := _as_mlp(module, visits[0])):
            recipe.mlps[name] = activation
        elif activation := _as_experts(module, visits[0]):
            recipe.experts[name] = activation
        elif len(kinds := {_as_attention(module, v) for v in visits}) == 1 and (
            kind := kinds.pop()
        ):
            recipe.attention[name] = kind
    return recipe


def _visit(model: HfModel, modules: dict[str, nn.Module], ids: Tensor) -> dict[str, list[Visit]]:
    visits: dict[str, list[Visit]] = {}
    current, marks = WholePass(len(ids), ids.device), []

    def enter(module: nn.Module, args: Any) -> None:
        marks.append((len(watch.names), len(current.calls)))

    def leave(name: str, module: nn.Module, args: Any, kwargs: Any, result: Any) -> None:
        operations, calls = marks.pop()
        smooth = SMOOTH.issuperset(watch.names[operations:])
        if isinstance(result, Tensor):
            result = watch.unwatched(result.clone)()  # The caller may add to it in place.
        visit = Visit(args, kwargs, result, smooth, current.calls[calls:], current.last)
        visits.setdefault(name, []).append(visit)

    link = hook.attach(model)
    for name, module in modules.items():
        module.register_forward_pre_hook(enter)
        module.register_forward_hook(partial(leave, name), with_kwargs=True)
    try:
        with watching() as watch:
            hook.run(model, link, current, ids, position_ids=torch.arange(len(ids))[None])
    finally:
        for module in modules.values():
            module._forward_pre_hooks.clear()
            module._forward_hooks.clear()
    return visits


def _holds(module: nn.Module, linears: tuple[str, ...], others: tuple[str, ...] = ()) -> bool:
    """Whether it has these plain linears, and no tensors but theirs and those of `others`."""
    owners = {name.partition(".")[0] for name in module.state_dict()}
    plain = all(type(getattr(module, name, None)) is nn.Linear for name in linears)
    return plain and owners <= {*linears, *others}


def _same_bias(module: nn.Module, names: tuple[str, ...]) -> bool:
    return len({getattr(module, name).bias is None for name in names}) == 1


def _as_mlp(module: Any, visit: Visit) -> str | None:
    if not (visit.smooth and _holds(module, MLP) and _same_bias(module, MLP)):
        return None
    x, activations = visit.args[0], ("act_fn", "activation_fn")
    name = next(filter(None, (activation_of(getattr(module, a, None)) for a in activations)), None)
    if name is None or module.down_proj.out_features != x.shape[-1]:
        return None
    inner = gated(torch.cat([module.gate_proj(x), module.up_proj(x)], dim=-1), name)
    return name if close(module.down_proj(inner), visit.result) else None


def _as_experts(module: Any, visit: Visit) -> str | None:
    layout = [getattr(module, flag, None) for flag in ("has_gate", "has_bias", "is_transposed")]
    if layout != [True, False, False] or len(visit.args) != 3 or visit.kwargs:
        return None
    name = activation_of(getattr(module, "act_fn", None))
    if name is None or module.state_dict().keys() != {"gate_up_proj", "down_proj"}:
        return None
    x, ids, weights = visit.args
    count = len(module.down_proj)
    if getattr(module, "total_experts", count) != count or int(ids.max()) >= count:
        return None
    for gain in (1, 1000):  # The second meets any clamp.
        got = experts(x * gain, ids, weights, module.gate_up_proj, module.down_proj, name)
        if not close(got, module(x * gain, ids, weights)):
            return None
    return name


def _as_attention(module: Any, visit: Visit) -> tuple[bool, bool] | None:
    if len(visit.calls) != 1 or not visit.smooth or not _same_call(visit):
        return None
    if not (_holds(module, (*QKV, "o_proj"), HEAD_NORMS) and _same_bias(module, QKV)):
        return None
    (call,), (q, attended) = visit.calls, visit.last
    cap = getattr(module, "attn_logit_softcapping", None)
    scale, softcap, sinks = call.scoring
    if scale != getattr(module, "scaling", None) or softcap not in (0, cap) or sinks is not None:
        return None
    x = (visit.args[0] if visit.args else visit.kwargs["hidden_states"])[0]
    qkv = torch.cat([getattr(module, name)(x) for name in QKV], dim=1)
    norms, out = _head_norms(module, q.shape[-1]), module.o_proj
    if norms is None or qkv.numel() != q.numel() + call.kv.numel():
        return None
    if getattr(module, "head_dim", None) != q.shape[-1] or out.in_features != q[0].numel():
        return None
    if not close(F.linear(attended.flatten(1), out.weight, out.bias)[None], visit.result[0]):
        return None
    scratch = WholePass(len(x), x.device)
    for rope in (None, *_ropes(scratch, visit.kwargs.get("position_embeddings"), q.shape[-1])):
        kv = torch.empty_like(call.kv)
        got = rope_and_store(qkv, kv, scratch.index, scratch.index, rope, *norms)
        if close(got, q) and close(kv, call.kv):
            return rope is not None, bool(softcap)
    return None


def _same_call(visit: Visit) -> bool:
    """Whether it is called, and answers, as `SwappedAttention` is."""
    inputs = len(visit.args) + ("hidden_states" in visit.kwargs)
    answers = isinstance(visit.result, tuple) and visit.result[1:] == (None,)
    shares = any(isinstance(v, dict) or "shared" in k for k, v in visit.kwargs.items())
    return inputs == 1 and "attention_mask" in visit.kwargs and answers and not shares


def _head_norms(module: nn.Module, head_dim: int) -> list[Norm] | None:
    found = [getattr(module, name) for name in HEAD_NORMS if hasattr(module, name)]
    if not found:
        return []
    specs = {norm_of(norm) if isinstance(norm, nn.Module) else None for norm in found}
    shapes = [getattr(getattr(norm, "weight", None), "shape", None) for norm in found]
    spec = specs.pop()
    if spec is None or specs or shapes != [(head_dim,)] * 2:
        return None
    return [Norm(norm.weight, spec.eps, spec.offset) for norm in found]


def _ropes(scratch: WholePass, angles: Any, head_dim: int) -> list[Tensor]:
    if not (isinstance(angles, tuple) and len(angles) == 2):
        return []
    cos, sin = angles
    fits = cos.ndim == 3 and cos.shape[:2] == (1, scratch.tokens) and cos.shape[2] <= head_dim
    return [scratch.rope(cos, sin)] if fits else []
