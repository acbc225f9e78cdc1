"""How a failure is told to a client, in each protocol's shape."""

from typing import Any

import msgspec
from starlette.responses import Response

from fleetwing.api.client import EngineUnavailable
from fleetwing.api.intake import ContextError
from fleetwing.core.errors import FleetwingError, RequestError
from fleetwing.core.logs import logger

_KINDS = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


class HttpError(Exception):
    def __init__(
        self, status: int, message: str, field: str | None = None, code: str | None = None
    ) -> None:
        # A message may quote the request, which can be huge or hold broken characters.
        message = message[:1000].encode(errors="replace").decode()
        super().__init__(message)
        self.status, self.message, self.field, self.code = status, message, field, code

    @classmethod
    def of(cls, error: BaseException) -> "HttpError":
        if isinstance(error, HttpError):
            return error
        if isinstance(error, RequestError):
            code = "context_length_exceeded" if isinstance(error, ContextError) else None
            return cls(400, str(error), error.field, code)
        if isinstance(error, FleetwingError):
            return cls(503 if isinstance(error, EngineUnavailable) else 500, str(error))
        logger.error("A request failed unexpectedly.", exc_info=error)
        return cls(500, f"The server failed with {type(error).__name__}.")

    def openai(self) -> dict[str, Any]:
        kind = _KINDS.get(self.status, "invalid_request_error")
        kind = "server_error" if self.status >= 500 else kind
        return {
            "error": {"message": self.message, "type": kind, "param": self.field, "code": self.code}
        }

    def anthropic(self) -> dict[str, Any]:
        kind = _KINDS.get(self.status, "invalid_request_error")
        kind = "api_error" if self.status >= 500 else kind
        return {"type": "error", "error": {"type": kind, "message": self.message}}

    def response(self, path: str) -> Response:
        body = self.anthropic() if path.startswith("/v1/messages") else self.openai()
        headers = {
            401: {"WWW-Authenticate": "Bearer"},
            408: {"Connection": "close"},
            429: {"Retry-After": "1"},
        }.get(self.status)
        return Response(msgspec.json.encode(body), self.status, headers, "application/json")
