"""What a reply is made of. Every protocol is written from these."""

from dataclasses import dataclass, field

from msgspec import Struct


class Text(Struct, frozen=True):
    text: str


class Reasoning(Struct, frozen=True):
    text: str


class CallStart(Struct, frozen=True):
    index: int
    id: str
    name: str


class CallArguments(Struct, frozen=True):
    index: int
    text: str


class CallEnd(Struct, frozen=True):
    """Sent only if the call's arguments join up to a whole JSON object."""

    index: int


Event = Text | Reasoning | CallStart | CallArguments | CallEnd


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # A JSON object.


@dataclass
class Reply:
    """Events, joined. A call that was left half written is not among `calls`."""

    content: str = ""
    reasoning: str = ""
    calls: list[ToolCall] = field(default_factory=list)
    _open: ToolCall = field(default=ToolCall("", "", ""), compare=False, repr=False)

    def extend(self, events: list[Event]) -> "Reply":
        for event in events:
            match event:
                case Text(text):
                    self.content += text
                case Reasoning(text):
                    self.reasoning += text
                case CallStart(_, call_id, name):
                    self._open = ToolCall(call_id, name, "")
                case CallArguments(_, text):
                    self._open = ToolCall(
                        self._open.id, self._open.name, self._open.arguments + text
                    )
                case CallEnd():
                    self.calls.append(self._open)
        return self
