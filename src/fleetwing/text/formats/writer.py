"""Where a parser puts what it finds."""

import json
import secrets
import string
from collections.abc import Mapping
from typing import Any

import msgspec

from fleetwing.text.formats.events import (
    CallArguments,
    CallEnd,
    CallStart,
    Event,
    Reasoning,
    Text,
)

_ID_CHARACTERS = string.ascii_letters + string.digits


class Writer:
    """Numbers the calls, and ends one only if its arguments are a JSON object."""

    def __init__(self, tools: Mapping[str, Any], *, parallel: bool, short_ids: bool) -> None:
        self.tools = tools  # Each tool's schema, by name.
        self.events: list[Event] = []
        self.started = 0
        self.finished = 0
        self.cut_short = False  # The reply ended inside a call that had no name yet.
        self.reasoning_end = 0  # An offset into the reply.
        self._parallel, self._short_ids = parallel, short_ids
        self._arguments: list[str] | None = None

    def text(self, text: str) -> None:
        self.events.append(Text(text))

    def reasoning(self, text: str) -> None:
        self.events.append(Reasoning(text))

    def start_call(self, name: str) -> None:
        self._arguments = None
        if self.started and not self._parallel:
            return
        code = "".join(secrets.choice(_ID_CHARACTERS) for _ in range(9 if self._short_ids else 24))
        self.events.append(
            CallStart(self.started, code if self._short_ids else f"call_{code}", name)
        )
        self.started += 1
        self._arguments = []

    def arguments(self, text: str) -> None:
        if self._arguments is not None and text:
            self._arguments.append(text)
            self.events.append(CallArguments(self.started - 1, text))

    def string_part(self, text: str) -> None:
        """Part of a string among the arguments, as the model wrote it without JSON's escapes."""
        self.arguments(json.dumps(text, ensure_ascii=False)[1:-1])

    def end_call(self) -> None:
        if self._arguments is not None and isinstance(load("".join(self._arguments)), dict):
            self.events.append(CallEnd(self.started - 1))
            self.finished += 1
        self._arguments = None


def load(text: str | None) -> Any:
    """The value that `text` spells in strict JSON, or `...`."""
    try:
        return msgspec.json.decode(text or "")
    except (msgspec.DecodeError, RecursionError):
        return ...
