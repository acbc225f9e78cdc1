"""Finds a checkpoint's tower, and has its tensors checked and loaded with the decoder's."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from fleetwing.core.config import ModelConfig
from fleetwing.core.errors import ModelError
from fleetwing.core.hub import fetch, read_json
from fleetwing.models.checkpoint import Tensors
from fleetwing.models.spec import DecoderSpec, HubConfig
from fleetwing.models.vision import gemma, qwen
from fleetwing.models.vision.spec import VisionSpec

TOWERS: dict[str, Callable[[HubConfig, DecoderSpec, HubConfig], VisionSpec]] = {
    "gemma4": gemma.gemma4,
    "gemma4_unified": gemma.gemma4_unified,
    "qwen3_5": qwen.qwen3_5,
    "qwen3_5_moe": qwen.qwen3_5,
}


def find_vision(config: ModelConfig, hub_config: HubConfig, text: DecoderSpec) -> VisionSpec | None:
    describe = TOWERS.get(hub_config["model_type"])
    if describe is None or hub_config.get("vision_config") is None:
        return None
    try:
        return describe(hub_config, text, _processor(fetch(config.model, config.revision)))
    except (AttributeError, TypeError, ValueError) as error:
        raise ModelError(
            f"The settings for images hold a value of the wrong kind: {error}."
        ) from None


def with_tower(spec: DecoderSpec, vision: VisionSpec) -> DecoderSpec:
    """The decoder would ignore the tower's modules. Now each of their tensors must be ours."""
    names = [*vision.shapes, *vision.saved_as]
    unused = (module for module in spec.unused if not any(f"{module}." in n for n in names))
    return replace(spec, unused=tuple(unused), rename=partial(_rename, spec, vision))


def _rename(spec: DecoderSpec, vision: VisionSpec, saved: Tensors) -> Tensors:
    def ours(name: str) -> str:
        old = next((prefix for prefix in vision.saved_as if name.startswith(prefix)), None)
        return name if old is None else vision.saved_as[old] + name.removeprefix(old)

    return spec.rename({ours(name): stored for name, stored in saved.items()})


def _processor(folder: Path) -> HubConfig:
    """The image processor's settings, in the order in which Transformers looks for them."""
    whole, own = folder / "processor_config.json", folder / "preprocessor_config.json"
    nested = read_json(whole).get("image_processor") if whole.exists() else None
    return nested or (read_json(own) if own.exists() else {})
