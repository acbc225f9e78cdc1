"""Presents a checkpoint under a Transformers model's names, as `from_pretrained` would."""

import copy
import re
from collections import defaultdict
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from fleetwing.layers.weights import Weights
from fleetwing.models.checkpoint import DERIVED, Stored, Tensors, mismatch, settle_tie
from fleetwing.models.hf.skeleton import HfModel, saved_buffers
from fleetwing.models.source import Source

# Constants that old releases saved.
CONSTANTS = r"(^|\.)(position_ids|masked_bias|causal_mask|(attn|attention)\.bias)$"
Sources = list[tuple[str, str, Stored]]  # The name in the checkpoint, and the pattern it matched.


def arrange(model: HfModel, saved: Tensors) -> Tensors:
    """Unties any of the model's parameters that the checkpoint holds apart."""
    tensors = _convert(model, saved)
    wanted = model.state_dict()
    ignored = [CONSTANTS, *(model._keys_to_ignore_on_load_unexpected or ())]
    computed = dict(model.named_buffers())
    for name in tensors.keys() - wanted.keys():
        if name in computed or any(re.search(pattern, name) for pattern in ignored):
            del tensors[name]
    optional = [CONSTANTS, DERIVED.pattern, *(model._keys_to_ignore_on_load_missing or ())]
    for name, buffer in saved_buffers(model).items():
        if name not in tensors and any(re.search(pattern, name) for pattern in optional):
            tensors[name] = Stored.of(buffer.clone())

    first: dict[nn.Parameter, str] = {}
    for name, parameter in list(model.named_parameters(remove_duplicate=False)):
        kept = first.setdefault(parameter, name)
        if kept != name and not settle_tie(tensors, kept, name):
            owner, _, leaf = name.rpartition(".")
            setattr(model.get_submodule(owner), leaf, copy.deepcopy(parameter))
    return tensors


def ties_of(model: HfModel) -> dict[str, str]:
    first: dict[nn.Parameter, str] = {}
    named = model.named_parameters(remove_duplicate=False)
    return {name: kept for name, p in named if (kept := first.setdefault(p, name)) != name}


def source_of(weights: Weights, ties: dict[str, str], build: Callable[[], HfModel]) -> Source:
    """Names are found on a weightless model of its own, since ours has had its layers swapped."""
    skeleton = cache(build)
    return Source(weights, lambda saved: _convert(skeleton(), saved), ties)


def _convert(model: HfModel, saved: Tensors) -> Tensors:
    mapping = get_model_conversion_mapping(model)
    renamings = [entry for entry in mapping if isinstance(entry, WeightRenaming)]
    converters = [entry for entry in mapping if isinstance(entry, WeightConverter)]
    wanted, prefix = model.state_dict(), model.base_model_prefix
    tensors: Tensors = {}
    groups: dict[str, Sources] = defaultdict(list)
    for old in sorted(saved, key=dot_natural_key):  # Experts are stacked in this order.
        new, pattern = rename_source_key(old, renamings, converters, prefix, wanted)
        if new not in wanted and old in wanted:
            new, pattern = old, None
        if pattern is None or new not in wanted:
            tensors[new] = saved[old]
        else:
            groups[new].append((old, pattern, saved[old]))

    by_pattern = {p: converter for converter in converters for p in converter.source_patterns}
    for name, sources in groups.items():
        run = partial(_run, model, by_pattern[sources[0][1]], name, sources)
        try:
            shapes = run(meta=True)
        except Exception as error:
            raise mismatch(f"the parts of {name} do not fit together ({error})") from None
        for new, empty in shapes.items():
            tensors[new] = Stored(
                tuple(empty.shape),
                sources[0][2].dtype,
                partial(_pick, run, new),
                decoded=sources[0][2].decoded,
            )
    return tensors


def _run(
    model: HfModel, converter: Any, name: str, sources: Sources, meta: bool = False
) -> dict[str, Tensor]:
    converter = copy.deepcopy(converter)
    for old, pattern, stored in sources:
        read = partial(torch.empty, stored.shape, device="meta") if meta else stored.read
        converter.add_tensor(name, old, pattern, read)
    made = converter.convert(name, model=model, config=model.config)
    return {new: value[0] if isinstance(value, list) else value for new, value in made.items()}


def _pick(run: Any, name: str) -> Tensor:
    return run()[name]
