"""What happens around every request: its id, its key, its errors and its line in the log."""

import hashlib
import hmac
import re
import secrets
import time
from collections.abc import Set
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fleetwing.core.logs import logger
from fleetwing.server.errors import HttpError

_REQUEST_ID = re.compile(rb"[\w.:/+=-]{1,128}")


class Gate:
    def __init__(self, app: ASGIApp, api_key: str | None, open_paths: Set[str]) -> None:
        self._app, self._open_paths = app, open_paths
        self._key = None if api_key is None else _digest(api_key.encode())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        began, headers, status = time.monotonic(), dict(scope["headers"]), 0
        request_id = headers.get(b"x-request-id", b"")
        if not _REQUEST_ID.fullmatch(request_id):
            request_id = secrets.token_hex(12).encode()
        scope["fleetwing.id"] = request_id.decode()

        def labelled(message: Message) -> object:
            nonlocal status
            if not status:
                status = message["status"]
                label = [(b"x-request-id", request_id), (b"request-id", request_id)]
                message["headers"] = [*message.get("headers", ()), *label]
            return send(message)

        reply: Send = labelled  # type: ignore[assignment]
        try:
            if scope["path"] not in self._open_paths and not self._admits(headers):
                raise HttpError(401, "The API key is missing or wrong.", code="invalid_api_key")
            await self._app(scope, receive, reply)
        except Exception as error:
            if not status:
                await HttpError.of(error).response(scope["path"])(scope, receive, reply)
            elif status != 500:  # Otherwise it has been answered and logged.
                raise
        finally:
            if scope["method"] == "POST" or status in (401, 500):
                logger.info(
                    "%s %s %s: %d in %.0f ms%s",
                    scope["fleetwing.id"],
                    scope["method"],
                    quote(scope["path"][:200]),
                    status,
                    1000 * (time.monotonic() - began),
                    scope.get("fleetwing.summary", ""),
                )

    def _admits(self, headers: dict[bytes, bytes]) -> bool:
        if self._key is None:
            return True
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        offers = (token if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b""))
        return any(hmac.compare_digest(_digest(offer.strip()), self._key) for offer in offers)


def _digest(key: bytes) -> bytes:
    """Digests are all one length, so the comparison does not even tell the key's."""
    return hashlib.sha256(key).digest()
