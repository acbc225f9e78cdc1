"""Runs one job for one HTTP request, streamed or whole, and aborts it if the client leaves."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from fleetwing.api.client import Ticket
from fleetwing.api.job import Choice, Delta, Job
from fleetwing.server.errors import HttpError
from fleetwing.server.service import Service

encode = msgspec.json.Encoder().encode
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # nginx would otherwise hold the events back.
]
_QUICK_LOGPROBS = 256  # Tokens whose logprobs are written without leaving the event loop.


class Answer:
    """A protocol's view of one job. A stream is `opening`, many `delta`s, then `closing`."""

    def __init__(self, job: Job, *, stream: bool) -> None:
        self.job = job
        if stream:
            job.stream()

    def whole(self) -> Any:
        raise NotImplementedError

    def opening(self) -> bytes:
        return b""

    def delta(self, choice: Choice, delta: Delta) -> bytes:
        raise NotImplementedError

    def closing(self) -> bytes:
        raise NotImplementedError

    def failure(self, error: HttpError) -> bytes:
        raise NotImplementedError


@dataclass(frozen=True)
class Endpoint:
    """A POST route. `handle(service, body, request_id)` returns an Answer, or plain JSON data."""

    path: str
    summary: str
    body: type
    handle: Callable[[Service, Any, str], Any]
    # Whether `handle` takes so little time on this body that a thread would only slow it.
    quick: Callable[[Any], bool] = lambda body: False


class Exchange(Response):
    def __init__(self, service: Service, answer: Answer) -> None:
        self._service, self._answer, self._job = service, answer, answer.job
        self._ticket = service.submit(answer.job)
        self.background = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        job = self._job
        watcher = asyncio.create_task(self._abort_on_disconnect(receive))
        try:
            with self._ticket as ticket:
                await ticket.news()  # Until now, a failure can still have its own status.
                if watcher.done():
                    raise HttpError(499, "The client left.")
                if job.error is not None:
                    raise job.error
                if job.streamed:
                    await self._stream(ticket, send)
                else:
                    heavy = _scored_tokens(job) > _QUICK_LOGPROBS
                    body = await self._service.off_loop(self._whole) if heavy else self._whole()
                    await Response(body, media_type="application/json")(scope, receive, send)
        finally:
            watcher.cancel()
            ends = {choice.finish_reason or "" for choice in job.choices}
            scope["fleetwing.summary"] = (
                f", {job.prompt_tokens} + {job.generated_tokens} tokens, {'/'.join(sorted(ends))}"
            )
            job.release()

    def _whole(self) -> bytes:
        return encode(self._answer.whole())

    async def _stream(self, ticket: Ticket, send: Send) -> None:
        job, answer = self._job, self._answer
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        data, scored = answer.opening(), job.params.prompt_logprobs is not None
        while job.error is None:
            last = not job.unfinished
            # A slow reader finds several tokens waiting, and gets them as one chunk.
            for choice in job.choices:
                unscored = scored and len(choice.prompt.logprobs) < choice.prompt.length - 1
                if choice.has_news and not unscored:
                    delta = choice.read()
                    first = len(delta.tokens) == len(choice.tokens)
                    if len(delta.logprobs) + first * len(choice.prompt.logprobs) > _QUICK_LOGPROBS:
                        data += await self._service.off_loop(partial(answer.delta, choice, delta))
                    else:
                        data += answer.delta(choice, delta)
            if last:
                break
            if data:
                await send({"type": "http.response.body", "body": data, "more_body": True})
                data = b""
            await ticket.news()
        if job.error is not None:
            self._service.client.abort(job)
        data += answer.closing() if job.error is None else answer.failure(HttpError.of(job.error))
        await send({"type": "http.response.body", "body": data})

    async def _abort_on_disconnect(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._service.client.abort(self._job)


def _scored_tokens(job: Job) -> int:
    return sum(len(choice.logprobs) + len(choice.prompt.logprobs) for choice in job.choices)


def data_event(payload: Any) -> bytes:
    return b"data: %b\n\n" % encode(payload)


def named_event(payload: dict[str, Any]) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (payload["type"].encode(), encode(payload))
