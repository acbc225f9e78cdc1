"""A native model, as plain data, and the registry of the families that describe one."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import entry_points
from typing import Any, TypeVar

from fleetwing.core.errors import ModelError
from fleetwing.layers.delta import DeltaSpec
from fleetwing.layers.layer_inputs import LayerInputsSpec
from fleetwing.layers.mesh import Mesh
from fleetwing.layers.spec import AttentionSpec, ExpertsSpec, MlpSpec, NormSpec
from fleetwing.models.checkpoint import Tensors

HubConfig = dict[str, Any]  # config.json


@dataclass(frozen=True)
class LayerSpec:
    attention: AttentionSpec
    mlp: MlpSpec | ExpertsSpec
    recurrent: DeltaSpec | None = None  # Takes the place of `attention`.
    # These two need sandwich norms.
    side_experts: ExpertsSpec | None = None  # Run beside `mlp`, and each has a norm on its output.
    scaled: bool = False  # A learned number scales the layer's result, residual included.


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
    layer_inputs: LayerInputsSpec | None = None
    predictor: LayerSpec | None = None  # Of the head under `mtp`, which predicts a token further.
    unused: tuple[str, ...] = ()  # Modules that a checkpoint may have, and the decoder ignores.


def check_spec(spec: DecoderSpec, mesh: Mesh) -> None:
    """Raise for what a spec can say, but the decoder cannot do."""
    attentions = [layer.attention for layer in spec.layers if not layer.recurrent]
    extras = spec.layer_inputs or any(x.side_experts or x.scaled for x in spec.layers)
    lacks = {
        "model without attention layers": not attentions,
        "attention with more than one of sinks, a gate and a soft cap": any(
            a.sinks + a.gated + bool(a.softcap) > 1 for a in attentions
        ),
        "value norm without a head norm": any(a.value_norm and not a.head_norm for a in attentions),
        "side experts, layer scales or per-layer embeddings without sandwich norms": (
            extras and not spec.norm.sandwich
        ),
        "pipeline whose layers share keys and values": (
            mesh.stages > 1 and any(a.kv_from is not None for a in attentions)
        ),
        "pipeline with per-layer embeddings": mesh.stages > 1 and spec.layer_inputs,
    }
    for what, needed in lacks.items():
        if needed:
            raise ModelError(f"The native decoder runs no {what}.")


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
