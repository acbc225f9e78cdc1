"""Loads the model that guesses for another."""

from dataclasses import replace

import torch

from fleetwing.core.config import Config, ModelConfig
from fleetwing.core.errors import ConfigError, FleetwingError
from fleetwing.core.hub import fetch, read_config
from fleetwing.models.loader import load_model
from fleetwing.models.model import Model
from fleetwing.models.vision.loading import TOWERS


def load_draft(config: Config, target: Model, device: torch.device, free: int) -> Model | None:
    """The target's own head, or a smaller model, which every rank holds whole."""
    drafting = config.speculation.drafting
    if drafting is None:
        return None
    if target.impl == "fallback":
        raise ConfigError(
            "This model keeps a cache of its own, from which a wrong draft cannot be removed.",
            fix="Leave out --speculative-config.",
        )
    if drafting.model is None:
        return target.predictor
    own = ModelConfig(drafting.model, drafting.revision)
    shared = ("dtype", "load_format", "trust_remote_code", "seed")
    own = replace(own, **{name: getattr(config.model, name) for name in shared})
    try:
        if read_config(fetch(own.model, own.revision), None).get("model_type") in TOWERS:
            own = replace(own, hf_overrides={"vision_config": None})  # It is shown no image.
        draft = load_model(own, device, free, drafting.quantization)
    except FleetwingError as error:
        raise ConfigError(f"The draft model: {error.message}", fix=error.fix) from None
    if not draft.cache_specs:
        raise ConfigError(
            f"{drafting.model} keeps a cache of its own, so it cannot be a draft model.",
            fix="Choose one that runs on the native or the Transformers path.",
        )
    if draft.vocab_size != target.vocab_size:
        raise ConfigError(
            f"The draft model has {draft.vocab_size:,} token ids, not {target.vocab_size:,}.",
            fix="Choose a draft model with the same vocabulary.",
        )
    return draft
