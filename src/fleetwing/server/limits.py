"""What one request may ask for. docs/server.md states each of these."""

import numpy as np

from fleetwing.core.params import SamplingParams
from fleetwing.server.errors import HttpError

MAX_DEPTH = 128
MAX_CONTAINERS = 250_000
MAX_VALUES = 2_500_000
MAX_N = 128
MAX_SEQUENCES = 1024
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_TOKEN_LIST = 4096  # Entries of logit_bias or stop_token_ids.
MAX_PROMPT_LOGPROBS = 10_000_000  # Entries in one answer.
MAX_TOKENIZED = 1_000_000
MAX_QUEUED_BYTES = 4 * 2**30  # Of prompts and processed images, over all unfinished requests.
MAX_HEAD_BYTES = 2**16  # The request line and the headers.
HEAD_SECONDS = 30
BODY_SECONDS = 60
UNREAD_SECONDS = 120  # With its buffers full, before a client is dropped.
BODIES_IN_MEMORY = 8  # Times --max-body-bytes, over all the bodies that are being received.
LARGE_BODY = 2**20
SMALL_BODIES_BYTES = 2**30  # Room beyond that, which only the other bodies may take.

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_SLICE = 2**20


def check_structure(body: bytes) -> None:
    """Measure JSON before it is decoded, when 3 bytes could cost an object of 60."""
    if len(body) < 2 * MAX_VALUES and body.count(b"[") + body.count(b"{") <= MAX_DEPTH:
        return
    marks = body.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    quotes = depth = containers = values = 0
    for start in range(0, len(marks), _SLICE):
        part = np.frombuffer(marks[start : start + _SLICE], np.uint8)
        counted = quotes + np.cumsum(part == ord('"'))
        part, quotes = part[counted % 2 == 0], int(counted[-1])
        opens = (part == ord("[")) | (part == ord("{"))
        closes = (part == ord("]")) | (part == ord("}"))
        depths = depth + np.cumsum(opens.astype(np.int8) - closes.astype(np.int8))
        depth += int(opens.sum() - closes.sum())
        containers += int(opens.sum())
        values += int((part == ord(",")).sum())
        if depths.max(initial=0) > MAX_DEPTH:
            raise HttpError(400, f"The body is nested more than {MAX_DEPTH} levels deep.")
        if containers > MAX_CONTAINERS or values > MAX_VALUES:
            raise HttpError(
                413,
                f"The body holds more than {MAX_CONTAINERS:,} lists and objects, "
                f"or more than {MAX_VALUES:,} values.",
            )


def check_room(size: int, held: int, max_body_bytes: int) -> None:
    """A body has `size` bytes so far, and all bodies in memory have `held`."""
    if held > BODIES_IN_MEMORY * max_body_bytes + (size <= LARGE_BODY) * SMALL_BODIES_BYTES:
        raise HttpError(429, "Too many request bodies are being read at once.")


def check_size(field: str, size: int, limit: int, unit: str) -> None:
    if size > limit:
        raise HttpError(400, f"{field} asks for {size:,} {unit}; the limit is {limit:,}.", field)


def check_params(params: SamplingParams, max_logprobs: int, prompts: int = 1) -> None:
    check_size("n", params.n, MAX_N, "choices")
    check_size("prompt", params.n * prompts, MAX_SEQUENCES, "sequences")
    for field in ("logprobs", "prompt_logprobs"):
        if not 0 <= (getattr(params, field) or 0) <= max_logprobs:
            raise HttpError(400, f"{field} must be from 0 to {max_logprobs}.", field)
    if params.stop:
        check_size("stop", len(params.stop), MAX_STOPS, "strings")
        check_size("stop", max(map(len, params.stop)), MAX_STOP_LENGTH, "characters in a string")
    for field in ("logit_bias", "stop_token_ids"):
        check_size(field, len(getattr(params, field) or ()), MAX_TOKEN_LIST, "tokens")
