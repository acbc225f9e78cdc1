"""Receives a request's body within its limits, and decodes it into a typed structure."""

import asyncio
import codecs
import re
from typing import Any, TypeVar

import msgspec
from starlette.requests import ClientDisconnect, Request

from fleetwing.server import limits
from fleetwing.server.errors import HttpError

T = TypeVar("T")
_FIELD = re.compile(r"(?:field `([^`]+)`)?(?: - at `\$\.?([^`]*)`)?$")


class Body(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    """A field that we do not know is one that we cannot honour. Null means "not given"."""


class Receiver:
    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._held = 0  # Over all the bodies that are arriving.

    async def receive(self, request: Request) -> bytes:
        declared = request.headers.get("content-length", "")
        if request.headers.get("content-encoding", "identity") != "identity":
            raise HttpError(415, "Send the body uncompressed.")
        self._check(int(declared) if declared.isdecimal() else 0)
        chunks, size = [], 0
        try:
            async with asyncio.timeout(limits.BODY_SECONDS):
                async for chunk in request.stream():
                    chunks.append(chunk)
                    size += len(chunk)
                    self._held += len(chunk)
                    self._check(size)
                    limits.check_room(size, self._held, self._max_bytes)
        except TimeoutError:
            raise HttpError(408, f"The body took over {limits.BODY_SECONDS} seconds.") from None
        except ClientDisconnect:
            raise HttpError(499, "The client left.") from None
        finally:
            self._held -= size
        return b"".join(chunks)

    def _check(self, size: int) -> None:
        if size > self._max_bytes:
            raise HttpError(413, f"The body is larger than the limit, {self._max_bytes:,} bytes.")


def decode(data: bytes, kind: type[T], subject: str = "The body") -> T:
    limits.check_structure(data)
    data = data.removeprefix(codecs.BOM_UTF8)
    try:
        try:
            return msgspec.json.decode(data, type=kind)
        except msgspec.ValidationError:  # Perhaps only because of a null, or a number's spelling.
            return convert(msgspec.json.decode(data), kind)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise HttpError(400, f"{subject} is not valid JSON in UTF-8: {error}") from None


def convert(value: Any, kind: type[T], where: str = "") -> T:
    """`where` names the value's place in the body, if it is not the body itself."""
    if isinstance(value, dict):
        value = {key: item for key, item in value.items() if item is not None}
    try:
        return msgspec.convert(value, kind, strict=False)  # Exports write 3 as 3.0 or "3".
    except msgspec.ValidationError as error:
        text = str(error)
    found = _FIELD.search(text)
    name, parent = found.groups() if found else (None, None)
    field = ".".join(filter(None, (where, parent, name)))[:200] or None
    if text.startswith("Object contains unknown field"):
        raise HttpError(400, f"{field} is not supported.", field)
    raise HttpError(400, f"{field or 'The request'} is invalid: {text.split(' - at ')[0]}.", field)
