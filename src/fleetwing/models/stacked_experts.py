"""Transformers holds a layer's experts in two tensors, where its checkpoints have three each."""

import re
from operator import itemgetter

from fleetwing.layers.spec import ExpertsSpec
from fleetwing.models.checkpoint import Tensors
from fleetwing.models.spec import DecoderSpec

_IN_MEMORY = re.compile(
    r"(model\.layers\.\d+)\.mlp\.(gate\.weight|experts\.gate_up_proj|experts\.down_proj)"
)


def native_names(spec: DecoderSpec, saved: Tensors) -> Tensors:
    """A checkpoint's tensors, or a live model's, under the decoder's names."""
    tensors = spec.rename(saved)
    layers = {f"model.layers.{i}": layer.mlp for i, layer in enumerate(spec.layers)}
    for match in filter(None, map(_IN_MEMORY.fullmatch, list(tensors))):
        name, layer, kind = match[0], match[1], match[2]
        if not isinstance(mlp := layers.get(layer), ExpertsSpec):
            continue
        if kind == "gate.weight":
            tensors[f"{layer}.{mlp.block}.{kind}"] = tensors.pop(name)
        elif len(tensors[name].shape) == 3:
            stack, (gate, up, down) = tensors.pop(name), mlp.projections
            halves = {gate: slice(mlp.width), up: slice(mlp.width, None)}
            parts = {down: slice(None)} if kind.endswith("down_proj") else halves
            for expert in range(stack.shape[0]):
                for projection, rows in parts.items():
                    own = f"{layer}.{mlp.block}.experts.{expert}.{projection}.weight"
                    tensors[own] = stack.view(itemgetter((expert, rows)))
    return tensors
