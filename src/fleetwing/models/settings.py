"""What every path settles before it allocates: the dtype, the context, and whether it fits."""

import torch

from fleetwing.core.config import ModelConfig
from fleetwing.core.errors import ConfigError, ModelError
from fleetwing.models.spec import HubConfig

DTYPES = {
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "half": torch.float16,
    "float32": torch.float32,
    "float": torch.float32,
}
OLD_KEYS = {
    "n_head": "num_attention_heads",
    "n_embd": "hidden_size",
    "n_embed": "hidden_size",
    "n_layer": "num_hidden_layers",
}


def with_current_keys(hub_config: HubConfig) -> HubConfig:
    old = {new: hub_config[key] for key, new in OLD_KEYS.items() if hub_config.get(key)}
    return old | hub_config


def choose_dtype(config: ModelConfig, hub_config: HubConfig) -> torch.dtype:
    sections = (hub_config, hub_config.get("text_config") or {})
    saved = (section.get(key) for section in sections for key in ("dtype", "torch_dtype"))
    name = next(filter(None, saved), "float32") if config.dtype == "auto" else config.dtype
    if name not in DTYPES:
        raise ModelError(f"Fleetwing cannot compute in {name}.", fix="Choose another --dtype.")
    return DTYPES[name]


def stated_vocabulary(hub_config: HubConfig) -> int | None:
    text = hub_config.get("text_config")
    size = (text if isinstance(text, dict) else hub_config).get("vocab_size")
    return size if isinstance(size, int) and size > 0 else None


def choose_length(config: ModelConfig, supported: int) -> int:
    if config.max_model_len and config.max_model_len > supported:
        raise ConfigError(
            f"--max-model-len is {config.max_model_len:,}, but the model's context is "
            f"{supported:,} tokens.",
            fix="Lower it, or raise max_position_embeddings with --hf-overrides.",
        )
    return config.max_model_len or supported


def batched_length(config: ModelConfig, supported: int, steady: int | None) -> int | None:
    """The context on our KV cache, or None if the one that was asked for is beyond it."""
    length = choose_length(config, supported)
    if steady is None or length <= steady:
        return length
    return None if config.max_model_len else steady


def unsteady(steady: int | None) -> str:
    return f"past {steady:,} tokens its longrope scaling changes the keys of earlier ones"


def check_fit(needed: int, free_bytes: int, device: torch.device) -> None:
    if needed > free_bytes:
        raise ConfigError(
            f"The weights need {needed / 2**30:,.1f} GiB, but {device} has "
            f"{free_bytes / 2**30:,.1f} GiB to spare.",
            fix="Choose a smaller model or --dtype, set --quantization, --tensor-parallel-size "
            "or --cpu-offload-gb, or raise --gpu-memory-utilization.",
        )
