"""The files of a batch. The output is its own journal, so a killed run resumes from it alone."""

import codecs
import fcntl
import hashlib
import os
import shutil
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import msgspec

from fleetwing.core.errors import ConfigError

_RECORD_START = b'{"id":"batch_req_'
_WIDE = {  # UTF-32's little-endian mark begins with UTF-16's, so it comes first.
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


@dataclass(frozen=True)
class Line:
    number: int
    data: bytes
    id: str  # Made from its content, so moving lines or changing their endings keeps it.


def read_lines(path: Path) -> list[Line]:
    try:
        data = path.read_bytes()
        if encoding := next((name for bom, name in _WIDE.items() if data.startswith(bom)), None):
            data = data.decode(encoding).encode()
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"{path} cannot be read: {error}.", fix="Check --input-file.") from None
    lines = []
    seen: Counter[bytes] = Counter()
    for number, raw in enumerate(_entries(data), 1):
        # Joined files have a mark in the middle, and some tools end a file with Ctrl-Z.
        if text := raw.removeprefix(codecs.BOM_UTF8).strip(b" \t\x0b\x0c\x1a"):
            digest = hashlib.sha256(text).digest()
            seen[digest] += 1
            code = hashlib.sha256(digest + b"%d" % seen[digest]).hexdigest()[:24]
            lines.append(Line(number, text, f"batch_req_{code}"))
    if not lines:
        raise ConfigError(f"{path} holds no requests.")
    return lines


def _entries(data: bytes) -> list[bytes]:
    """The file's lines; or, if it is one JSON list, its items."""
    try:
        items = msgspec.json.decode(data.removeprefix(codecs.BOM_UTF8), type=list[msgspec.Raw])
        return [msgspec.json.format(item, indent=0) for item in items]
    except (ValueError, RecursionError):
        return data.splitlines()


class Journal:
    """Appends records as they finish, and puts them in the input's order at the end."""

    def __init__(self, path: Path, lines: list[Line], *models: str) -> None:
        self._path, self._lines = path, lines
        self.done: dict[str, tuple[int, int]] = {}  # Each record's offset and size.
        self.failed = 0
        self._size = 0
        self._resumable = path.is_file() or not path.exists()  # Not a pipe or a terminal.
        self._resumable &= not str(path).startswith(("/dev/std", "/dev/fd/"))
        try:
            self._file: BinaryIO = path.open("a+b") if self._resumable else path.open("ab")
            if self._resumable:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self._resume(models)
        except BlockingIOError:
            raise ConfigError(f"Another run is writing {path}.") from None
        except OSError as error:
            raise self._unwritable(error) from None

    def write(self, record: dict[str, Any]) -> None:
        data = msgspec.json.encode(record) + b"\n"
        try:
            self._file.write(data)
            self._file.flush()
        except OSError as error:
            raise self._unwritable(error) from None
        self._note(record, len(data))

    def finish(self) -> None:
        spans = [self.done[line.id] for line in self._lines]
        in_order = spans == sorted(spans) and sum(size for _, size in spans) == self._size
        try:
            if self._resumable and not in_order:
                target = self._path.resolve()
                draft = target.with_name(f".{target.name}.sorting")
                with draft.open("wb") as out:
                    shutil.copymode(target, draft)
                    for offset, size in spans:
                        out.write(os.pread(self._file.fileno(), size, offset))
                    out.flush()
                    os.fsync(out.fileno())
                draft.replace(target)
            self._file.close()
        except OSError as error:
            raise self._unwritable(error) from None

    def _resume(self, models: tuple[str, ...]) -> None:
        wanted = {line.id for line in self._lines}
        self._file.seek(0)
        for data in self._file:
            if not data.endswith(b"\n") and _RECORD_START.startswith(data[: len(_RECORD_START)]):
                self._file.truncate(self._size)  # The kill came in the middle of this record.
                break
            try:
                record = msgspec.json.decode(data) if data.strip() else None
                ours = record is None or record["id"].startswith("batch_req_")
                answered = record is not None and record["error"] is None
                if answered and record is not None:
                    ours = record["id"] in wanted and record["response"]["body"]["model"] in models
            except (ValueError, TypeError, KeyError, AttributeError):
                ours = False
            if not ours:
                raise ConfigError(
                    f"{self._path} holds something other than this input's results "
                    f"from {models[0]}.",
                    fix="Name another --output-file, or delete this one.",
                )
            if record is not None and record["id"] in wanted and not _names_other_model(record):
                self._note(record, len(data))
            else:  # The error of a line that has since been mended.
                self._size += len(data)

    def _note(self, record: dict[str, Any], size: int) -> None:
        self.done[record["id"]] = (self._size, size)
        self._size += size
        self.failed += record["error"] is not None

    def _unwritable(self, error: OSError) -> ConfigError:
        return ConfigError(
            f"{self._path} cannot be written: {error.strerror}.",
            fix="Mend that and run the same command again; it resumes.",
        )


def _names_other_model(record: dict[str, Any]) -> bool:
    """Such a line is tried again, since --served-model-name may have been given since."""
    return isinstance(record["error"], dict) and record["error"].get("code") == "model_not_found"
