"""Gemma's calls: call:f{key:value}, with bare keys and a special token around each string."""

import json

from fleetwing.text.formats.base import ToolFormat
from fleetwing.text.formats.reader import Reader, Steps
from fleetwing.text.formats.writer import Writer, load
from fleetwing.text.lark import Lark, literal

_DEEPEST = 64


class Gemma(ToolFormat):
    """JSON is read as well, and a constrained call is written in it."""

    def __init__(self, opener: str, closer: str, quote: str) -> None:
        self.opener, self._closer, self._quote = opener, closer, quote
        self.markers = (opener, closer, quote)

    def read_call(self, reader: Reader, out: Writer) -> Steps[bool]:
        if not (yield from reader.after_space("call:")):
            return False
        name, marker = yield from reader.collect("{", "\n")
        if marker != "{" or not name.strip():
            return False
        reader.at -= 1
        out.start_call(name.strip())
        if not (yield from self._read_value(reader, out, _DEEPEST)):
            return False
        out.end_call()
        yield from reader.after_space(self._closer)
        return True

    def _read_value(self, reader: Reader, out: Writer, depth: int) -> Steps[bool]:
        if (yield from reader.skip_space()) == '"':
            return (yield from reader.json_value(out.arguments))
        first = yield from reader.take("{", "[", self._quote)
        if first is None:
            if (text := (yield from reader.whole_json())) is None:
                return False
            text = text.strip()
            out.arguments(json.dumps(text, ensure_ascii=False) if load(text) is ... else text)
            return True
        if first == self._quote:
            out.arguments('"')
            if (yield from reader.until((self._quote,), out.string_part)) is None:
                return False
            out.arguments('"')
            return True
        last = "}" if first == "{" else "]"
        out.arguments(first)
        separator = ""
        while not (yield from reader.after_space(last)):
            if not depth or (separator and not (yield from reader.after_space(","))):
                return False
            out.arguments(separator)
            separator = ", "
            if first == "{" and not (yield from self._read_key(reader, out)):
                return False
            if not (yield from self._read_value(reader, out, depth - 1)):
                return False
        out.arguments(last)
        return True

    def _read_key(self, reader: Reader, out: Writer) -> Steps[bool]:
        if (yield from reader.skip_space()) == '"':
            key = load((yield from reader.whole_json()))
        elif (yield from reader.take(self._quote)):
            key, _ = yield from reader.collect(self._quote)
        else:
            key, marker = yield from reader.collect(":")
            key = key.strip()
            reader.at -= marker is not None
        if not isinstance(key, str) or not (yield from reader.after_space(":")):
            return False
        out.arguments(json.dumps(key, ensure_ascii=False) + ": ")
        return True

    def call_grammar(self, lark: Lark, arguments: dict[str, str]) -> str:
        calls = " | ".join(f"{literal('call:' + name)} {rule}" for name, rule in arguments.items())
        return f"({calls}) {lark.marker(self._closer)}"
