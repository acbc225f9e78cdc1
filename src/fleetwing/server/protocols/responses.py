"""OpenAI's /v1/responses, without stored state: the client sends the whole history each time."""

import itertools
import time
from typing import Any, Literal

from fleetwing.api.job import Job
from fleetwing.core.params import SamplingParams
from fleetwing.server.bodies import Body
from fleetwing.server.errors import HttpError
from fleetwing.server.exchange import Endpoint
from fleetwing.server.protocols.blocks import Block, BlockAnswer, Events
from fleetwing.server.protocols.openai_common import (
    JsonSchema,
    StreamOptions,
    effort_variables,
    format_constraint,
)
from fleetwing.server.service import Service
from fleetwing.text.conversation import Conversation, Message


class TextFormat(JsonSchema):
    type: Literal["text", "json_object", "json_schema"] = "text"


class TextOptions(Body):
    format: TextFormat | None = None
    verbosity: Literal["medium"] | None = None


class ReasoningOptions(Body):
    effort: str | None = None
    summary: Literal["auto", "none"] | None = None  # The reasoning itself is returned.


class ResponsesRequest(Body, kw_only=True):
    input: str | list[dict[str, Any]]
    model: str | None = None
    instructions: str | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    max_output_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    tools: list[dict[str, Any]] = []
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    chat_template_kwargs: dict[str, Any] = {}
    cache_salt: str = ""
    include: list[Literal["reasoning.encrypted_content"]] = []  # It comes back in the clear.
    truncation: Literal["disabled"] = "disabled"
    background: Literal[False] = False
    previous_response_id: str | None = None
    # The caller's own bookkeeping, which changes no answer.
    store: bool | None = None
    metadata: dict[str, Any] = {}
    client_metadata: dict[str, Any] | None = None
    user: str | None = None
    service_tier: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None


def respond(service: Service, body: ResponsesRequest, request_id: str) -> "Responses":
    intake = service.intake_for(body.model)
    if body.previous_response_id is not None:
        message = "Responses are not stored. Send the earlier items in input instead."
        raise HttpError(400, message, "previous_response_id")
    shape = (body.text and body.text.format) or TextFormat()
    params = SamplingParams(
        max_tokens=body.max_output_tokens,
        temperature=body.temperature,
        top_p=body.top_p,
        top_k=body.top_k,
        seed=body.seed,
        structured_outputs=format_constraint(shape.type, shape.schema, "text.format.schema"),
    )
    items = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    system = [{"role": "system", "content": body.instructions}] if body.instructions else []
    choice = body.tool_choice
    conversation = Conversation(
        system + _messages(items),
        [_nested(tool) for tool in body.tools],
        choice if isinstance(choice, str) else _nested(choice),
        body.parallel_tool_calls,
        template_kwargs=effort_variables(body.reasoning.effort if body.reasoning else None)
        | body.chat_template_kwargs,
    )
    return Responses(
        service, service.chat(intake, conversation, params, body.cache_salt), body, request_id
    )


def _nested(tool: dict[str, Any]) -> dict[str, Any]:
    return {"type": tool.get("type"), "function": {k: v for k, v in tool.items() if k != "type"}}


def _messages(items: list[dict[str, Any]]) -> list[Message]:
    """One turn of the model's is several items here, and one message in a chat."""
    messages: list[Message] = []
    for index, item in enumerate(items):
        kind, where = item.get("type") or "message", f"input[{index}]"
        if kind == "function_call_output":
            content = _content(item.get("output"), where)
            messages.append(
                {"role": "tool", "tool_call_id": item.get("call_id"), "content": content}
            )
        elif kind == "message" and item.get("role") != "assistant":
            messages.append(
                {"role": item.get("role"), "content": _content(item.get("content"), where)}
            )
        elif kind in ("message", "reasoning", "function_call"):
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": [], "tool_calls": []})
            turn = messages[-1]
            if kind == "function_call":
                turn["tool_calls"].append({"id": item.get("call_id"), "function": item})
            elif kind == "message":
                turn["content"] += _content(item.get("content"), where)
            else:
                parts = _content(item.get("content") or item.get("summary") or [], where)
                turn["reasoning"] = "\n".join(str(part.get("text", "")) for part in parts)
        else:
            raise HttpError(400, f"{where} has the unsupported type {kind!r}.", f"{where}.type")
    return messages


