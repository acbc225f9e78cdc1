"""The model's vocabulary as llguidance needs it, read without Transformers where that can be."""

import codecs
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from fleetwing.core.config import Config
from fleetwing.core.errors import RequestError
from fleetwing.core.hub import read_json
from fleetwing.text.generation import GenerationDefaults
from fleetwing.text.tokenizer import tokenizer_folder

if TYPE_CHECKING:
    from llguidance import LLTokenizer

_ADDED = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)


def load_vocabulary(config: Config, size: int) -> "LLTokenizer":
    """`size` is the model's, which may be above or below the tokenizer's.

    Holds the interpreter's lock for about a second per 150,000 tokens.
    """
    from llguidance import LLTokenizer

    source, own_end = _tokenizer_json(tokenizer_folder(config), config.model.trust_remote_code)
    end_ids = {own_end, *GenerationDefaults.load(config.model).end_ids}
    ends = sorted(token for token in end_ids if token is not None and 0 <= token < size)
    if not ends:
        raise RequestError("The model has no end token, so nothing could end a grammar.")
    try:
        try:
            return LLTokenizer(source, n_vocab=size, eos_token=ends)
        except ValueError:  # The tokenizer has tokens that the model lacks.
            return LLTokenizer(source, eos_token=ends)
    except ValueError as error:
        raise RequestError(
            f"This model's tokenizer cannot follow a grammar: {str(error)[:200]}",
            fix="Structured output needs a byte-level or byte-fallback tokenizer.",
        ) from None


def _tokenizer_json(folder: Path, trust_remote_code: bool) -> tuple[str, int | None]:
    """The tokenizer in the `tokenizers` library's format, and its own end token if it has one."""
    path = folder / "tokenizer_config.json"
    settings = read_json(path) if path.exists() else {}
    if (folder / "tokenizer.json").exists():
        data = (folder / "tokenizer.json").read_bytes().removeprefix(codecs.BOM_UTF8)
    else:
        from transformers import AutoTokenizer

        converted = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        if not hasattr(converted, "backend_tokenizer"):
            raise RequestError("Structured output needs a model that has a tokenizer.json.")
        data = converted.backend_tokenizer.to_str().encode()
    sections = msgspec.json.decode(data, type=dict[str, msgspec.Raw])  # The big ones stay as text.
    listed = msgspec.json.decode(sections.get("added_tokens", b"[]"))
    added = {token["id"]: token for token in listed}
    for key, token in settings.get("added_tokens_decoder", {}).items():
        added.setdefault(int(key), {**_ADDED, **token, "id": int(key)})
    tokens = [added[token_id] for token_id in sorted(added)]
    end = settings.get("eos_token")
    end = end["content"] if isinstance(end, dict) else end
    changes = {"added_tokens": tokens, "padding": None, "truncation": None}
    end_id = next((token["id"] for token in tokens if token["content"] == end), None)
    return msgspec.json.encode({**sections, **changes}).decode(), end_id
