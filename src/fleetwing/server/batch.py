"""Runs the lines of a batch in OpenAI's format, through the server's own protocols."""

import asyncio
import json
from collections.abc import Callable, Iterator
from typing import Any, Literal

from fleetwing.api.client import EngineUnavailable
from fleetwing.server.batch_files import Journal, Line
from fleetwing.server.bodies import Body, convert, decode
from fleetwing.server.errors import HttpError
from fleetwing.server.exchange import Answer
from fleetwing.server.protocols import ENDPOINTS
from fleetwing.server.service import Service

_URLS = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages")


class _Entry(Body, kw_only=True):
    custom_id: str | int
    method: Literal["POST", "post"] = "POST"
    url: str
    body: dict[str, Any]


async def run_batch(
    service: Service, lines: list[Line], journal: Journal, advance: Callable[[], object]
) -> None:
    owners: dict[str | int | None, int] = {}  # The first line that has each custom_id.
    todo = []
    for line in lines:
        custom_id = _custom_id(line)
        owner = owners.setdefault(custom_id, line.number)
        if line.id not in journal.done:
            todo.append((line, custom_id, owner))

    async def work(queue: Iterator[tuple[Line, str | int | None, int]]) -> None:
        for line, custom_id, owner in queue:
            record = {"id": line.id, "custom_id": custom_id}
            journal.write(record | await _outcome(service, line, owner))
            advance()

    queue, workers = iter(todo), 2 * service.client.info.max_num_seqs
    await asyncio.gather(*(work(queue) for _ in range(workers)))


def _custom_id(line: Line) -> str | int | None:
    """Read leniently, so that a line with a NaN or a stray byte is still named in its record."""
    try:
        found = json.loads(line.data.decode(errors="replace"))["custom_id"]
        return found if isinstance(found, int) else found.encode(errors="replace").decode()
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None


async def _outcome(service: Service, line: Line, owner: int) -> dict[str, Any]:
    request_id = line.id.removeprefix("batch_req_")
    try:
        answer = await asyncio.to_thread(_prepare, service, line, owner, request_id)
        with service.client.submit(answer.job) as ticket:
            await ticket.news()
            if answer.job.error is not None:
                raise answer.job.error
        status, body, failure = 200, answer.whole(), None
        answer.job.release()
    except EngineUnavailable:
        raise  # No fault of this line's: it gets no record, so the next run tries it again.
    except Exception as cause:
        error = HttpError.of(cause)
        status, body = error.status, error.openai()
        code = error.code or body["error"]["type"]
        failure = {
            "code": code,
            "message": error.message,
            "param": error.field,
            "line": line.number,
        }
    response = {"status_code": status, "request_id": request_id, "body": body}
    return {"response": response, "error": failure}


def _prepare(service: Service, line: Line, owner: int, request_id: str) -> Answer:
    entry = decode(line.data, _Entry, "The line")
    if owner != line.number:
        raise HttpError(400, f"Line {owner} has the same custom_id.", "custom_id")
    if entry.url not in _URLS:
        raise HttpError(400, f"url must be one of {', '.join(_URLS)}.", "url")
    if entry.body.get("stream"):
        raise HttpError(400, "A batch cannot stream.", "body.stream")
    endpoint = ENDPOINTS[entry.url]
    return endpoint.handle(service, convert(entry.body, endpoint.body, "body"), request_id)
