"""Fleetwing: an LLM inference and serving engine."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fleetwing.api.adapters import LoRARequest
    from fleetwing.api.async_llm import AsyncLLM
    from fleetwing.api.llm import LLM
    from fleetwing.api.outputs import CompletionOutput, Logprob, RequestOutput
    from fleetwing.core.errors import (
        ConfigError,
        EngineError,
        FleetwingError,
        ModelError,
        RequestError,
    )
    from fleetwing.core.params import SamplingParams, StructuredOutputsParams
    from fleetwing.text.formats.events import ToolCall

__all__ = [
    "LLM",
    "AsyncLLM",
    "CompletionOutput",
    "ConfigError",
    "EngineError",
    "FleetwingError",
    "LoRARequest",
    "Logprob",
    "ModelError",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
    "ToolCall",
]

# Loaded on first use, so that the command line and the engine's process import only their part.
_HOMES = {
    "api.adapters": ["LoRARequest"],
    "api.async_llm": ["AsyncLLM"],
    "api.llm": ["LLM"],
    "api.outputs": ["CompletionOutput", "Logprob", "RequestOutput"],
    "core.errors": ["ConfigError", "EngineError", "FleetwingError", "ModelError", "RequestError"],
    "core.params": ["SamplingParams", "StructuredOutputsParams"],
    "text.formats.events": ["ToolCall"],
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("fleetwing")
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"fleetwing.{module}"), name)
    raise AttributeError(f"module 'fleetwing' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
