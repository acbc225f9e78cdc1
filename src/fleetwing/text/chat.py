"""Turns a conversation into a prompt, with the grammar and the parser that its reply needs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from fleetwing.core.config import TextConfig
from fleetwing.core.errors import RequestError
from fleetwing.core.params import StructuredOutputsParams
from fleetwing.text.conversation import (
    Conversation,
    Tool,
    read_messages,
    read_tool_choice,
    read_tools,
)
from fleetwing.text.formats import TOOL_FORMATS, ReplyParser, thinking_format, tool_format
from fleetwing.text.lark import Lark
from fleetwing.text.template import ChatTemplate
from fleetwing.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class ChatPrompt:
    text: str
    images: list[Any]  # URLs or PIL images, in the order of their placeholders.
    grammar: str | None
    parser: Callable[[], ReplyParser] | None  # None if the reply is plain text.
    markers: frozenset[int]  # Special tokens that the parser must see.
    banned: frozenset[int]


class ChatFormat:
    """One model's way of holding a conversation."""

    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer, config: TextConfig) -> None:
        self._template, self._added = template, tokenizer.added
        self._special = tokenizer.special_ids
        self._auto_allowed = config.enable_auto_tool_choice
        named = config.tool_call_parser
        if named is None and config.reasoning_parser == "openai_gptoss":
            named = "openai"
        calls = tool_format(template.source, named)
        self._native = calls is not None and template.shows_tools
        keep = calls is not None and (self._native or calls.owns_reasoning)
        self.calls = calls if calls and keep else TOOL_FORMATS["hermes"]
        self.thinking = thinking_format(template.source, config.reasoning_parser)

    def describe(self) -> str:
        tools = type(self.calls).__name__ if self._native else "taught in the system prompt"
        thinking = self.thinking.open if self.thinking else "none"
        return f"tool calls: {tools}; reasoning: {tools if self.calls.owns_reasoning else thinking}"

    def prompt(self, chat: Conversation, constraint: StructuredOutputsParams | None) -> ChatPrompt:
        messages, images = read_messages(chat.messages)
        tools = read_tools(chat.tools)
        mode, allowed = read_tool_choice(chat.tool_choice, tools)
        if mode == "auto" and not self._auto_allowed:
            raise RequestError(
                "This server was started with --no-enable-auto-tool-choice.",
                field="tool_choice",
                fix="Set tool_choice to required, none or a named function.",
            )
        if images and not self._template.shows_images:
            raise RequestError("This model does not take images in a chat.", field="messages")
        text = self._template.render(
            chat, messages, tools, native_tools=self._native, short_ids=self.calls.short_ids
        )
        state = self.thinking.state_after(text) if self.thinking else "after"
        if chat.continue_final_message and state == "before":
            state = "after"
        thinking = None if state == "after" else self.thinking
        calls = self.calls if allowed or self.calls.owns_reasoning else None
        parallel = chat.parallel_tool_calls and mode != "named"

        budget = self._budget(chat) if thinking or self._opens_reasoning(chat) else None

        grammar, lark = None, Lark(self._added, self._special)
        forced = constraint or mode in ("required", "named") or any(t.strict for t in allowed)
        if forced or (budget is not None and self.calls.owns_reasoning):
            answer = None
            if mode in ("none", "auto"):
                answer = lark.constraint(constraint, "response_format") if constraint else "TEXT"
            rules = {tool.name: _arguments(lark, tool, tools.index(tool), mode) for tool in allowed}
            start = self.calls.lead_grammar(lark, budget)
            start += self.calls.grammar(lark, rules, parallel=parallel, answer=answer)
            if thinking:
                start = thinking.grammar(lark, state == "inside", start, budget)
            grammar = lark.finish(start)
        elif thinking and budget is not None:
            opener = calls.opener if calls else ""
            grammar = lark.finish(thinking.budget_grammar(lark, state == "inside", opener, budget))

        markers = [*(calls.markers if calls else ())]
        markers += [thinking.open, thinking.close] if thinking else []
        schemas = {tool.name: tool.schema for tool in allowed}
        parser = partial(
            ReplyParser, calls, thinking, schemas, inside=state == "inside", parallel=parallel
        )
        banned = [self.calls.opener] if tools and mode == "none" else []
        return ChatPrompt(
            text,
            images,
            grammar,
            parser if calls or thinking else None,
            self._ids(markers),
            self._ids(banned),
        )

    def _opens_reasoning(self, chat: Conversation) -> bool:
        return self.calls.owns_reasoning and not chat.continue_final_message

    def _budget(self, chat: Conversation) -> int | None:
        """A template without a switch for reasoning has it switched off by force."""
        off = chat.template_kwargs.get("enable_thinking") is False
        if off and "enable_thinking" not in self._template.source:
            return 0
        return chat.reasoning_budget

    def _ids(self, markers: list[str]) -> frozenset[int]:
        return frozenset(self._added[marker] for marker in markers if marker in self._added)


def _arguments(lark: Lark, tool: Tool, index: int, mode: str) -> str:
    enforced = tool.strict or mode != "auto"
    schema = tool.schema if enforced else {"type": "object"}
    return lark.schema(schema, f"tools[{index}].function.parameters")
