"""Speculative decoding: where drafts come from, and how many."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from fleetwing.core.config.option import option
from fleetwing.core.errors import ConfigError

Count = Annotated[int, Meta(ge=1)]
EXAMPLE = '{"method": "ngram", "num_speculative_tokens": 3}'
METHODS = ("ngram", "draft_model", "mtp")
ALIASES = {"qwen3_next_mtp": "mtp", "qwen3_5_mtp": "mtp"}
OWN_KEYS = {
    "ngram": ("prompt_lookup_min", "prompt_lookup_max"),
    "draft_model": ("model", "revision", "quantization"),
}


@dataclass(frozen=True)
class Drafting:
    """The keys of --speculative-config, which are vLLM's."""

    num_speculative_tokens: Annotated[int, Meta(ge=1, le=16)]
    method: str | None = None
    disable_by_batch_size: Count | None = None
    prompt_lookup_min: Count | None = None
    prompt_lookup_max: Count | None = None
    model: str | None = None
    revision: str | None = None
    quantization: Literal["fp8", "int8", "int4"] | None = None

    @property
    def lookup(self) -> tuple[int, int]:
        """The shortest and the longest n-gram to look for."""
        shortest = self.prompt_lookup_min or min(2, self.prompt_lookup_max or 2)
        return shortest, self.prompt_lookup_max or max(shortest, 5)


@dataclass(frozen=True)
class SpeculationConfig:
    speculative_config: dict[str, Any] | None = option(
        None, f"Guess tokens ahead, and check them in one step. A JSON object, such as {EXAMPLE}."
    )

    def __post_init__(self) -> None:
        _ = self.drafting

    @cached_property
    def drafting(self) -> Drafting | None:
        if self.speculative_config is None:
            return None
        known = [field.name for field in fields(Drafting)]
        for key in self.speculative_config.keys() - known:
            raise _refusal(f"has no key {key!r}", f"Its keys are {', '.join(known)}.")
        try:
            given = msgspec.convert(self.speculative_config, Drafting)
        except msgspec.ValidationError as error:
            raise _refusal(f"is not valid: {error}") from None
        if given.model in ("ngram", "[ngram]") and given.method in (None, "ngram"):
            given = replace(given, method="ngram", model=None)
        method = given.method or ("draft_model" if given.model else None)
        drafting = replace(given, method=ALIASES.get(method or "", method))
        _check(drafting)
        return drafting


def _check(drafting: Drafting) -> None:
    method = drafting.method
    if method not in METHODS:
        fact = f"has no method {method!r}" if method else "names neither a method nor a model"
        raise _refusal(fact, f"The methods are {', '.join(METHODS)}.")
    for owner, keys in OWN_KEYS.items():
        for key in keys:
            if owner != method and getattr(drafting, key) is not None:
                raise _refusal(f"takes {key!r} with the method {owner}, and not with {method}")
    if method == "draft_model" and not drafting.model:
        raise _refusal("names no draft model", 'Give its hub id or folder as "model".')
    shortest, longest = drafting.lookup
    if shortest > longest:
        raise _refusal(f"has a prompt_lookup_min of {shortest}, above the maximum of {longest}")


def _refusal(fact: str, fix: str = f"An example is {EXAMPLE}.") -> ConfigError:
    return ConfigError(f"--speculative-config {fact}.", fix=fix)
