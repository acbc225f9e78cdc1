"""What is kept in fewer bits than the model computes in."""

from dataclasses import dataclass
from typing import Literal

from fleetwing.core.config.option import option


@dataclass(frozen=True)
class QuantizationConfig:
    quantization: Literal["fp8", "int8", "int4"] | None = option(
        None, "Quantize weights as they load: fp8, int8 or int4."
    )
    kv_cache_dtype: Literal["auto", "int8", "fp8"] = option(
        "auto", "What the KV cache holds: auto (the model's dtype), int8 or fp8."
    )
