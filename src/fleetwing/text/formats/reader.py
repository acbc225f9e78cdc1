"""Lets a parser be written as if the whole reply were there.

A parser is a generator over a `Reader`. Each of the reader's steps suspends it until enough text
has come to decide, so how the text was cut into chunks cannot change what the parser sees.
"""

import json
import re
from collections.abc import Callable, Generator
from typing import TypeVar

from fleetwing.text.detokenizer import unfinished_marker

T = TypeVar("T")
Steps = Generator[None, None, T]
Sink = Callable[[str], object]

_SPACE = re.compile(r"\s*")
_STRUCTURE = re.compile(r'["\[\]{}]')
_IN_STRING = re.compile(r'["\\\x00-\x1f]')


class Reader:
    def __init__(self) -> None:
        self.text = ""
        self.at = 0  # A parser may move this back, to read the same text another way.
        self.ended = False

    @property
    def exhausted(self) -> bool:
        return self.ended and self.at == len(self.text)

    def peek(self) -> Steps[str]:
        """The next character, or "" at the end."""
        while self.at == len(self.text) and not self.ended:
            yield
        return self.text[self.at : self.at + 1]

    def skip_space(self) -> Steps[str]:
        """Pass whitespace, and peek at what follows."""
        while (char := (yield from self.peek())).isspace():
            self.at = _SPACE.match(self.text, self.at).end()  # type: ignore[union-attr]
        return char

    def take(self, *options: str) -> Steps[str | None]:
        """Pass and return the option that comes next, if any. None may begin another."""
        while True:
            for option in options:
                if self.text.startswith(option, self.at):
                    self.at += len(option)
                    return option
            rest = self.text[self.at : self.at + max(map(len, options), default=0)]
            if self.ended or not any(option.startswith(rest) for option in options):
                return None
            yield

    def after_space(self, *options: str) -> Steps[str | None]:
        """Like `take`, over any whitespace. Passes nothing unless an option is found."""
        start = self.at
        yield from self.skip_space()
        if (found := (yield from self.take(*options))) is None:
            self.at = start
        return found

    def until(self, markers: tuple[str, ...], sink: Sink, *, trim: str = "") -> Steps[str | None]:
        """Hand on text up to the first marker, then pass and return it; None at the end.

        Characters of `trim` that stand right before the marker are dropped.
        """
        pattern = re.compile("|".join(map(re.escape, markers))) if markers else None
        while True:
            found = pattern and pattern.search(self.text, self.at)
            if found:
                end = found.start()
            else:
                end = (
                    len(self.text) if self.ended else unfinished_marker(self.text, markers, self.at)
                )
            text = self.text[self.at : end]
            if text := text.rstrip(trim) if found or not self.ended else text:
                sink(text)
            self.at = found.end() if found else self.at + len(text)
            if found or self.ended:
                return found[0] if found else None
            yield

    def collect(self, *markers: str) -> Steps[tuple[str, str | None]]:
        """The text up to the first marker, and that marker."""
        parts: list[str] = []
        marker = yield from self.until(markers, parts.append)
        return "".join(parts), marker

    def json_value(self, sink: Sink) -> Steps[bool]:
        """Hand on one JSON value, found by its brackets and quotes. False if it is cut short.

        Models write raw line breaks inside strings; those are escaped on the way.
        """
        if (yield from self.skip_space()) not in ("{", "[", '"'):
            if (marker := (yield from self.until((",", "}", "]"), sink))) is not None:
                self.at -= 1
            return marker is not None
        depth, quoted = 0, False
        while True:
            found = (_IN_STRING if quoted else _STRUCTURE).search(self.text, self.at)
            if found is None:
                self._hand_on(len(self.text), sink)
                if not (yield from self.peek()):
                    return False
                continue
            char = found[0]
            if char < " ":
                self._hand_on(found.start(), sink)
                sink(json.dumps(char)[1:-1])
                self.at += 1
                continue
            self._hand_on(found.end(), sink)
            if char == "\\":
                if (yield from self.peek()):
                    self._hand_on(self.at + 1, sink)
                continue
            if char == '"':
                quoted = not quoted
            else:
                depth += 1 if char in "[{" else -1
            if depth == 0 and not quoted:
                return True

    def whole_json(self) -> Steps[str | None]:
        """The text of one JSON value, or None if it is cut short."""
        parts: list[str] = []
        return "".join(parts) if (yield from self.json_value(parts.append)) else None

    def _hand_on(self, end: int, sink: Sink) -> None:
        if end > self.at:
            sink(self.text[self.at : end])
            self.at = end
