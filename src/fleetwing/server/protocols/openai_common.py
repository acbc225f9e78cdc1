"""What OpenAI's completions and chat completions share: sampling fields, usage and chunks."""

import time
from typing import Annotated, Any, Literal

from msgspec import Meta

from fleetwing.api.job import Choice, Job, Prompt
from fleetwing.api.results import logprob_table
from fleetwing.core.params import SamplingParams, StructuredOutputsParams
from fleetwing.server.bodies import Body
from fleetwing.server.errors import HttpError
from fleetwing.server.exchange import Answer, data_event
from fleetwing.server.service import Service

LOWEST_LOGPROB = -9999.0  # JSON has no -inf.
TokenCount = Annotated[int, Meta(ge=0)]


class StreamOptions(Body):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: Literal[False] | None = None


class JsonSchema(Body):
    name: str | None = None
    description: str | None = None
    schema: dict[str, Any] | None = None
    strict: bool | None = None  # A schema is always enforced.


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class SampledBody(Body):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    n: int = 1
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: dict[str, float] | None = None
    min_tokens: int = 0
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    prompt_logprobs: int | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: dict[str, Any] | None = None
    cache_salt: str = ""
    return_token_ids: bool = False
    # The caller's own bookkeeping, which changes no answer.
    user: str | None = None
    store: bool | None = None
    metadata: dict[str, Any] | None = None
    service_tier: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None

    @property
    def constrained(self) -> bool:
        return self.response_format is not None or self.structured_outputs is not None

    def params(self, **own: Any) -> SamplingParams:
        constraint: Any = None
        if self.structured_outputs is not None:
            constraint = {k: v for k, v in self.structured_outputs.items() if v is not None}
        if (shape := self.response_format) is not None:
            schema = shape.json_schema.schema if shape.json_schema else None
            shaped = format_constraint(shape.type, schema, "response_format.json_schema.schema")
            if shaped is not None and constraint is not None:
                message = "Send response_format or structured_outputs, not both."
                raise HttpError(400, message, "response_format")
            constraint = shaped or constraint
        shared = {name: getattr(self, name) for name in _SAME_NAME}
        shared.update(own, stop=self.stop or None, structured_outputs=constraint)
        return SamplingParams(**shared)


_SAME_NAME = [f for f in SampledBody.__struct_fields__ if f in SamplingParams.__dataclass_fields__]


def format_constraint(kind: str, schema: Any, field: str) -> StructuredOutputsParams | None:
    if kind == "json_schema" and schema is None:
        raise HttpError(400, f"{field} is missing.", field)
    if kind != "text" and schema is not None:
        return StructuredOutputsParams(json=schema)
    return StructuredOutputsParams(json_object=True) if kind == "json_object" else None


def effort_variables(effort: str | None) -> dict[str, Any]:
    """Templates know a reasoning effort under one of these two names, or not at all."""
    if effort is None:
        return {}
    return {"reasoning_effort": effort, "enable_thinking": effort != "none"}


class OpenAIAnswer(Answer):
    kind = ""  # The `object` of a whole answer,
    chunk_kind = ""  # and of a chunk.

    def __init__(self, service: Service, job: Job, body: SampledBody, answer_id: str) -> None:
        super().__init__(job, stream=body.stream)
        self.tokenizer, self.with_ids = job.tokenizer, body.return_token_ids
        self.with_prompt_logprobs = body.prompt_logprobs is not None
        self._options = body.stream_options or StreamOptions()
        model = body.model or service.model
        self._head = {"id": answer_id, "created": int(time.time()), "model": model}
        self._head["object"] = self.chunk_kind if body.stream else self.kind

    def envelope(self, choices: list[dict[str, Any]]) -> dict[str, Any]:
        return self._head | {"choices": choices, "usage": self._usage()}

    def chunk(self, choice: dict[str, Any], **beside: Any) -> bytes:
        if self._options.continuous_usage_stats:
            return data_event(self.envelope([choice]) | beside)
        return data_event({**self._head, "choices": [choice], **beside})

    def closing(self) -> bytes:
        usage = data_event(self.envelope([])) if self._options.include_usage else b""
        return usage + b"data: [DONE]\n\n"

    def failure(self, error: HttpError) -> bytes:
        return data_event(error.openai()) + b"data: [DONE]\n\n"

    def ending(self, choice: Choice, finish_reason: str | None) -> dict[str, Any]:
        if finish_reason is None:
            return {"finish_reason": None}
        return {"finish_reason": finish_reason, "stop_reason": choice.stop_reason}

    def prompt_logprobs(self, prompt: Prompt) -> list[Any]:
        """In vLLM's shape."""
        rows: list[Any] = [None]
        for token, entry in zip(prompt.ids[1:], prompt.logprobs, strict=True):
            table = logprob_table(token, entry, self.tokenizer)
            rows.append(
                {k: vars(v) | {"logprob": max(v.logprob, LOWEST_LOGPROB)} for k, v in table.items()}
            )
        return rows

    def token_bytes(self, token: int) -> bytes:
        return self.tokenizer.pieces[token] if self.tokenizer else b"token_id:%d" % token

    def token_text(self, token: int) -> str:
        """Part of a character is spelled as OpenAI spells it, so that two never look alike."""
        piece = self.token_bytes(token)
        try:
            return piece.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)

    def _usage(self) -> dict[str, Any]:
        read, written = self.job.prompt_tokens, self.job.generated_tokens
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": self.job.cached_tokens},
        }
