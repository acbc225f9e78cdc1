"""Checkpoints that hold a language model beside towers for other senses."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from fleetwing.models.checkpoint import Tensors
from fleetwing.models.spec import DecoderSpec, Family, HubConfig

INNER = "model.language_model."


def language_model(describe: Family, config: HubConfig, towers: tuple[str, ...]) -> DecoderSpec:
    """`config` is the whole checkpoint's, or the language model's alone."""
    text = config.get("text_config") or config
    tie = {key: config[key] for key in ("tie_word_embeddings",) if key in config}
    spec = describe({"model_type": config["model_type"]} | text | tie)
    unused = (*spec.unused, *(f"model.{tower}" for tower in towers))
    return replace(spec, rename=partial(_unwrap, spec.rename), unused=unused)


def _unwrap(rename: Callable[[Tensors], Tensors], tensors: Tensors) -> Tensors:
    return rename({name.replace(INNER, "model.", 1): stored for name, stored in tensors.items()})
