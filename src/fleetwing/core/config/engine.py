"""How the engine uses its device."""

from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta

from fleetwing.core.config.option import option
from fleetwing.core.errors import ConfigError

Count = Annotated[int, Meta(ge=1)]


@dataclass(frozen=True)
class DeviceConfig:
    device: str = option("auto", "auto, cpu, cuda or cuda:N.")
    enforce_eager: bool = option(False, "Launch each kernel by itself, without captured steps.")


@dataclass(frozen=True)
class CacheConfig:
    gpu_memory_utilization: Annotated[float, Meta(gt=0, le=1)] = option(
        0.92, "The share of the device's memory to use, above 0 and at most 1."
    )
    kv_cache_tokens: Count | None = option(
        None, "Tokens that the KV cache holds. Default: what memory allows."
    )
    enable_prefix_caching: bool = option(True, "Reuse the KV of prompts that begin alike.")
    block_size: Count = option(1, "Tokens in a page of the KV cache. A platform may raise it.")


@dataclass(frozen=True)
class SchedulerConfig:
    max_num_seqs: Count | None = option(
        None, "Most requests that run at once. Default: 256 on a GPU, 64 on a CPU."
    )
    max_num_batched_tokens: Count | None = option(
        None,
        "Most tokens in a step. Default: 512 on a CPU; 8192 on a GPU, and fewer while requests "
        "decode and few prompts wait.",
    )
    enable_chunked_prefill: bool = option(True, "Split long prompts over steps. Always on.")

    def __post_init__(self) -> None:
        if not self.enable_chunked_prefill:
            raise ConfigError(
                "Chunked prefill cannot be switched off.",
                fix="To compute prompts whole, raise --max-num-batched-tokens.",
            )
