"""The model's vocabulary as llguidance needs it, read without Transformers where that can be."""

from typing import TYPE_CHECKING

from fleetwing.core.config import Config
from fleetwing.core.errors import RequestError
from fleetwing.core.hub import fetch, read_json
from fleetwing.text.generation import GenerationDefaults

if TYPE_CHECKING:
    from llguidance import LLTokenizer


def load_vocabulary(config: Config, size: int) -> "LLTokenizer":
    """`size` is the model's, which may be above or below the tokenizer's."""
    from llguidance import LLTokenizer

    source, end_ids = _tokenizer_json(config)
    end_ids |= GenerationDefaults.load(config.model).end_ids
    ends = sorted(token for token in end_ids if 0 <= token < size)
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


def _tokenizer_json(config: Config) -> tuple[str, set[int]]:
    """The tokenizer in the `tokenizers` library's format, and its own end token if it has one."""
    from tokenizers import AddedToken, Tokenizer

    name = config.text.tokenizer or config.model.model
    folder = fetch(name, None if config.text.tokenizer else config.model.revision)
    if (folder / "tokenizer.json").exists():
        backend = Tokenizer.from_buffer((folder / "tokenizer.json").read_bytes().lstrip(_BOM))
        path = folder / "tokenizer_config.json"
        settings = read_json(path) if path.exists() else {}
        added = settings.get("added_tokens_decoder", {})
        for key in sorted(added, key=int):
            if backend.id_to_token(int(key)) is None:
                special = added[key].get("special", False)
                backend.add_tokens([AddedToken(added[key]["content"], special=special)])
        end = settings.get("eos_token")
        end = end["content"] if isinstance(end, dict) else end
    else:
        from transformers import AutoTokenizer

        trust = config.model.trust_remote_code
        converted = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust)
        if not hasattr(converted, "backend_tokenizer"):
            raise RequestError("Structured output needs a model that has a tokenizer.json.")
        backend, end = converted.backend_tokenizer, converted.eos_token
    backend.no_padding()
    backend.no_truncation()
    end_id = backend.token_to_id(end) if end else None
    return backend.to_str(), set() if end_id is None else {end_id}


_BOM = b"\xef\xbb\xbf"
