"""Builds the model that a config names, and fills its weights."""

from dataclasses import replace
from pathlib import Path

import torch

import fleetwing.models.families  # noqa: F401  (Importing a family registers it.)
from fleetwing.core.config import ModelConfig
from fleetwing.core.errors import ConfigError, ModelError
from fleetwing.core.hub import fetch, read_config
from fleetwing.layers.weights import Weights
from fleetwing.models.checkpoint import Checkpoint, shard_names
from fleetwing.models.decoder import Decoder
from fleetwing.models.dummy import fill_dummy
from fleetwing.models.model import Model
from fleetwing.models.spec import FAMILIES, DecoderSpec, HubConfig

DTYPES = {
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "half": torch.float16,
    "float32": torch.float32,
    "float": torch.float32,
}
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def load_model(config: ModelConfig, device: torch.device, free_bytes: int) -> Model:
    folder = fetch(config.model, config.revision)
    hub_config = read_config(folder, config.hf_overrides)
    spec = _describe(hub_config)
    dtype = _choose_dtype(config, hub_config)
    length = _choose_length(config, spec.max_length)

    needed = Decoder(Weights(dtype, torch.device("meta")), spec, 1).weight_bytes
    if needed > free_bytes:
        raise ConfigError(
            f"The weights need {needed / 2**30:,.1f} GiB, but {device} has "
            f"{free_bytes / 2**30:,.1f} GiB to spare.",
            fix="Choose a smaller model or --dtype, or raise --gpu-memory-utilization.",
        )

    weights = Weights(dtype, device)
    if config.load_format == "dummy":
        model = Decoder(weights, spec, length)
        fill_dummy(weights, config.seed or 0)
        return model
    checkpoint = _open_checkpoint(config, folder)
    if spec.tied and HEAD in checkpoint and EMBEDDING in checkpoint:
        # As in Transformers, a saved head that differs from the embedding unties the two.
        if torch.equal(checkpoint.read(HEAD), checkpoint.read(EMBEDDING)):
            checkpoint.drop(HEAD)
        else:
            spec = replace(spec, tied=False)
    model = Decoder(weights, spec, length)
    checkpoint.load(weights.targets)
    return model


def _describe(hub_config: HubConfig) -> DecoderSpec:
    model_type = hub_config.get("model_type")
    if model_type not in FAMILIES:
        raise ModelError(
            f"Fleetwing cannot run models of type {model_type!r}.",
            fix=f"It runs {', '.join(sorted(FAMILIES))}.",
        )
    if scheme := hub_config.get("quantization_config"):
        raise ModelError(
            f"Fleetwing cannot read checkpoints quantized with {scheme.get('quant_method')!r}.",
            fix="Use the model's unquantized checkpoint.",
        )
    try:
        return FAMILIES[model_type](hub_config)
    except KeyError as error:
        raise ModelError(f"config.json lacks {error}.", fix="Add it with --hf-overrides.") from None


def _choose_dtype(config: ModelConfig, hub_config: HubConfig) -> torch.dtype:
    saved = hub_config.get("dtype") or hub_config.get("torch_dtype") or "float32"
    name = saved if config.dtype == "auto" else config.dtype
    if name not in DTYPES:
        raise ModelError(f"Fleetwing cannot compute in {name}.", fix="Choose another --dtype.")
    return DTYPES[name]


def _choose_length(config: ModelConfig, supported: int) -> int:
    if config.max_model_len and config.max_model_len > supported:
        raise ConfigError(
            f"--max-model-len is {config.max_model_len:,}, but the model's context is "
            f"{supported:,} tokens.",
            fix="Lower it, or raise max_position_embeddings with --hf-overrides.",
        )
    return config.max_model_len or supported


def _open_checkpoint(config: ModelConfig, folder: Path) -> Checkpoint:
    return Checkpoint(fetch(config.model, config.revision, shard_names(folder)))
