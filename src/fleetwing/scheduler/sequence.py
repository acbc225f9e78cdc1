"""A request's progress."""

import hashlib
from dataclasses import dataclass

import numpy as np

from fleetwing.core.request import Request


@dataclass(eq=False)
class SharedPrefix:
    """Running sequences that begin alike, so that attention can read their prefix once."""

    page: int  # One that they all hold.
    keys: np.ndarray
    members: int = 0


class Sequence:
    """committed <= planned <= length: KV that exists, KV on its way, and tokens that will exist."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.prompt = np.array(request.prompt, np.int32)
        self.output: list[int] = []
        self.committed = 0
        self.planned = 0
        self.length = len(self.prompt)
        # The last token is never computed. A request for none still draws one, to expose a fault.
        self.end = len(self.prompt) + max(request.max_tokens, 1) - 1
        # Positions before this one need no logprob of the prompt token that follows them.
        self.scored = len(self.prompt) - 1 if request.prompt_logprobs is None else 0
        self.started = False
        self.finished = False
        self.in_flight = 0  # Entries that name it.
        self.overtaken = 0  # By requests with other adapters, while its own had no place.
        # Sequences share KV only if this is the same. Adapters' keys all have one length.
        adapter = request.adapter
        self.salt = f"{adapter.key if adapter else ''}/{request.cache_salt}"

        # Set while it has a row.
        self.row = -1
        self.pages = np.zeros((0, 0), np.int32)  # [groups, pages]; 0 where it holds none.
        self.reserved = 0  # Positions that have been given slots.
        self.published = 0  # Pages that the runner has been told of.
        self.expired: list[int] = []  # For each group, pages that have left the window.
        self.shared: SharedPrefix | None = None
        # With recurrent layers.
        self.state = 0  # The slot that has, or will have, the state at `planned`.
        self.own_state = 0  # The one that it may overwrite.
        self.marks: set[int] = set()  # Positions at which other requests are likely to resume.
        self.next_snapshot = 0

        self.prompt_keys = self.prompt.astype(np.int64)
        if request.images:
            # Every picture has the same placeholder ids, so its digest stands in for them.
            for digest, where in zip(request.images.digests, request.images.positions, strict=True):
                key = int.from_bytes(hashlib.sha256(digest).digest()[:8]) >> 1
                self.prompt_keys[where] = -1 - key

    def next_chunk(self, budget: int, overrun: int) -> int:
        """Tokens to compute next. A chunk runs on to the end of an image of up to `overrun`."""
        end = min(self.length, self.planned + budget)
        if overrun and self.request.images:
            for where in self.request.images.positions:
                if where[0] < end <= where[-1] and len(where) <= overrun:
                    end = where[-1] + 1
        return end - self.planned

    def tokens(self) -> np.ndarray:
        return np.concatenate([self.prompt, np.array(self.output, np.int32)])

    def keys(self) -> np.ndarray:
        """What the prefix cache knows each token by."""
        if not self.output:
            return self.prompt_keys
        return np.concatenate([self.prompt_keys, self.output])


Drafts = dict[Sequence, list[int]]  # Guesses at the tokens that follow each one's last.
