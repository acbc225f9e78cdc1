"""Each family states how it differs from Llama. Defaults are Transformers' own."""

from fleetwing.models.families import gemma, gpt2, llama, mistral, mixtral, phi3, qwen

__all__ = ["gemma", "gpt2", "llama", "mistral", "mixtral", "phi3", "qwen"]
