"""Transformers holds a layer's experts in two tensors, where most checkpoints have three each."""

from operator import itemgetter

from fleetwing.layers.spec import ExpertsSpec
from fleetwing.models.checkpoint import Tensors
from fleetwing.models.spec import DecoderSpec


def native_names(spec: DecoderSpec, saved: Tensors) -> Tensors:
    """A checkpoint's tensors, or a live model's, under the decoder's names."""
    tensors = spec.rename(saved)
    for index, layer in enumerate(spec.layers):
        name = f"model.layers.{index}"
        if layer.side_experts:
            unstack(tensors, f"{name}.experts", layer.side_experts)
        if isinstance(mlp := layer.mlp, ExpertsSpec):
            unstack(tensors, f"{name}.mlp.experts", mlp, f"{name}.{mlp.block}.experts")
            if router := tensors.pop(f"{name}.mlp.gate.weight", None):
                tensors[f"{name}.{mlp.block}.gate.weight"] = router
    return tensors


def unstack(tensors: Tensors, name: str, spec: ExpertsSpec, to: str | None = None) -> None:
    """Replace any stacks of the module `name` by each expert's own tensors, there or under `to`."""
    gate, up, down = spec.projections
    halves = {gate: slice(spec.width), up: slice(spec.width, None)}
    for kind, parts in ("gate_up_proj", halves), ("down_proj", {down: slice(None)}):
        stack = tensors.get(f"{name}.{kind}")
        if stack is None or len(stack.shape) != 3:
            continue
        del tensors[f"{name}.{kind}"]
        for expert in range(stack.shape[0]):
            for projection, rows in parts.items():
                own = f"{to or name}.{expert}.{projection}.weight"
                tensors[own] = stack.view(itemgetter((expert, rows)))
