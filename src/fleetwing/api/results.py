"""Builds the Python API's results from a job of one prompt."""

from dataclasses import replace

from fleetwing.api.job import Job
from fleetwing.api.outputs import CompletionOutput, Logprob, RequestOutput
from fleetwing.core.output import TokenLogprobs
from fleetwing.text.formats.events import Reply
from fleetwing.text.tokenizer import Tokenizer


class Results:
    def __init__(self, job: Job, request_id: str) -> None:
        self._job, self._request_id = job, request_id
        self._tokenizer = job.tokenizer if job.params.detokenize else None
        self._replies = [Reply() for _ in job.choices]
        scored = job.params.logprobs is not None
        self._outputs = [
            CompletionOutput(c.index, "", [], [] if scored else None, 0.0 if scored else None, None)
            for c in job.choices
        ]
        self._prompt_logprobs: list[dict[int, Logprob] | None] = [None]

    def current(self) -> RequestOutput:
        """Everything so far. Results that were returned earlier do not change."""
        job, (prompt,) = self._job, self._job.prompts
        self._outputs = [self._advance(output) for output in self._outputs]
        done = len(self._prompt_logprobs)
        if fresh := prompt.logprobs[done - 1 :]:
            tables = map(self._table, prompt.ids[done:], fresh)
            self._prompt_logprobs = [*self._prompt_logprobs, *tables]
        return RequestOutput(
            self._request_id,
            prompt.text,
            prompt.ids,
            None if job.params.prompt_logprobs is None else self._prompt_logprobs,
            self._outputs,
            finished=not job.unfinished,
            num_cached_tokens=prompt.cached,
        )

    def _advance(self, old: CompletionOutput) -> CompletionOutput:
        choice = self._job.choices[old.index]
        delta = choice.read()
        reply = self._replies[old.index].extend(delta.events)
        new = replace(
            old,
            text=old.text + delta.text,
            new_text=delta.text,
            token_ids=old.token_ids + delta.tokens,
            finish_reason=delta.finish_reason,
            stop_reason=choice.stop_reason,
            error=None if choice.error is None else str(choice.error),
            content=reply.content,
            reasoning=reply.reasoning,
            tool_calls=list(reply.calls),
        )
        if old.logprobs is not None and old.cumulative_logprob is not None:
            new.logprobs = [*old.logprobs, *map(self._table, delta.tokens, delta.logprobs)]
            new.cumulative_logprob = old.cumulative_logprob + sum(e.logprob for e in delta.logprobs)
        return new

    def _table(self, token: int, entry: TokenLogprobs) -> dict[int, Logprob]:
        return logprob_table(token, entry, self._tokenizer)


def logprob_table(
    token: int, entry: TokenLogprobs, tokenizer: Tokenizer | None
) -> dict[int, Logprob]:
    """The token itself first, then the likeliest others."""
    rows = {token: (entry.logprob, entry.rank)}
    for rank, (other, logprob) in enumerate(zip(entry.top_ids, entry.top_logprobs, strict=True), 1):
        rows.setdefault(other, (logprob, rank))
    return {
        key: Logprob(*row, tokenizer.pieces[key].decode(errors="replace") if tokenizer else None)
        for key, row in rows.items()
    }
