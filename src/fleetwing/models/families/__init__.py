"""Each family states how it differs from Llama. Defaults are Transformers' own."""

from fleetwing.models.families import (
    gemma,
    gemma4,
    gpt2,
    gpt_oss,
    llama,
    mistral,
    mixtral,
    phi3,
    qwen,
    qwen3_5,
)

__all__ = [
    "gemma",
    "gemma4",
    "gpt2",
    "gpt_oss",
    "llama",
    "mistral",
    "mixtral",
    "phi3",
    "qwen",
    "qwen3_5",
]
