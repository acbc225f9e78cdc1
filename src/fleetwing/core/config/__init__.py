"""Every setting, in frozen sections. Each part of the engine gets only its own section."""

import difflib
import os
from dataclasses import dataclass, field, fields
from typing import Any, Self, cast

from fleetwing.core.config.engine import CacheConfig, DeviceConfig, SchedulerConfig
from fleetwing.core.config.lora import LoraConfig
from fleetwing.core.config.model import ModelConfig
from fleetwing.core.config.option import take_section
from fleetwing.core.config.parallel import ParallelConfig
from fleetwing.core.config.quantization import QuantizationConfig
from fleetwing.core.config.speculation import SpeculationConfig
from fleetwing.core.config.text import TextConfig
from fleetwing.core.errors import ConfigError

__all__ = [
    "CacheConfig",
    "Config",
    "DeviceConfig",
    "LoraConfig",
    "ModelConfig",
    "ParallelConfig",
    "QuantizationConfig",
    "SchedulerConfig",
    "SpeculationConfig",
    "TextConfig",
]


@dataclass(frozen=True)
class Config:
    model: ModelConfig
    text: TextConfig
    device: DeviceConfig
    cache: CacheConfig
    quantization: QuantizationConfig
    scheduler: SchedulerConfig
    parallel: ParallelConfig
    lora: LoraConfig
    speculation: SpeculationConfig = field(default_factory=SpeculationConfig)

    def __post_init__(self) -> None:
        parallel = self.parallel
        if self.lora.enable_lora and (
            parallel.pipeline_parallel_size > 1 or parallel.cpu_offload_gb
        ):
            raise ConfigError(
                "--enable-lora works with neither --pipeline-parallel-size nor --cpu-offload-gb.",
                fix="Use --tensor-parallel-size or --quantization to make the model fit.",
            )
        drafting = self.speculation.drafting
        others = {
            "--enable-lora": self.lora.enable_lora,
            "--pipeline-parallel-size": parallel.pipeline_parallel_size > 1,
            "--cpu-offload-gb": parallel.cpu_offload_gb,
        }
        for name, used in others.items():
            if used and drafting and drafting.method != "ngram":
                raise ConfigError(
                    f"Drafts by the method {drafting.method} do not work with {name}.",
                    fix='Use "method": "ngram" in --speculative-config.',
                )

    @classmethod
    def sections(cls) -> dict[str, type]:
        return {section.name: cast(type, section.type) for section in fields(cls)}

    @classmethod
    def from_options(cls, model: str | os.PathLike[str], **options: Any) -> Self:
        """Sort flat keywords into sections, refusing any that is unknown or out of range."""
        options = {
            name: os.fspath(value) if isinstance(value, os.PathLike) else value
            for name, value in {"model": model, **options}.items()
        }
        if type(dtype := options.get("dtype")).__module__ == "torch":
            options["dtype"] = str(dtype).removeprefix("torch.")
        sections = {name: take_section(kind, options) for name, kind in cls.sections().items()}
        for name in options:
            known = [setting.name for kind in cls.sections().values() for setting in fields(kind)]
            close = difflib.get_close_matches(name, known, n=1)
            raise ConfigError(
                f"Fleetwing has no setting {name!r}.",
                fix=f"Did you mean {close[0]!r}?" if close else "See `fleetwing serve --help`.",
            )
        return cls(**sections)
