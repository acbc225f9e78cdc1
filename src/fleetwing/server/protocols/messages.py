"""Anthropic's /v1/messages, and its count_tokens."""

from typing import Any, Literal

import msgspec

from fleetwing.api.job import Job
from fleetwing.core.params import SamplingParams
from fleetwing.server import limits
from fleetwing.server.bodies import Body
from fleetwing.server.errors import HttpError
from fleetwing.server.exchange import Endpoint
from fleetwing.server.protocols.blocks import Block, BlockAnswer, Events
from fleetwing.server.protocols.openai_common import format_constraint
from fleetwing.server.service import Service
from fleetwing.text.conversation import Conversation, Message


class Turn(Body):
    role: Literal["user", "assistant", "system"]
    content: str | list[dict[str, Any]]


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class ThinkingOptions(Body):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = None  # A negative one sets no limit.
    display: Literal["summarized"] | None = None


class OutputFormat(Body):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class OutputConfig(Body):
    format: OutputFormat | None = None
    effort: str | None = None


class KeepThinking(Body):
    """The one edit of the context that we honour, since it edits nothing."""

    type: str
    keep: Literal["all"]


class ContextManagement(Body):
    edits: list[KeepThinking] = []


class CountTokensRequest(Body, kw_only=True):
    messages: list[Turn]
    model: str | None = None
    system: str | list[dict[str, Any]] = ""
    tools: list[dict[str, Any]] = []
    tool_choice: ToolChoice | None = None
    thinking: ThinkingOptions | None = None
    output_config: OutputConfig | None = None
    context_management: ContextManagement | None = None
    cache_control: dict[str, Any] | None = None  # Every prefix is cached.
    chat_template_kwargs: dict[str, Any] = {}


class MessagesRequest(CountTokensRequest, kw_only=True):
    max_tokens: int
    stream: bool = False
    stop_sequences: list[str] | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    cache_salt: str = ""
    metadata: dict[str, Any] | None = None
    service_tier: str | None = None


def create(service: Service, body: MessagesRequest, request_id: str) -> "Messages":
    intake = service.intake_for(body.model)
    shape = body.output_config and body.output_config.format
    params = SamplingParams(
        max_tokens=body.max_tokens,
        stop=body.stop_sequences,
        temperature=body.temperature,
        top_p=body.top_p,
        top_k=body.top_k,
        seed=body.seed,
        structured_outputs=format_constraint(shape.type, shape.schema, "format") if shape else None,
    )
    job = service.chat(intake, _conversation(body), params, body.cache_salt)
    return Messages(body.model or service.model, job, body.stream, request_id)


def count_tokens(service: Service, body: CountTokensRequest, request_id: str) -> dict[str, int]:
    intake = service.intake_for(body.model)
    made = intake.render(_conversation(body))
    ids, _ = intake.encode(
        made.text, made.images, special=False, field="messages", limit=limits.MAX_TOKENIZED
    )
    return {"input_tokens": len(ids)}


def _conversation(body: CountTokensRequest) -> Conversation:
    messages: list[Message] = []
    if body.system:
        messages.append({"role": "system", "content": _parts(body.system, "system")})
    for index, turn in enumerate(body.messages):
        _add_turn(messages, turn, f"messages[{index}].content")
    choice = body.tool_choice or ToolChoice()
    named = {"type": "function", "function": {"name": choice.name}}
    budget = body.thinking.budget_tokens if body.thinking else None
    variables: dict[str, Any] = {}
    if body.thinking:
        variables["enable_thinking"] = body.thinking.type != "disabled"
        if body.thinking.budget_tokens is not None:
            variables["thinking_budget"] = body.thinking.budget_tokens
    if body.output_config and body.output_config.effort:
        variables["reasoning_effort"] = body.output_config.effort
    return Conversation(
        messages if body.messages else [],
        [_tool(tool, f"tools[{index}]") for index, tool in enumerate(body.tools)],
        {"any": "required", "tool": named}.get(choice.type, choice.type),
        parallel_tool_calls=not choice.disable_parallel_tool_use,
        continue_final_message=bool(body.messages) and body.messages[-1].role == "assistant",
        template_kwargs=variables | body.chat_template_kwargs,
        reasoning_budget=None if budget is None or budget < 0 else budget,
    )


def _tool(tool: dict[str, Any], where: str) -> dict[str, Any]:
    if tool.get("type") not in (None, "custom"):
        raise HttpError(400, f"{where} is a server tool; only custom ones are supported.", where)
    function = {key: tool.get(key) for key in ("name", "description", "strict", "allowed_callers")}
    if examples := tool.get("input_examples"):  # Of a tool's fields, every template shows this one.
        shown = msgspec.json.encode(examples).decode()
        function["description"] = f"{function['description'] or ''}\nExamples: {shown}".lstrip()
    return {"type": "function", "function": function | {"parameters": tool.get("input_schema")}}


