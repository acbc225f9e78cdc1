"""What every format of tool calls shares: text, then calls that each begin with a marker."""

from dataclasses import dataclass

from fleetwing.text.formats.reader import Reader, Steps
from fleetwing.text.formats.writer import Writer
from fleetwing.text.lark import ANYTHING, Lark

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

    def grammar(self, lark: Lark, inside: bool, rest: str, budget: int | None) -> str:
        """Reasoning of at most `budget` tokens, and then `rest`."""
        thought = f"{lark.text_through(self.close, budget)} GAP?"
        if inside:
            return f"{thought} {rest}"
        # Free text could spell a plain marker, and go on to reason without a limit.
        optional = "?" if budget is None or lark.is_token(self.open) else ""
        return f"({lark.marker(self.open)} {thought}){optional} {rest}"

    def budget_grammar(self, lark: Lark, inside: bool, opener: str, budget: int) -> str:
        """Closes the reasoning after `budget` tokens, and rules out nothing else."""
        if not lark.is_token(self.close):
            thought = lark.text_through(self.close, budget)
        elif budget and lark.is_token(opener):  # As in `read`, a call ends the reasoning too.
            thought = " | ".join(
                f"{lark.tokens_but([self.close, opener], most)} {lark.marker(end)}"
                for end, most in ((self.close, budget), (opener, budget - 1))
            )
        else:
            thought = f"{lark.tokens_but([self.close], budget)} {lark.marker(self.close)}"
        reply = f"({thought}) {ANYTHING}"
        if inside:
            return reply
        if not lark.is_token(self.open):
            return f"{lark.marker(self.open)} {reply}"
        return f"{lark.tokens_but([self.open], None)} ({lark.marker(self.open)} {reply})?"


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

    def lead_grammar(self, lark: Lark, budget: int | None) -> str:
        """What comes before `grammar` in a format that owns its reasoning."""
        return ""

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
