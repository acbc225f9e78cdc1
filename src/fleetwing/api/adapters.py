"""LoRA adapters, as a caller names them. Each has an intake of its own, for its own tokens."""

import hashlib
import os
import reprlib
from dataclasses import dataclass, replace
from pathlib import Path
from weakref import WeakValueDictionary

from fleetwing.api.assets import TextAssets
from fleetwing.api.intake import Intake
from fleetwing.api.job import Job
from fleetwing.core.config import Config
from fleetwing.core.errors import ModelError, RequestError
from fleetwing.core.params import SamplingParams
from fleetwing.core.request import Adapter

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "tekken.json", "vocab.json")
_TEXT_FILES = (*_VOCABULARIES, "tokenizer_config.json", "added_tokens.json", "merges.txt")
_TEMPLATES = ("special_tokens_map.json", "chat_template.jinja", "chat_template.json")


@dataclass(frozen=True)
class LoRARequest:
    """An adapter that PEFT saved. It is known by its files, so the name and id are only labels."""

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str]


class Adapters:
    """Safe to share between threads."""

    def __init__(self, config: Config, base: Intake) -> None:
        self._config, self._base = config, base
        self._accepted: dict[Adapter, Intake] = {}  # By the engine; the oldest first.
        self._assets: WeakValueDictionary[bytes, TextAssets] = WeakValueDictionary()

    def open(self, request: LoRARequest) -> tuple[Intake, Job | None]:
        """Its intake and, unless the engine has accepted it before, a job that puts it to trial."""
        if not isinstance(request, LoRARequest) or not isinstance(
            request.lora_path, str | os.PathLike
        ):
            raise RequestError(
                f"Expected LoRARequest(name, id, path); got {reprlib.repr(request)}.",
                field="lora_request",
            )
        if not self._config.lora.enable_lora:
            raise RequestError("Adapters need enable_lora=True.", field="lora_request")
        from fleetwing.core.peft import read_folder

        try:
            adapter = read_folder(os.fspath(request.lora_path)).adapter
            if intake := self._accepted.get(adapter):
                return intake, None
            assets = self._text_of(Path(adapter.folder))
        except (ModelError, OSError, ValueError) as error:
            raise _refusal(request, error) from None
        intake = self._base.with_adapter(adapter, assets)
        return intake, intake.completion([[0]], SamplingParams(max_tokens=1, seed=0))

    def accept(self, request: LoRARequest, intake: Intake, trial: Job) -> None:
        """Once the trial has run."""
        if isinstance(trial.error, RequestError):
            raise _refusal(request, trial.error)
        if trial.error is not None:
            raise trial.error
        assert intake.adapter is not None
        recent = [*self._accepted.items(), (intake.adapter, intake)]
        self._accepted = dict(recent[-self._config.lora.max_cpu_loras :])

    def _text_of(self, folder: Path) -> TextAssets:
        """Adapters that come with the same tokenizer share it."""
        config, base = self._config, self._base.assets
        if base.tokenizer is None or not any((folder / name).exists() for name in _VOCABULARIES):
            return base
        files = [folder / name for name in (*_TEXT_FILES, *_TEMPLATES)]
        digests = (hashlib.sha256(file.read_bytes() if file.exists() else b"") for file in files)
        key = b"".join(digest.digest() for digest in digests)
        if (assets := self._assets.get(key)) is None:
            own = replace(config, text=replace(config.text, tokenizer=str(folder)))
            assets = TextAssets.load(own)
            assets = self._assets[key] = replace(assets, chat=assets.chat or base.chat)
        return assets


def _refusal(request: LoRARequest, error: Exception) -> RequestError:
    return RequestError(f"Adapter {reprlib.repr(request.lora_name)}: {error}", field="lora_request")