def _add_turn(messages: list[Message], turn: Turn, where: str) -> None:
    own: Message = {"role": turn.role, "content": [], "tool_calls": []}
    blocks: list[Any] = [turn.content] if isinstance(turn.content, str) else turn.content
    for block in blocks:
        match block:
            case {"type": "tool_result"}:
                parts = _parts(block.get("content") or "", where)
                if block.get("is_error"):
                    parts.insert(0, {"type": "text", "text": "The tool failed:"})
                call_id = block.get("tool_use_id")
                messages.append({"role": "tool", "tool_call_id": call_id, "content": parts})
            case {"type": "tool_use"}:
                function = {"name": block.get("name"), "arguments": block.get("input")}
                own["tool_calls"].append({"id": block.get("id"), "function": function})
            case {"type": "thinking", "thinking": str(thought)}:
                own["reasoning"] = own.get("reasoning", "") + thought
            case {"type": "redacted_thinking"}:
                pass  # Another model's, and unreadable.
            case _:
                own["content"] += _parts(block if isinstance(block, str) else [block], where)
    last = messages[-1] if messages else {}
    plain = not (own["tool_calls"] or "reasoning" in own or last.get("tool_calls"))
    if last.get("role") == turn.role and plain:
        last["content"] += own["content"]  # The API joins neighbouring turns of one role.
    elif own["content"] or own["tool_calls"] or "reasoning" in own:
        messages.append(own)


def _parts(content: Any, where: str) -> list[dict[str, Any]]:
    parts = []
    for block in content if isinstance(content, list) else [content]:
        match block:
            case {"type": "image", "transformations": changes} if changes:
                raise HttpError(400, f"{where}: transformations are not supported.", where)
            case str(text) | {"type": "text", "text": str(text)}:
                parts.append({"type": "text", "text": text})
            case {"type": "image", "source": {"type": "base64", "data": str(data)}}:
                parts.append({"type": "image_url", "image_url": f"data:;base64,{data}"})
            case {"type": "image", "source": {"type": "url", "url": str(url)}}:
                parts.append({"type": "image_url", "image_url": url})
            case _:
                kinds = "text, image, thinking, tool_use and tool_result"
                raise HttpError(400, f"{where} may hold only {kinds} blocks.", where)
    return parts


class Messages(BlockAnswer):
    def __init__(self, model: str, job: Job, stream: bool, request_id: str) -> None:
        super().__init__(job, stream=stream)
        self._head = {"id": f"msg_{request_id}", "type": "message", "role": "assistant"}
        self._head["model"] = model

    def opening(self) -> bytes:
        blank: Message = {
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }
        return self.send([{"type": "message_start", "message": self._head | blank}])

    def opened(self, block: Block) -> Events:
        return [
            {"type": "content_block_start", "index": block.index, "content_block": _shown(block)}
        ]

    def grew(self, block: Block, text: str) -> Events:
        kind, key = _DELTAS[block.kind]
        delta = {"type": kind, key: text}
        return [{"type": "content_block_delta", "index": block.index, "delta": delta}]

    def closed(self, block: Block) -> Events:
        if block.call and not block.whole:  # Agents run a call when its block stops.
            return []
        return [{"type": "content_block_stop", "index": block.index}]

    def closing(self) -> bytes:
        ending = {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        return self.send([ending, {"type": "message_stop"}])

    def failure(self, error: HttpError) -> bytes:
        return self.send([error.anthropic()])

    def final(self) -> dict[str, Any]:
        content = [_shown(block) for block in self.finished_blocks]
        return self._head | {"content": content, **self._ending(), "usage": self._usage()}

    def _ending(self) -> dict[str, Any]:
        reason, stop = self.choice.finish_reason, self.choice.stop_reason
        if reason == "stop" and isinstance(stop, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": stop}
        named = {"length": "max_tokens", "tool_calls": "tool_use"}.get(reason or "", "end_turn")
        return {"stop_reason": named, "stop_sequence": None}

    def _usage(self) -> dict[str, int]:
        return {
            "input_tokens": self.job.prompt_tokens - self.job.cached_tokens,
            "cache_read_input_tokens": self.job.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.job.generated_tokens,
        }


def _shown(block: Block) -> dict[str, Any]:
    if block.call:
        arguments = msgspec.Raw(block.text or "{}")
        return {
            "type": "tool_use",
            "id": block.call.id,
            "name": block.call.name,
            "input": arguments,
        }
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text}


_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}

ENDPOINTS = [
    Endpoint("/v1/messages", "Answer a conversation (Anthropic)", MessagesRequest, create),
    Endpoint("/v1/messages/count_tokens", "Count its tokens", CountTokensRequest, count_tokens),
]
