"""How models write tool calls and reasoning, and which way a chat template implies."""

from collections.abc import Mapping
from typing import Any

from fleetwing.core.errors import ConfigError
from fleetwing.text.formats.base import Thinking, ToolFormat
from fleetwing.text.formats.events import Event
from fleetwing.text.formats.gemma import Gemma
from fleetwing.text.formats.harmony import Harmony
from fleetwing.text.formats.json_calls import Hermes, Llama3, Mistral
from fleetwing.text.formats.qwen_xml import QwenXml
from fleetwing.text.formats.reader import Reader, Steps
from fleetwing.text.formats.writer import Writer

TOOL_FORMATS: dict[str, ToolFormat] = {
    "hermes": Hermes(),
    "qwen3_xml": QwenXml(),
    "qwen3_coder": QwenXml(),
    "llama3_json": Llama3(),
    "llama4_json": Llama3(),
    "mistral": Mistral(listed=False),
    "gemma4": Gemma("<|tool_call>", "<tool_call|>", '<|"|>'),
    "functiongemma": Gemma("<start_function_call>", "<end_function_call>", "<escape>"),
    "openai": Harmony(),
}
THINKING: dict[str, Thinking | None] = {
    "qwen3": Thinking("<think>", "</think>"),
    "deepseek_r1": Thinking("<think>", "</think>"),
    "mistral": Thinking("[THINK]", "[/THINK]"),
    "gemma4": Thinking("<|channel>", "<channel|>", label="thought"),
    "openai_gptoss": None,  # Harmony reads it.
    "none": None,
}
# In order: the first whose signs all stand in the template.
_SIGNS = {
    "openai": ("<|channel|>", "<|message|>"),
    "gemma4": ("<|tool_call>",),
    "functiongemma": ("<start_function_call>",),
    "mistral": ("[TOOL_CALLS]",),
    "qwen3_xml": ("<tool_call>", "<function=", "<parameter="),
    "hermes": ("<tool_call>", "name", "arguments"),
    "llama3_json": ("ipython", "parameters"),
}
_OTHER_FORMATS = ("<arg_key>",)  # GLM shares Hermes' marker, but not its JSON.


def tool_format(template: str, name: str | None = None) -> ToolFormat | None:
    """The named format, else the template's. None if the template shows none that we can read."""
    if name is None and not any(sign in template for sign in _OTHER_FORMATS):
        name = next((n for n, signs in _SIGNS.items() if all(s in template for s in signs)), None)
    if name == "mistral" and "[ARGS]" not in template:
        return Mistral(listed=True)
    return None if name is None else _look_up(TOOL_FORMATS, name, "--tool-call-parser")


def thinking_format(template: str, name: str | None = None) -> Thinking | None:
    if name is not None:
        return _look_up(THINKING, name, "--reasoning-parser")
    shown = (t for t in THINKING.values() if t and (t.open in template or t.close in template))
    return next(shown, None)


def _look_up(table: Mapping[str, Any], name: str, flag: str) -> Any:
    if name not in table:
        raise ConfigError(
            f"{flag} cannot be {name!r}.", fix=f"Leave it out, or name one of {', '.join(table)}."
        )
    return table[name]


class ReplyParser:
    """Splits one reply into reasoning, text and calls, as it arrives."""

    def __init__(
        self,
        calls: ToolFormat | None,
        thinking: Thinking | None,
        tools: Mapping[str, Any],
        *,
        inside: bool = False,
        parallel: bool = True,
    ) -> None:
        self._reader = Reader()
        self._out = Writer(tools, parallel=parallel, short_ids=bool(calls and calls.short_ids))
        self._steps = self._read(calls, thinking, inside)

    @property
    def called(self) -> bool:
        return self._out.finished > 0

    @property
    def half_written(self) -> bool:
        """Once the reply has ended: whether a call in it never became a whole one."""
        return self._out.cut_short or self._out.started > self._out.finished

    @property
    def reasoning_bytes(self) -> int:
        """The size of the reply up to the end of its reasoning."""
        return len(self._reader.text[: self._out.reasoning_end].encode())

    def feed(self, text: str, *, last: bool = False) -> list[Event]:
        self._reader.text += text
        self._reader.ended = last
        next(self._steps, None)
        events, self._out.events = self._out.events, []
        return events

    def _read(
        self, calls: ToolFormat | None, thinking: Thinking | None, inside: bool
    ) -> Steps[None]:
        if thinking is not None:
            openers = (calls.opener,) if calls and calls.opener else ()
            yield from thinking.read(self._reader, self._out, inside, openers)
        if calls is None:
            yield from self._reader.until((), self._out.text)
        else:
            yield from calls.read(self._reader, self._out)
