"""Which LoRA adapters are served, and how much room they get."""

from dataclasses import dataclass, fields
from typing import Annotated

from msgspec import Meta

from fleetwing.core.config.option import flag, option
from fleetwing.core.errors import ConfigError


@dataclass(frozen=True)
class LoraConfig:
    enable_lora: bool = option(False, "Let requests choose a LoRA adapter.")
    lora_modules: tuple[str, ...] = option((), "Adapters to serve, each as name=path.")
    max_loras: Annotated[int, Meta(ge=1, le=128)] = option(
        8, "Most adapters on the device, and so in one step."
    )
    max_lora_rank: Annotated[int, Meta(ge=1, le=512)] | None = option(
        None, "The highest rank of an adapter. Default: 16, or the highest in --lora-modules."
    )
    max_cpu_loras: Annotated[int, Meta(ge=1)] = option(
        32, "Most adapters kept in host memory. Others are read again when they are needed."
    )
    max_lora_vocabularies: Annotated[int, Meta(ge=0, le=128)] = option(
        1, "Most adapters on the device that have their own embedding or output layer."
    )
    lora_extra_vocab_size: Annotated[int, Meta(ge=0)] = option(
        256, "Most tokens that an adapter may add to the model's vocabulary."
    )

    def __post_init__(self) -> None:
        for setting in fields(self):
            if not self.enable_lora and getattr(self, setting.name) != setting.default:
                raise ConfigError(f"{flag(setting.name)} needs --enable-lora.")
        self.modules()

    @property
    def spare_tokens(self) -> int:
        """Ids beyond the model's own vocabulary that the engine keeps room for."""
        return self.lora_extra_vocab_size if self.enable_lora and self.max_lora_vocabularies else 0

    def modules(self) -> dict[str, str]:
        """`lora_modules`, as paths by name."""
        paths: dict[str, str] = {}
        for entry in self.lora_modules:
            name, _, path = entry.partition("=")
            if not name or not path:
                raise ConfigError(f"--lora-modules takes name=path; got {entry!r}.")
            if name in paths:
                raise ConfigError(f"--lora-modules names {name!r} twice.")
            paths[name] = path
        return paths
