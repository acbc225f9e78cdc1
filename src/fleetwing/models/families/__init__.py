"""Each family states how it differs from Llama. Defaults are Transformers' own."""

from fleetwing.models.families import llama, mixtral, qwen

__all__ = ["llama", "mixtral", "qwen"]
