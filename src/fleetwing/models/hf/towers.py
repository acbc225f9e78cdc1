"""Builds Transformers' vision tower around tensors that the native path has loaded."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from fleetwing.core.errors import ModelError
from fleetwing.models.hf.skeleton import build, parse
from fleetwing.models.spec import HubConfig


def image_features(
    hub_config: HubConfig, tensors: dict[str, Tensor], dtype: torch.dtype, device: torch.device
) -> Callable[..., Any]:
    """The model's `get_image_features`. It shares the tensors, and so follows their updates."""
    config = parse(transformers.CONFIG_MAPPING[hub_config["model_type"]], hub_config)
    model = build(transformers.MODEL_MAPPING[type(config)], config, dtype)
    del model.language_model
    wanted = {f"model.{name}": t.shape for name, t in model.state_dict().items()}
    if differing := wanted.items() ^ {(name, t.shape) for name, t in tensors.items()}:
        raise ModelError(
            f"The tower of Transformers {transformers.__version__} differs from the "
            f"checkpoint's, at {min(differing)[0]}.",
            fix="Use --model-impl transformers, or another release of Transformers.",
        )
    for name, buffer in list(model.named_buffers()):
        _set(model, name, buffer.to(device))
    for name, tensor in tensors.items():
        _set(model, name.removeprefix("model."), tensor)
    return partial(model.get_image_features, return_dict=True)


def _set(model: nn.Module, name: str, tensor: Tensor) -> None:
    path, _, leaf = name.rpartition(".")
    owner = model.get_submodule(path)
    learned = isinstance(getattr(owner, leaf), nn.Parameter)
    setattr(owner, leaf, nn.Parameter(tensor, requires_grad=False) if learned else tensor)
