"""gpt-oss's Harmony: a reply is a series of messages, each with a channel and maybe a recipient."""

import re

from fleetwing.text.formats.base import ToolFormat
from fleetwing.text.formats.reader import Reader, Steps
from fleetwing.text.formats.writer import Writer
from fleetwing.text.lark import Lark, literal

_ENDS = ("<|end|>", "<|call|>", "<|return|>", "<|start|>")
_RECIPIENT = re.compile(r"\bto=([^\s<]+)")


class Harmony(ToolFormat):
    markers = ("<|channel|>", "<|constrain|>", "<|message|>", *_ENDS)
    owns_reasoning = True

    def read(self, reader: Reader, out: Writer) -> Steps[None]:
        start = reader.at
        if not (yield from reader.after_space("<|channel|>", "<|start|>", "to=")):
            yield from reader.until(_ENDS, out.text)  # The prompt had opened a message.
        else:
            reader.at = start
        while (yield from reader.peek()):
            header, marker = yield from reader.collect("<|message|>")
            recipient = _RECIPIENT.search(header)
            if marker is None:
                out.cut_short = recipient is not None
            elif recipient and recipient[1].startswith("functions.") and out.tools:
                out.start_call(recipient[1].removeprefix("functions."))
                if (yield from reader.json_value(out.arguments)):
                    out.end_call()
                yield from reader.collect(*_ENDS)
            else:
                private = recipient or "<|channel|>analysis" in header
                yield from reader.until(_ENDS, out.reasoning if private else out.text)
                if private:
                    out.reasoning_end = reader.at

    def lead_grammar(self, lark: Lark, budget: int | None) -> str:
        channel, message = lark.marker("<|channel|>"), lark.marker("<|message|>")
        again = f'{lark.text_through("<|end|>", budget)} {lark.marker("<|start|>")} "assistant"'
        return f'{channel} ("analysis" {message} {again} {channel})? '

    def grammar(
        self, lark: Lark, arguments: dict[str, str], *, parallel: bool, answer: str | None
    ) -> str:
        """<|call|> is an end token, so the model makes one call a turn."""
        message = lark.marker("<|message|>")
        kind = f'" " {lark.marker("<|constrain|>")} "json" {message}'
        endings = [
            f"{literal('commentary to=functions.' + name)} {kind} {rule}"
            for name, rule in arguments.items()
        ]
        if answer:
            endings.append(f'"final" {message} {answer}')
        return f"({' | '.join(endings)})"