def _content(content: Any, where: str) -> list[dict[str, Any]]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    if not isinstance(content, list):
        raise HttpError(400, f"{where} needs a string or a list of parts.", where)
    parts = []
    for part in content:
        match part:
            case {"type": "input_image", "image_url": str(url)}:
                parts.append({"type": "image_url", "image_url": url})
            case {"text": str(text)} | {"refusal": str(text)}:
                parts.append({"type": "text", "text": text})
            case _:
                raise HttpError(400, f"{where} may hold only text, and images by URL.", where)
    return parts


class Responses(BlockAnswer):
    def __init__(self, service: Service, job: Job, body: ResponsesRequest, request_id: str) -> None:
        super().__init__(job, stream=body.stream)
        self._id, self._numbers = request_id, itertools.count()
        echoed = "instructions max_output_tokens metadata parallel_tool_calls temperature top_p"
        self._fields = {name: getattr(body, name) for name in echoed.split()} | {
            "id": f"resp_{request_id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": body.model or service.model,
            "tools": body.tools,
            "tool_choice": body.tool_choice,
            "store": False,
            "status": "in_progress",
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
        }

    def send(self, events: Events) -> bytes:
        return super().send([e | {"sequence_number": next(self._numbers)} for e in events])

    def opening(self) -> bytes:
        steps = ("response.created", "response.in_progress")
        return self.send([{"type": step, "response": self._fields} for step in steps])

    def opened(self, block: Block) -> Events:
        item = self._item(block) | {"status": "in_progress"}
        if block.call:
            return [self._event("output_item.added", block, item=item)]
        return [
            self._event("output_item.added", block, item=item | {"content": []}),
            self._event("content_part.added", block, part=item["content"][0]),
        ]

    def grew(self, block: Block, text: str) -> Events:
        return [self._event(f"{_STREAMS[block.kind]}.delta", block, delta=text)]

    def closed(self, block: Block) -> Events:
        item, done = self._item(block), f"{_STREAMS[block.kind]}.done"
        events = []
        if not block.call:
            events.append(self._event(done, block, text=block.text))
            events.append(self._event("content_part.done", block, part=item["content"][0]))
        elif block.whole:
            events.append(self._event(done, block, name=block.call.name, arguments=block.text))
        else:  # Agents run a call when its item is done.
            return []
        return [*events, self._event("output_item.done", block, item=item)]

    def closing(self) -> bytes:
        response = self.final()
        return self.send([{"type": f"response.{response['status']}", "response": response}])

    def failure(self, error: HttpError) -> bytes:
        failed = {"status": "failed", "error": {"code": "server_error", "message": error.message}}
        return self.send([{"type": "response.failed", "response": self._fields | failed}])

    def final(self) -> dict[str, Any]:
        cut, job = self.choice.finish_reason == "length", self.job
        return self._fields | {
            "status": "incomplete" if cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": [self._item(block) for block in self.finished_blocks],
            "usage": {
                "input_tokens": job.prompt_tokens,
                "input_tokens_details": {"cached_tokens": job.cached_tokens},
                "output_tokens": job.generated_tokens,
                "output_tokens_details": {"reasoning_tokens": self.choice.reasoning_tokens},
                "total_tokens": job.prompt_tokens + job.generated_tokens,
            },
        }

    def _item_id(self, block: Block) -> str:
        return f"{_PREFIXES[block.kind]}_{self._id}_{block.index}"

    def _item(self, block: Block) -> dict[str, Any]:
        item = {"id": self._item_id(block), "status": "completed" if block.whole else "incomplete"}
        if block.call:
            call = {"call_id": block.call.id, "name": block.call.name, "arguments": block.text}
            return {"type": "function_call", **item, **call}
        if block.kind == "reasoning":
            thought = {"type": "reasoning_text", "text": block.text}
            return {"type": "reasoning", **item, "summary": [], "content": [thought]}
        part = {"type": "output_text", "text": block.text, "annotations": []}
        return {"type": "message", **item, "role": "assistant", "content": [part]}

    def _event(self, name: str, block: Block, /, **fields: Any) -> dict[str, Any]:
        if "item" not in fields:
            fields["item_id"] = self._item_id(block)
            fields |= {} if block.call else {"content_index": 0}
            fields |= {"logprobs": []} if name.startswith("output_text") else {}
        return {"type": f"response.{name}", "output_index": block.index, **fields}


_STREAMS = {"text": "output_text", "reasoning": "reasoning_text", "call": "function_call_arguments"}
_PREFIXES = {"text": "msg", "reasoning": "rs", "call": "fc"}

ENDPOINTS = [Endpoint("/v1/responses", "Answer a list of items", ResponsesRequest, respond)]
