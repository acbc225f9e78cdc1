"""Which model to load, and how."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from msgspec import Meta

from fleetwing.core.config.option import option

Dtype = Literal["auto", "bfloat16", "float16", "half", "float32", "float"]


@dataclass(frozen=True)
class ModelConfig:
    model: str = field(metadata={"help": "A Hugging Face hub id or a folder."})
    revision: str | None = option(None, "The hub branch, tag or commit to load.")
    model_impl: Literal["auto", "native", "transformers"] = option(
        "auto", "auto, native for Fleetwing's own decoder, or transformers for its model code."
    )
    dtype: Dtype = option("auto", "Weights and activations: auto, bfloat16, float16 or float32.")
    max_model_len: Annotated[int, Meta(ge=2)] | None = option(
        None, "Most tokens in a request, prompt and output together. Default: the most that fit."
    )
    load_format: Literal["auto", "safetensors", "pt", "dummy"] = option(
        "auto", "auto, safetensors, pt for .bin files, or dummy for random weights."
    )
    hf_overrides: dict[str, Any] | None = option(None, "A JSON object laid over config.json.")
    trust_remote_code: bool = option(False, "Run Python code that comes with the model.")
    seed: Annotated[int, Meta(ge=0, le=2**63 - 1)] | None = option(
        None, "Seeds requests that bring no seed, and dummy weights."
    )
