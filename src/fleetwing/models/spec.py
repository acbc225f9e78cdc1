"""A native model, as plain data, and the registry of the families that describe one."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import entry_points
from typing import Any, TypeVar

from fleetwing.core.errors import ModelError
from fleetwing.layers.spec import AttentionSpec, ExpertsSpec, MlpSpec, NormSpec
from fleetwing.models.checkpoint import Tensors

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
    embedding_scale: float = 1.0
    learned_positions: bool = False
    logit_softcap: float = 0.0
    # Presents a checkpoint under Llama's names, with each linear as [outputs, inputs].
    rename: Callable[[Tensors], Tensors] = dict
    # Past this length the model rotates every position anew, which a shared KV cache cannot do.
    steady_length: int | None = None


Family = Callable[[HubConfig], DecoderSpec]
F = TypeVar("F", bound=Family)
FAMILIES: dict[str, Family] = {}


def family(model_type: str) -> Callable[[F], F]:
    def register(describe: F) -> F:
        FAMILIES[model_type] = describe
        return describe

    return register


def find_family(model_type: str) -> Family | None:
    """An installed package's family comes before our own. Its entry point is named for the type."""
    for entry in entry_points(group="fleetwing.models", name=model_type):
        try:
            return entry.load()
        except Exception as error:
            raise ModelError(
                f"The plugin for {model_type} models, {entry.value}, cannot be loaded: {error}.",
                fix="Repair or uninstall its package.",
            ) from error
    return FAMILIES.get(model_type)
