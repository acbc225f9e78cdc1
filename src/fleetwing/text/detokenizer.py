"""Turns tokens into text as they arrive, holding back what may yet become a stop string."""

import codecs
from collections.abc import Iterable, Mapping, Sequence, Set


class Detokenizer:
    """However the tokens are grouped, the returned pieces join up to the same whole characters."""

    __slots__ = ("_held", "_keep_stop", "_partial", "_pieces", "_stops", "hidden", "stop")

    def __init__(
        self,
        pieces: Mapping[int, bytes],
        hidden: Set[int],
        stops: Sequence[str] = (),
        keep_stop: bool = False,
    ) -> None:
        self._pieces, self.hidden, self._stops, self._keep_stop = pieces, hidden, stops, keep_stop
        self._partial = b""  # The beginning of a character.
        self._held = ""  # The beginning of a stop string.
        self.stop: str | None = None  # The stop string, once one has been found.

    def push(self, tokens: Iterable[int], *, may_stop: bool = True) -> str:
        pieces, hidden = self._pieces, self.hidden
        data = self._partial + b"".join([pieces[t] for t in tokens if t not in hidden])
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._partial = data[used:]
        return self._watch(text, may_stop) if self._stops else text

    def flush(self) -> str:
        """What was held back, now that no more tokens will come."""
        rest = "" if self.stop else self._held + self._partial.decode(errors="replace")
        self._held, self._partial = "", b""
        return rest

    def tokens_within(self, tokens: Sequence[int], size: int) -> int:
        """How many of `tokens` it takes to write the text's first `size` bytes."""
        for count, token in enumerate(tokens):
            if size <= 0:
                return count
            size -= 0 if token in self.hidden else len(self._pieces[token])
        return len(tokens)

    def _watch(self, text: str, may_stop: bool) -> str:
        seen, window = len(self._held), self._held + text
        if may_stop:
            starts = [(window.find(s, max(0, seen - len(s) + 1)), s) for s in self._stops]
            if found := [(start, stop) for start, stop in starts if start >= 0]:
                start, self.stop = min(found)
                return window[: start + len(self.stop) if self._keep_stop else start]
        safe = unfinished_marker(window, self._stops)
        self._held = window[safe:]
        return window[:safe]


def unfinished_marker(text: str, markers: Iterable[str], start: int = 0) -> int:
    """Where the longest ending of `text` that may grow into a marker begins; else its length."""
    safe = len(text)
    for marker in markers:
        at = text.find(marker[0], max(start, len(text) - len(marker) + 1), safe)
        while at >= 0 and not marker.startswith(text[at:]):
            at = text.find(marker[0], at + 1, safe)
        if at >= 0:
            safe = at
    return safe
