"""Builds a Transformers model without weights, and then gives it ours."""

import copy
import re
import threading
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.models.auto import modeling_auto as auto

from fleetwing.core.config import ModelConfig
from fleetwing.core.errors import ModelError
from fleetwing.layers.weights import Weights
from fleetwing.models.settings import OLD_KEYS
from fleetwing.models.spec import HubConfig

HfModel = Any  # A PreTrainedModel.
HfConfig = Any  # A PreTrainedConfig.
SENSES = re.compile("vision|visual|image|audio")
AUTO_CLASSES = {
    "AutoModelForImageTextToText": auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    "AutoModelForCausalLM": auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
}


def find_classes(config: ModelConfig, hub_config: HubConfig) -> tuple[type, HfConfig]:
    """The model's class and its config. Code from the checkpoint runs only if it is trusted."""
    model_type, remote = hub_config["model_type"], hub_config.get("auto_map") or {}
    own_code = next((remote[name] for name in AUTO_CLASSES if name in remote), None)
    if own_code and config.trust_remote_code:
        kind = _remote_class(own_code, config)
        if "AutoConfig" in remote:
            return kind, parse(_remote_class(remote["AutoConfig"], config), hub_config)
        return kind, parse(kind.config_class, hub_config)

    if model_type == "mistral" and "layer_types" in hub_config:  # As AutoConfig has it.
        model_type = "ministral"
    names = [table[model_type] for table in AUTO_CLASSES.values() if model_type in table]
    if not names and own_code:
        raise ModelError(
            f"Models of type {model_type!r} need the code that comes with the checkpoint.",
            fix="Read that code, then pass --trust-remote-code.",
        )
    if not names:
        raise ModelError(
            f"Fleetwing cannot run models of type {model_type!r}: Transformers "
            f"{transformers.__version__} has no decoder-only language model of that name.",
            fix="If the model is a new one, upgrade Transformers.",
        )
    saved_as = [name for name in names if name in (hub_config.get("architectures") or ())]
    kind = getattr(transformers, (saved_as or names)[0])
    hf_config = parse(transformers.CONFIG_MAPPING[model_type], hub_config)
    masked = model_type in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    if hf_config.is_encoder_decoder or (masked and not hub_config.get("is_decoder")):
        raise ModelError(f"Fleetwing cannot run {model_type} models: they are not decoder-only.")
    if kind.config_class is hf_config.sub_configs.get("text_config"):
        hf_config = hf_config.get_text_config()
    return kind, hf_config


def build(kind: Any, config: HfConfig, dtype: torch.dtype) -> HfModel:
    """Parameters are on the meta device. Buffers are real, since no checkpoint restores them."""
    thread = threading.get_ident()

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        if parameter.is_meta or threading.get_ident() != thread:
            return None
        return nn.Parameter(parameter.to("meta"), requires_grad=False)

    hook = nn.modules.module.register_module_parameter_registration_hook(to_meta)
    with hook, torch.random.fork_rng(devices=[]):
        model = kind._from_config(
            copy.deepcopy(config), dtype=dtype, experts_implementation="eager"
        )
    in_float32 = [glob.replace("*", ".*") for glob in model._get_dtype_plan(dtype)]
    for name, parameter in model.named_parameters():
        if any(re.search(pattern, name) for pattern in in_float32):
            parameter.data = parameter.data.float()
    return model.eval()


def text_modules(model: HfModel) -> dict[str, nn.Module]:
    """Every module but those of the towers, which have configs of their own, for other senses."""
    text = model.config.get_text_config()
    sections = [s for s in model.config.sub_configs if text is not model.config or SENSES.search(s)]
    others = [getattr(model.config, name, None) for name in sections]
    towers = {type(other) for other in others if other is not text} - {type(None), type(text)}

    def walk(name: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
        if type(getattr(module, "config", None)) not in towers:
            yield name, module
            for child_name, child in module.named_children():
                yield from walk(f"{name}.{child_name}".removeprefix("."), child)

    return dict(walk("", model))


def text_configs(model: HfModel) -> list[HfConfig]:
    found = (getattr(module, "config", None) for module in text_modules(model).values())
    return list({id(c): c for c in found if isinstance(c, transformers.PreTrainedConfig)}.values())


def set_attention(configs: list[HfConfig], name: str) -> None:
    for config in configs:
        config._attn_implementation_internal = name  # The property would reach the towers too.


def allocate(modules: dict[str, nn.Module], weights: Weights) -> None:
    """Give memory and a target to each tensor that the modules still hold."""
    made: dict[nn.Parameter, nn.Parameter] = {}
    for prefix, module in modules.items():
        for name, old in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if not old.is_meta:
                continue
            if old not in made:
                tensor = weights.empty(*old.shape, dtype=old.dtype)
                weights.fill_from(f"{prefix}.{name}".removeprefix("."), tensor)
                made[old] = nn.Parameter(tensor, requires_grad=False)
            setattr(module, name, made[old])
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, buffer.to(weights.device))


def saved_buffers(model: HfModel) -> dict[str, Tensor]:
    state = model.state_dict()
    return {name: buffer for name, buffer in model.named_buffers() if name in state}


def _remote_class(reference: str, config: ModelConfig) -> Any:
    return get_class_from_dynamic_module(reference, config.model, revision=config.revision)


def parse(kind: Any, hub_config: HubConfig) -> HfConfig:
    values = copy.deepcopy(hub_config)
    for old, new in OLD_KEYS.items():
        field = kind.attribute_map.get(new, new)
        if old in values and hasattr(kind, field) and not hasattr(kind, old):
            values.setdefault(field, values[old])
    for chosen_by_us in ("attn_implementation", "_attn_implementation", "experts_implementation"):
        values.pop(chosen_by_us, None)  # These may name kernels to download.
    values.pop("quantization_config", None)  # Its tensors reach the model decoded.
    return kind.from_dict(_with_floats(values))


def _with_floats(value: Any) -> Any:
    """Transformers saves infinity as {"__float__": "Infinity"}."""
    if isinstance(value, dict):
        if value.keys() == {"__float__"}:
            return float(value["__float__"])
        return {key: _with_floats(item) for key, item in value.items()}
    return [_with_floats(item) for item in value] if isinstance(value, list) else value
