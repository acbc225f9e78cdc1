"""A native model, as plain data, and the registry of the families that describe one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fleetwing.layers.spec import AttentionSpec, ExpertsSpec, MlpSpec, NormSpec

HubConfig = dict[str, Any]  # config.json


@dataclass(frozen=True)
class LayerSpec:
    attention: AttentionSpec
    mlp: MlpSpec | ExpertsSpec


@dataclass(frozen=True)
class DecoderSpec:
    vocab_size: int
    hidden_size: int
    max_length: int
    norm: NormSpec
    layers: tuple[LayerSpec, ...]
    tied: bool


Family = Callable[[HubConfig], DecoderSpec]
FAMILIES: dict[str, Family] = {}


def family(model_type: str) -> Callable[[Family], Family]:
    def register(describe: Family) -> Family:
        FAMILIES[model_type] = describe
        return describe

    return register
