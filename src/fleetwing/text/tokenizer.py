"""The model's tokenizer: Transformers' own for encoding, and each token's bytes for decoding."""

import re
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from fleetwing.core.config import Config
from fleetwing.core.errors import ModelError, RequestError
from fleetwing.core.hub import SMALL_FILES, fetch, read_json

_SLICE = 8192  # Characters counted at a time, to refuse a huge text without encoding it all.
_CUT_SLACK = 32  # Tokens that cutting a text in two may add.
_MISTRAL = re.compile("[sx]tral")  # Also Ministral, Mixtral, Pixtral and Voxtral.
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def tokenizer_folder(config: Config) -> Path:
    name = config.text.tokenizer or config.model.model
    patterns = (*SMALL_FILES, "*.py") if config.model.trust_remote_code else SMALL_FILES
    return fetch(name, None if config.text.tokenizer else config.model.revision, patterns)


class TextTooLong(Exception):
    """A text holds more tokens than the caller's limit. They were not all counted."""


class Tokenizer:
    """Safe to share between threads."""

    def __init__(self, hf: Any) -> None:
        self.hf = hf
        self._lock = threading.Lock()
        self._backend = getattr(hf, "backend_tokenizer", None)
        owner = next(kind for kind in type(hf).__mro__ if "_encode_plus" in vars(kind))
        self._direct = self._backend is not None and owner.__name__ == "TokenizersBackend"
        if self._backend is not None:
            self._backend.no_padding()
            self._backend.no_truncation()
        added = hf.added_tokens_decoder
        self.added = {token.content: token_id for token_id, token in added.items()}
        self.special_ids = frozenset(i for i, token in added.items() if token.special)
        self.end_id: int | None = hf.eos_token_id
        decoder = self._backend and self._backend.decoder
        recipe = decoder.__getstate__() if decoder else b""
        self._byte_level = _byte_alphabet() if b'"ByteLevel"' in recipe else None
        self._byte_fallback = b'"ByteFallback"' in recipe or self._backend is None
        self._anchor = self.encode("a", special=False)[-1:]
        self._anchor_length = len(self.decode(self._anchor))
        self.pieces: dict[int, bytes] = _Lazy(self._piece)

    @classmethod
    def load(cls, config: Config) -> "Tokenizer":
        folder = tokenizer_folder(config)
        from transformers import AutoTokenizer

        fix = "Name one with --tokenizer, or pass --skip-tokenizer-init and send token ids."
        options = {"trust_remote_code": config.model.trust_remote_code}
        hub = read_json(folder / "config.json") if (folder / "config.json").exists() else {}
        if "transformers_version" not in hub and not _MISTRAL.search(str(hub.get("model_type"))):
            options["fix_mistral_regex"] = False  # As by default, less a warning that is wrong.
        try:
            hf = AutoTokenizer.from_pretrained(folder, **options)
        except Exception as error:  # The tokenizers library raises the base class itself.
            cause = " ".join(str(error).split())[:300]
            raise ModelError(
                f"The tokenizer in {folder} cannot be read: {cause}", fix=fix
            ) from None
        # With no files to read, Transformers returns a tokenizer with an empty vocabulary.
        files = {"tokenizer.json", "tekken.json", *hf.vocab_files_names.values()}
        if hf.vocab_files_names and not any((folder / name).exists() for name in files):
            raise ModelError(f"{folder} holds no tokenizer.", fix=fix)
        return cls(hf)

    def encode(self, text: str, *, special: bool = True, limit: int | None = None) -> list[int]:
        """Raises TextTooLong, early and in bounded memory, if `text` is far beyond `limit`."""
        check_unicode(text)
        if limit is not None and len(text) > max(_SLICE, limit):
            self.check_length(text, limit)
        if self._direct:  # Unlike `encode`, the batch call lets other threads run.
            assert self._backend is not None
            return self._backend.encode_batch_fast([text], add_special_tokens=special)[0].ids
        with self._lock:
            return self.hf.encode(text, add_special_tokens=special, verbose=False)

    def check_length(self, text: str, limit: int) -> None:
        count = 0
        for start in range(0, len(text), _SLICE):
            count += len(self.encode(text[start : start + _SLICE], special=False)) - _CUT_SLACK
            if count > limit:
                raise TextTooLong

    def decode(self, ids: Sequence[int], *, skip_special: bool = False) -> str:
        """A whole text, from its beginning."""
        if self._backend is not None:
            return self._backend.decode(ids, skip_special_tokens=skip_special)
        return self.hf.decode(
            ids, skip_special_tokens=skip_special, clean_up_tokenization_spaces=False
        )

    def _piece(self, token_id: int) -> bytes:
        """What a token adds in the middle of a text. It may be part of a character."""
        try:
            name = self.hf.convert_ids_to_tokens(token_id)
        except (IndexError, KeyError):
            name = None
        if name is None:  # Models pad their vocabulary beyond the tokenizer's.
            return b""
        if self._byte_level:
            if name in self.added or not all(char in self._byte_level for char in name):
                return name.encode()
            return bytes(self._byte_level[char] for char in name)
        if self._byte_fallback and (byte := _BYTE_TOKEN.fullmatch(name)):
            return bytes.fromhex(byte[1])
        # Decoders treat a text's first token differently, so put another before it.
        return self.decode([*self._anchor, token_id])[self._anchor_length :].encode()


def check_unicode(text: str) -> None:
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(
                f"The text holds half a surrogate pair at character {error.start:,}.",
                field="prompt",
            ) from None


class _Lazy(dict[int, bytes]):
    def __init__(self, make: Callable[[int], bytes]) -> None:
        self._make = make

    def __missing__(self, key: int) -> bytes:
        value = self[key] = self._make(key)
        return value


def _byte_alphabet() -> dict[str, int]:
    """Byte-level vocabularies spell a printable byte as itself, and the others from U+0100 on."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(256)) - set(printable))
    return {chr(byte): byte for byte in printable} | {chr(256 + i): b for i, b in enumerate(others)}
