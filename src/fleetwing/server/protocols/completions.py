"""OpenAI's /v1/completions."""

import codecs
from typing import Any, Literal

from fleetwing.api.job import Choice, Delta, Job
from fleetwing.core.output import TokenLogprobs
from fleetwing.server import limits
from fleetwing.server.errors import HttpError
from fleetwing.server.exchange import Endpoint
from fleetwing.server.protocols.openai_common import LOWEST_LOGPROB, OpenAIAnswer, SampledBody
from fleetwing.server.service import Service

_QUICK_TEXT = 512  # Characters.


class CompletionRequest(SampledBody, kw_only=True):
    prompt: str | list[Any]
    max_tokens: int | None = 16
    logprobs: int | None = None
    echo: bool = False
    add_special_tokens: bool = True
    best_of: int | None = None
    suffix: Literal[""] = ""


def complete(service: Service, body: CompletionRequest, request_id: str) -> "Completion":
    intake = service.intake_for(body.model)
    if body.best_of not in (None, 1, body.n):
        raise HttpError(400, "best_of is not supported; use n.", "best_of")
    prompts: list[Any] = [body.prompt]
    if isinstance(body.prompt, list) and body.prompt and isinstance(body.prompt[0], str | list):
        prompts = body.prompt
        if not all(isinstance(prompt, str | list) for prompt in prompts):
            raise HttpError(400, "prompt must hold strings, or lists of token ids.", "prompt")
    scored = body.prompt_logprobs
    if body.echo and body.logprobs is not None:
        scored = max(body.logprobs, scored or 0)
    if body.echo:
        intake.need_tokenizer("echo")
    params = body.params(max_tokens=body.max_tokens, logprobs=body.logprobs, prompt_logprobs=scored)
    limits.check_params(params, service.settings.max_logprobs, len(prompts))
    job = intake.completion(prompts, params, special=body.add_special_tokens, salt=body.cache_salt)
    if scored is not None:  # Each choice repeats them.
        entries = job.prompt_tokens * params.n * (scored + 1)
        limits.check_size("prompt_logprobs", entries, limits.MAX_PROMPT_LOGPROBS, "entries")
    return Completion(service, job, body, f"cmpl-{request_id}")


def _quick(body: CompletionRequest) -> bool:
    prompt = body.prompt
    if body.constrained:
        return False
    return (
        len(prompt) < _QUICK_TEXT
        if isinstance(prompt, str)
        else all(type(t) is int for t in prompt[:1])
    )


class Completion(OpenAIAnswer):
    kind = chunk_kind = "text_completion"

    def __init__(self, service: Service, job: Job, body: CompletionRequest, answer_id: str) -> None:
        super().__init__(service, job, body, answer_id)
        self._echo, self._top = body.echo, body.logprobs
        self.with_ids |= self.tokenizer is None  # There is no text to give.
        self._plain = self._top is None and not self.with_ids
        self._offsets: dict[int, _Offsets] = {}  # By choice, once it has begun.

    def whole(self) -> Any:
        return self.envelope([self._choice(choice, choice.read()) for choice in self.job.choices])

    def delta(self, choice: Choice, delta: Delta) -> bytes:
        if self._plain and not delta.text and delta.finish_reason is None:
            return b""
        return self.chunk(self._choice(choice, delta))

    def _choice(self, choice: Choice, delta: Delta) -> dict[str, Any]:
        result = {"index": choice.index, "text": delta.text, "logprobs": None}
        result |= self.ending(choice, delta.finish_reason)
        prompt, rows = choice.prompt, []
        if choice.index not in self._offsets:
            echo = ""
            if self._echo:
                assert self.tokenizer is not None
                skip = self.job.params.skip_special_tokens
                echo = prompt.text or self.tokenizer.decode(prompt.ids, skip_special=skip)
                result["text"] = echo + delta.text
            if self._echo and self._top is not None:
                offsets = _Offsets(0)
                for token, entry in zip(prompt.ids, [None, *prompt.logprobs], strict=True):
                    rows.append((token, entry, offsets.within(echo, self.token_bytes(token))))
            if self.with_prompt_logprobs:
                result["prompt_logprobs"] = self.prompt_logprobs(prompt)
            if self.with_ids:
                result["prompt_token_ids"] = prompt.ids
            self._offsets[choice.index] = _Offsets(len(echo))
        if self._top is not None:
            offsets = self._offsets[choice.index]
            for token, entry in zip(delta.tokens, delta.logprobs, strict=True):
                piece = b"" if choice.hides(token) else self.token_bytes(token)
                rows.append((token, entry, offsets.after(piece)))
            result["logprobs"] = {
                "tokens": [self.token_text(token) for token, _, _ in rows],
                "token_logprobs": [e and max(e.logprob, LOWEST_LOGPROB) for _, e, _ in rows],
                "top_logprobs": [e and self._alternatives(token, e) for token, e, _ in rows],
                "text_offset": [offset for _, _, offset in rows],
            }
        if self.with_ids:
            result["token_ids"] = delta.tokens
        return result

    def _alternatives(self, token: int, entry: TokenLogprobs) -> dict[str, float]:
        table: dict[str, float] = {}
        top = zip(entry.top_ids[: self._top], entry.top_logprobs, strict=False)
        for other, logprob in (*top, (token, entry.logprob)):
            table.setdefault(self.token_text(other), max(logprob, LOWEST_LOGPROB))
        return table


class _Offsets:
    """Where each token begins, in characters."""

    def __init__(self, start: int) -> None:
        self._at = start
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode

    def after(self, piece: bytes) -> int:
        start = self._at
        self._at += len(self._decode(piece))
        return start

    def within(self, text: str, piece: bytes) -> int:
        """Tokenizers add tokens and spaces that `text` never had; those take no room."""
        start, chars = self._at, self._decode(piece)
        for spelling in (chars, chars.removeprefix(" ")):
            if text.startswith(spelling, start):
                self._at += len(spelling)
                break
        return start


ENDPOINTS = [Endpoint("/v1/completions", "Continue a text", CompletionRequest, complete, _quick)]
