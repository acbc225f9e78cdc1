"""What every format of tool calls shares: text, then calls that each begin with a marker."""

from dataclasses import dataclass

from fleetwing.text.formats.reader import Reader, Steps
from fleetwing.text.formats.writer import Writer
from fleetwing.text.lark import Lark

SPACE = " \t\r\n"


@dataclass(frozen=True)
class Thinking:
    """The markers around a model's reasoning."""

    open: str
    close: str
    label: str = ""  # Follows `open`, and is no part of the reasoning.

    def state_after(self, prompt: str) -> str:
        """Whether a reply to `prompt` begins "inside" its reasoning, "after" it or "before" it."""
        ending = prompt[-200:].rstrip()
        if ending.endswith((self.open, self.open + self.label)):
            return "inside"
        return "after" if ending.endswith(self.close) else "before"

    def read(
        self, reader: Reader, out: Writer, inside: bool, openers: tuple[str, ...]
    ) -> Steps[None]:
        if (yield from reader.after_space(self.open)) is None and not inside:
            return
        if self.label:
            yield from reader.take(self.label)
        yield from reader.skip_space()
        marker = yield from reader.until((self.close, *openers), out.reasoning, trim=SPACE)
        if marker in openers:  # The model went straight on to a call.
            reader.at -= len(marker or "")
        out.reasoning_end = reader.at
        yield from reader.skip_space()

    def grammar(self, lark: Lark, inside: bool, rest: str) -> str:
        thought = f"{lark.text_through(self.close)} GAP?"
        return f"{thought} {rest}" if inside else f"({lark.marker(self.open)} {thought})? {rest}"


class ToolFormat:
    """A format reads calls out of a reply, and writes the grammar that allows only valid ones."""

    opener = ""  # Begins a call.
    markers: tuple[str, ...] = ()  # Special tokens that must stay in the text to be read.
    short_ids = False  # The chat template takes only ids of nine letters and digits.
    owns_reasoning = False  # Reasoning is part of this format, so it reads every reply.

    def read(self, reader: Reader, out: Writer) -> Steps[None]:
        while (yield from reader.until((self.opener,), out.text, trim=SPACE)):
            start, calls = reader.at, out.started
            if (yield from self.read_call(reader, out)):
                yield from reader.skip_space()
            elif reader.exhausted:
                out.cut_short = True
            elif out.started == calls:  # It was no call after all.
                out.text(self.opener)
                reader.at = start

    def read_call(self, reader: Reader, out: Writer) -> Steps[bool]:
        """Read what follows `opener`. False if it is not a whole call."""
        raise NotImplementedError

    def call_grammar(self, lark: Lark, arguments: dict[str, str]) -> str:
        """What follows `opener`. `arguments` names the rule for each tool's arguments."""
        raise NotImplementedError

    def grammar(
        self, lark: Lark, arguments: dict[str, str], *, parallel: bool, answer: str | None
    ) -> str:
        """Calls, or else `answer`: a rule, "TEXT" for free text that calls may follow, or None."""
        if not arguments:
            return answer or "TEXT"
        body = lark.rule(self.call_grammar(lark, arguments))
        call = f"{lark.marker(self.opener)} {body}"
        more = f" (GAP? {call})*" if parallel else ""
        if answer == "TEXT":
            return f"({lark.text_through(self.opener)} {body}{more} | TEXT)"
        return f"({call}{more} | {answer})" if answer else call + more
