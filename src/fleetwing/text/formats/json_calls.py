"""Formats that write a call as {"name": ..., "arguments": ...}: Hermes, Llama 3 and Mistral."""

import json

from fleetwing.text.formats.base import ToolFormat
from fleetwing.text.formats.reader import Reader, Steps
from fleetwing.text.formats.writer import Writer, load
from fleetwing.text.lark import Lark, literal


def read_json_call(reader: Reader, out: Writer, *, known_only: bool = False) -> Steps[bool]:
    """Arguments stream as they come, unless the model wrote them before the name."""
    if not (yield from reader.after_space("{")):
        return False
    name, early, streamed = None, None, False
    while (yield from reader.skip_space()) == '"':
        key = load((yield from reader.whole_json()))
        if not (yield from reader.after_space(":")):
            return False
        is_arguments = key in ("arguments", "parameters") and not streamed
        if is_arguments and name and (yield from reader.skip_space()) == "{":
            out.start_call(name)
            if not (yield from reader.json_value(out.arguments)):
                return False
            out.end_call()
            streamed = True
        elif (text := (yield from reader.whole_json())) is None:
            return streamed
        elif is_arguments:  # Some models write the arguments as a string of JSON, or as null.
            value = load(text)
            early = value if isinstance(value, str) else "{}" if value is None else text
        elif key == "name":
            name = load(text)
            if not name or not isinstance(name, str) or (known_only and name not in out.tools):
                return streamed
        yield from reader.after_space(",")
    closed = yield from reader.take("}")
    if streamed or not closed or not name or (known_only and early is None):
        return streamed
    out.start_call(name)
    out.arguments(early or "{}")
    out.end_call()
    return True


def json_call_grammar(arguments: dict[str, str], key: str = "arguments") -> str:
    heads = {f'{{"name": {json.dumps(name)}, "{key}": ': rule for name, rule in arguments.items()}
    return "(" + " | ".join(f"{literal(head)} {rule}" for head, rule in heads.items()) + ') "}"'


class Hermes(ToolFormat):
    """<tool_call>{"name": "f", "arguments": {...}}</tool_call>, as Qwen 2.5 and 3 write too."""

    opener, closer = "<tool_call>", "</tool_call>"
    markers = (opener, closer)

    def read_call(self, reader: Reader, out: Writer) -> Steps[bool]:
        whole = yield from read_json_call(reader, out)
        return whole and (yield from self.read_closer(reader))

    def read_closer(self, reader: Reader) -> Steps[bool]:
        yield from reader.after_space(self.closer)
        return True

    def call_grammar(self, lark: Lark, arguments: dict[str, str]) -> str:
        return f'"\\n" {json_call_grammar(arguments)} "\\n" {lark.marker(self.closer)}'


class Llama3(ToolFormat):
    """The whole reply is {"name": "f", "parameters": {...}}, perhaps after <|python_tag|>."""

    opener = "<|python_tag|>"
    markers = (opener,)

    def read(self, reader: Reader, out: Writer) -> Steps[None]:
        yield from reader.after_space(self.opener)
        while True:
            start, calls = reader.at, out.started
            # With no marker to go by, only a tool's name tells a call from an answer in JSON.
            if not (yield from read_json_call(reader, out, known_only=True)):
                if out.started == calls:
                    reader.at = start
                break
            yield from reader.after_space(";", ",")
            yield from reader.skip_space()
        yield from super().read(reader, out)

    def read_call(self, reader: Reader, out: Writer) -> Steps[bool]:
        return (yield from read_json_call(reader, out))

    def grammar(
        self, lark: Lark, arguments: dict[str, str], *, parallel: bool, answer: str | None
    ) -> str:
        if not arguments:
            return answer or "TEXT"
        call = lark.rule(json_call_grammar(arguments, "parameters"))
        calls = f"{lark.marker(self.opener)}? {call}" + (f' ("; " {call})*' if parallel else "")
        if answer == "TEXT":
            answer = r"/\s{0,8}[^{\s](?s:.*)/"
        return f"({calls} | {answer})" if answer else calls


class Mistral(ToolFormat):
    """[TOOL_CALLS][{"name": ...}, ...] in older models, [TOOL_CALLS]f[ARGS]{...} in newer ones."""

    opener = "[TOOL_CALLS]"
    markers = (opener, "[ARGS]", "[CALL_ID]")
    short_ids = True

    def __init__(self, *, listed: bool) -> None:
        self._listed = listed

    def read_call(self, reader: Reader, out: Writer) -> Steps[bool]:
        if (yield from reader.after_space("[")):
            while (yield from read_json_call(reader, out)):
                if not (yield from reader.after_space(",")):
                    yield from reader.after_space("]")
                    return True
            return False
        name, marker = yield from reader.collect("[ARGS]", "[CALL_ID]", "{", "\n")
        if marker == "[CALL_ID]":
            _, marker = yield from reader.collect("[ARGS]")
        if marker in (None, "\n") or len(name.split()) != 1:
            return False
        reader.at -= marker == "{"
        out.start_call(name.strip())
        whole = yield from reader.json_value(out.arguments)
        out.end_call()
        return whole

    def call_grammar(self, lark: Lark, arguments: dict[str, str]) -> str:
        args = lark.marker("[ARGS]")
        return " | ".join(f"{literal(name)} {args} {rule}" for name, rule in arguments.items())

    def grammar(
        self, lark: Lark, arguments: dict[str, str], *, parallel: bool, answer: str | None
    ) -> str:
        if not arguments or not self._listed:
            return super().grammar(lark, arguments, parallel=parallel, answer=answer)
        call = lark.rule(json_call_grammar(arguments))
        calls = f'GAP? "[" {call}' + (f' (", " {call})*' if parallel else "") + ' "]"'
        lead = lark.text_through(self.opener) if answer == "TEXT" else lark.marker(self.opener)
        return f"({lead} {calls} | {answer})" if answer else f"{lead} {calls}"
