"""OpenAI's /v1/chat/completions."""

from typing import Any, Literal

from fleetwing.api.job import Choice, Delta, Job
from fleetwing.server.errors import HttpError
from fleetwing.server.exchange import Endpoint
from fleetwing.server.protocols.openai_common import (
    LOWEST_LOGPROB,
    OpenAIAnswer,
    SampledBody,
    TokenCount,
    effort_variables,
)
from fleetwing.server.service import Service
from fleetwing.text.conversation import Conversation
from fleetwing.text.formats.events import CallArguments, CallStart, Reasoning, Reply, Text


class ChatRequest(SampledBody, kw_only=True):
    messages: list[dict[str, Any]]
    max_completion_tokens: int | None = None
    max_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    thinking_token_budget: TokenCount | None = None
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    modalities: list[Literal["text"]] | None = None


def chat(service: Service, body: ChatRequest, request_id: str) -> "ChatCompletion":
    intake = service.intake_for(body.model)
    if body.top_logprobs and not body.logprobs:
        raise HttpError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
    limit = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    params = body.params(
        max_tokens=limit, logprobs=(body.top_logprobs or 0) if body.logprobs else None
    )
    conversation = Conversation(
        body.messages,
        body.tools,
        body.tool_choice,
        body.parallel_tool_calls,
        body.add_generation_prompt,
        body.continue_final_message,
        effort_variables(body.reasoning_effort) | body.chat_template_kwargs,
        body.thinking_token_budget,
    )
    job = service.chat(intake, conversation, params, body.cache_salt)
    return ChatCompletion(service, job, body, f"chatcmpl-{request_id}")


class ChatCompletion(OpenAIAnswer):
    kind, chunk_kind = "chat.completion", "chat.completion.chunk"

    def __init__(self, service: Service, job: Job, body: ChatRequest, answer_id: str) -> None:
        super().__init__(service, job, body, answer_id)
        if body.stream and self.with_prompt_logprobs:
            raise HttpError(400, "A chat's prompt_logprobs cannot be streamed.", "prompt_logprobs")

    def whole(self) -> Any:
        choices = []
        for choice in self.job.choices:
            delta = choice.read()
            reply = Reply().extend(delta.events)
            content = reply.content or (None if reply.calls else "")
            message: dict[str, Any] = {"role": "assistant", "content": content}
            if reply.reasoning:  # Clients look for it under one name or the other.
                message["reasoning"] = message["reasoning_content"] = reply.reasoning
            if reply.calls:
                message["tool_calls"] = [_call(c.id, c.name, c.arguments) for c in reply.calls]
            choices.append(self._choice(choice, delta) | {"message": message})
        answer, prompt = self.envelope(choices), self.job.prompts[0]
        if self.with_prompt_logprobs:
            answer["prompt_logprobs"] = self.prompt_logprobs(prompt)
        if self.with_ids:
            answer["prompt_token_ids"] = prompt.ids
        return answer

    def opening(self) -> bytes:
        first = {"delta": {"role": "assistant", "content": ""}, "finish_reason": None}
        ids = {"prompt_token_ids": self.job.prompts[0].ids} if self.with_ids else {}
        return b"".join(
            self.chunk({"index": c.index, **first}, **({} if c.index else ids))
            for c in self.job.choices
        )

    def delta(self, choice: Choice, delta: Delta) -> bytes:
        change: dict[str, Any] = {}
        calls: dict[int, dict[str, Any]] = {}
        for event in delta.events:
            match event:
                case Text(text):
                    change["content"] = change.get("content", "") + text
                case Reasoning(text):
                    text = change.get("reasoning", "") + text
                    change["reasoning"] = change["reasoning_content"] = text
                case CallStart(index, call_id, name):
                    calls[index] = {"index": index, **_call(call_id, name, "")}
                case CallArguments(index, text):
                    call = calls.setdefault(index, {"index": index, "function": {"arguments": ""}})
                    call["function"]["arguments"] += text
        if calls:
            change["tool_calls"] = list(calls.values())
        if not (change or delta.finish_reason or delta.logprobs or self.with_ids):
            return b""
        return self.chunk(self._choice(choice, delta) | {"delta": change})

    def _choice(self, choice: Choice, delta: Delta) -> dict[str, Any]:
        result: dict[str, Any] = {"index": choice.index, "logprobs": None}
        if self.job.params.logprobs is not None:
            content = [
                self._token(token, entry.logprob)
                | {"top_logprobs": list(map(self._token, entry.top_ids, entry.top_logprobs))}
                for token, entry in zip(delta.tokens, delta.logprobs, strict=True)
            ]
            result["logprobs"] = {"content": content}
        if self.with_ids:
            result["token_ids"] = delta.tokens
        return result | self.ending(choice, delta.finish_reason)

    def _token(self, token: int, logprob: float) -> dict[str, Any]:
        return {
            "token": self.token_text(token),
            "logprob": max(logprob, LOWEST_LOGPROB),
            "bytes": list(self.token_bytes(token)),
        }


def _call(call_id: str, name: str, arguments: str) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


ENDPOINTS = [Endpoint("/v1/chat/completions", "Answer a conversation", ChatRequest, chat)]
