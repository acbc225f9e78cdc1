"""A call's requests while they run: what each has generated, and what its reader has yet to see."""

from collections.abc import Callable
from functools import cached_property

from msgspec import Struct, msgpack

from fleetwing.core.errors import FleetwingError
from fleetwing.core.output import TokenLogprobs
from fleetwing.core.params import SamplingParams
from fleetwing.core.request import Request
from fleetwing.text.detokenizer import Detokenizer
from fleetwing.text.formats import ReplyParser
from fleetwing.text.formats.events import Event, Text
from fleetwing.text.tokenizer import Tokenizer


class Prompt:
    """Shared by its `n` choices."""

    def __init__(self, ids: list[int], text: str | None) -> None:
        self.text, self.length = text, len(ids)
        self.logprobs: list[TokenLogprobs] = []  # From position 1 on.
        self.cached = 0  # Tokens that the prefix cache supplied.
        self._packed = msgpack.encode(ids)  # A tenth of a list's size, and seldom read again.

    @cached_property
    def ids(self) -> list[int]:
        return msgpack.decode(self._packed)


class Delta(Struct):
    """What a choice has gained since it was last read."""

    tokens: list[int]
    logprobs: list[TokenLogprobs]
    text: str
    events: list[Event]  # The same text, taken apart.
    finish_reason: str | None


class Choice:
    """One sequence. Its text is made only when somebody reads it, or a stop string needs it."""

    def __init__(
        self,
        job: "Job",
        index: int,
        prompt: Prompt,
        request: Request,
        detokenizer: Detokenizer | None,
        parser: ReplyParser | None,
    ) -> None:
        self.job, self.index, self.prompt, self.id = job, index, prompt, request.id
        self.first = index % job.params.n == 0  # It speaks for the prompt.
        self.tokens: list[int] = []
        self.logprobs: list[TokenLogprobs] = []
        self.finish_reason: str | None = None
        self.stop_reason: str | int | None = None
        self.error: FleetwingError | None = None
        self.eager = bool(job.params.stop)  # Each token needs attention as it comes.
        self.started_at = self.first_token_at = self.last_token_at = 0.0
        self.closed = False  # The reader has seen the finish.
        self._detokenizer, self._parser = detokenizer, parser
        self._decoded = self._read = 0  # Counts of tokens.
        self._unread: list[str] = []

    @property
    def has_news(self) -> bool:
        return not self.closed and (len(self.tokens) > self._read or self.finish_reason is not None)

    @property
    def reasoning_tokens(self) -> int:
        """How many of the tokens came before the reasoning ended."""
        if self._parser is None or self._detokenizer is None:
            return 0
        return self._detokenizer.tokens_within(self.tokens, self._parser.reasoning_bytes)

    def hides(self, token: int) -> bool:
        """Whether the token leaves no trace in the text."""
        return self._detokenizer is None or token in self._detokenizer.hidden

    def reached_stop_string(self) -> bool:
        """Decode the new tokens one by one, and drop any that follow a stop string."""
        assert self._detokenizer is not None
        while self._decoded < len(self.tokens):
            self._decoded += 1
            may_stop = self._decoded > self.job.params.min_tokens
            token = self.tokens[self._decoded - 1 : self._decoded]
            self._unread.append(self._detokenizer.push(token, may_stop=may_stop))
            if self._detokenizer.stop is not None:
                del self.tokens[self._decoded :], self.logprobs[self._decoded :]
                self.stop_reason = self._detokenizer.stop
                return True
        return False

    def read(self) -> Delta:
        start, self._read = self._read, len(self.tokens)
        last = self.finish_reason is not None and not self.closed
        text = ""
        if self._detokenizer is not None:
            if self._decoded < self._read:
                text = self._detokenizer.push(self.tokens[self._decoded :])
                self._decoded = self._read
            if self._unread:
                text = "".join(self._unread) + text
                self._unread.clear()
            if last:
                text += self._detokenizer.flush()
        events: list[Event] = [Text(text)] if text else []
        if self._parser is not None and not self.closed:
            events = self._parser.feed(text, last=last)
            if last and self.finish_reason == "stop":
                if self._parser.half_written:
                    self.finish_reason = "length"
                elif self._parser.called:
                    self.finish_reason = "tool_calls"
        self.closed |= last
        return Delta(self.tokens[start:], self.logprobs[start:], text, events, self.finish_reason)


class Job:
    """Every choice of every prompt in one call, in that order."""

    def __init__(self, params: SamplingParams, tokenizer: Tokenizer | None = None) -> None:
        self.params, self.tokenizer = params, tokenizer  # An adapter may have its own.
        self.prompts: list[Prompt] = []
        self.choices: list[Choice] = []
        self.requests: list[Request] = []  # Emptied once the engine has them.
        self.size = 0  # Bytes that the engine holds for its prompts and images.
        self.unfinished = 0
        self.submitted_at = 0.0
        self.streamed = False
        self.error: FleetwingError | None = None  # The first of its choices' errors.
        self.wake: Callable[[], object] = lambda: None  # Called when there is news to read.

    @property
    def prompt_tokens(self) -> int:
        return sum(prompt.length for prompt in self.prompts)

    @property
    def cached_tokens(self) -> int:
        return sum(prompt.cached for prompt in self.prompts)

    @property
    def generated_tokens(self) -> int:
        return sum(len(choice.tokens) for choice in self.choices)

    def stream(self) -> None:
        """Wake the reader for each token, and not only at the end."""
        self.streamed = True
        for choice in self.choices:
            choice.eager = True

    def release(self) -> None:
        """Undo the cycles, so that a long prompt is freed now and not by a later collection."""
        self.choices, self.wake = [], lambda: None
