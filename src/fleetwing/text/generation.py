"""What a model's generation_config.json asks for: its end tokens and its sampling defaults."""

from dataclasses import dataclass
from typing import Any, Self

from fleetwing.core.config import ModelConfig
from fleetwing.core.hub import fetch, read_config, read_json

_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


@dataclass(frozen=True)
class GenerationDefaults:
    end_ids: frozenset[int]
    sampling: dict[str, Any]

    @classmethod
    def load(cls, model: ModelConfig) -> Self:
        folder = fetch(model.model, model.revision)
        config = read_config(folder, model.hf_overrides)
        path = folder / "generation_config.json"
        generation = read_json(path) if path.exists() else {}
        end_ids: list[int] = []
        for source in (model.hf_overrides, generation, config, config.get("text_config")):
            if (found := (source or {}).get("eos_token_id")) is not None:
                end_ids = found if isinstance(found, list) else [found]
                break
        sampling = {key: generation[key] for key in _SAMPLING if generation.get(key) is not None}
        return cls(frozenset(end_ids), sampling)
