"""How a native model sees, as plain data."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from fleetwing.core.errors import ModelError
from fleetwing.models.spec import HubConfig

Shapes = dict[str, tuple[int, ...]]
Arrays = dict[str, np.ndarray]
# Transformers has more. A tower with another one runs on Transformers' path, which knows them.
ACTIVATIONS = ("gelu", "gelu_new", "gelu_pytorch_tanh", "quick_gelu", "relu", "silu")


class Pixels(NamedTuple):
    """One image of a request."""

    inputs: Arrays  # For the model's `get_image_features`.
    tokens: int  # That it gives.
    grid: tuple[int, ...] = ()  # Of those tokens, if they have a position on each axis.


@dataclass(frozen=True)
class VisionSpec:
    """It lists the tower's tensors, so that they are checked and loaded without Transformers."""

    config: HubConfig  # For Transformers to build the tower from.
    shapes: Shapes  # By Transformers' names.
    split: Callable[[Arrays], list[Pixels]]  # From the processor's outputs.
    most_tokens: int  # Of one image, as its processor is set.
    # Bytes of activations for an image of this many tokens, in a dtype of this many bytes.
    activations: Callable[[int, int], int]
    saved_as: dict[str, str] = field(default_factory=dict)  # A checkpoint's prefixes, and ours.
    # For M-RoPE, how many of its frequencies follow time, height and width, by turns.
    sections: tuple[int, ...] = ()
    both_ways: bool = False  # An image's tokens see each other, in the windowed layers.
    everywhere: bool = False  # And in the others, whatever the window.
    aliases: dict[int, int] = field(default_factory=dict)  # Tokens that are embedded as others.


def tower_settings(config: HubConfig, defaults: dict[str, Any]) -> dict[str, Any]:
    """The vision_config, checked now for whatever would fail when the tower is built."""
    settings = defaults | config["vision_config"]
    for key, default in defaults.items():
        value = settings[key]
        sound = type(value) is type(default) and (isinstance(value, bool | str) or value > 0)
        if not sound or (isinstance(value, str) and value not in ACTIVATIONS):
            raise ModelError(f"The vision_config's {key} is {value!r}, which is not supported.")
    kind = (settings.get("rope_parameters") or {}).get("rope_type", "axial")
    if kind not in ("axial", "default"):
        raise ModelError(f"The vision_config's rope_type is {kind!r}, which is not supported.")
    return settings


def require(holds: bool, rule: str) -> None:
    if not holds:
        raise ModelError(f"The vision_config is inconsistent: {rule}.")


def tower_config(config: HubConfig, hidden: int) -> HubConfig:
    """The checkpoint's tower, before the least language model that has its width."""
    counts = ("num_hidden_layers", "num_attention_heads", "num_key_value_heads")
    text = {"hidden_size": hidden, "vocab_size": 8, "layer_types": ["full_attention"]}
    text |= dict.fromkeys(counts, 1)
    return {key: config[key] for key in ("model_type", "vision_config")} | {"text_config": text}


def biased(name: str, *shape: int) -> Shapes:
    """A linear layer, a convolution or a LayerNorm."""
    return {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
