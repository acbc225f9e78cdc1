"""A reply as a series of blocks, one open at a time, as the Responses and Messages APIs have it."""

from dataclasses import dataclass
from typing import Any

from fleetwing.api.job import Choice, Delta, Job
from fleetwing.server.exchange import Answer, named_event
from fleetwing.text.formats.events import CallEnd, CallStart, Reasoning, Text

Events = list[dict[str, Any]]


@dataclass
class Block:
    index: int
    kind: str  # text, reasoning or call
    call: CallStart | None = None
    text: str = ""  # A call's arguments.
    whole: bool = False  # It ended as it should, and was not cut short.


class BlockAnswer(Answer):
    """A whole answer is made by the same steps as a streamed one, so the two cannot differ."""

    def __init__(self, job: Job, *, stream: bool) -> None:
        super().__init__(job, stream=stream)
        self.choice = job.choices[0]
        self.blocks: list[Block] = []
        self._open: Block | None = None

    def opened(self, block: Block) -> Events:
        raise NotImplementedError

    def grew(self, block: Block, text: str) -> Events:
        raise NotImplementedError

    def closed(self, block: Block) -> Events:
        raise NotImplementedError

    def final(self) -> dict[str, Any]:
        raise NotImplementedError

    def send(self, events: Events) -> bytes:
        return b"".join(map(named_event, events))

    def whole(self) -> Any:
        self._follow(self.choice.read())
        return self.final()

    def delta(self, choice: Choice, delta: Delta) -> bytes:
        return self.send(self._follow(delta))

    @property
    def finished_blocks(self) -> list[Block]:
        """Without any call that was left half written."""
        return [block for block in self.blocks if block.whole or block.kind != "call"]

    def _follow(self, delta: Delta) -> Events:
        out: Events = []
        for event in delta.events:
            if isinstance(event, CallEnd):
                out += self._close(whole=True)
            elif isinstance(event, CallStart):
                out += self._begin("call", event)
            else:
                kind = {Text: "text", Reasoning: "reasoning"}.get(type(event), "call")
                if self._open is None or self._open.kind != kind:
                    out += self._begin(kind)
                self.blocks[-1].text += event.text
                out += self.grew(self.blocks[-1], event.text)
        if delta.finish_reason is not None:
            if not self.blocks:
                out += self._begin("text")
            out += self._close(whole=delta.finish_reason != "length")
        return out

    def _begin(self, kind: str, call: CallStart | None = None) -> Events:
        out = self._close(whole=self._open is not None and self._open.kind != "call")
        self._open = Block(len(self.blocks), kind, call)
        self.blocks.append(self._open)
        return out + self.opened(self._open)

    def _close(self, *, whole: bool) -> Events:
        block, self._open = self._open, None
        if block is None:
            return []
        block.whole = whole
        return self.closed(block)
