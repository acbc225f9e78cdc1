"""Follows each constrained request through its grammar, and says which tokens may come next."""

import queue
import threading
import time
from collections import OrderedDict
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import takewhile
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fleetwing.core.config import Config
from fleetwing.core.errors import RequestError
from fleetwing.core.request import Request
from fleetwing.text.tokenizer import tokenizer_folder
from fleetwing.text.vocabulary import load_vocabulary

if TYPE_CHECKING:
    from llguidance import LLExecutor, LLMatcher, LLTokenizer

_CACHED_GRAMMARS = 32
_FEW_ROWS = 4  # Up to here, waking the thread pool costs more than the masks do.
# Copies of a matcher share a lock, so their masks are made in turn. Each request therefore compiles
# its own, unless the grammar takes more seconds than this.
_QUICK = 0.02


class _Compiled(NamedTuple):
    matcher: "LLMatcher"
    seconds: float


class Grammars:
    """Every method belongs to the engine's thread; only compiling happens on others."""

    def __init__(self, config: Config, vocab_size: int) -> None:
        self._compiler = _Compiler(config, vocab_size)
        self._words = -(-vocab_size // 32)
        self._pool = ThreadPoolExecutor(4, thread_name_prefix="grammar")
        self._compiled: OrderedDict[str, Future[_Compiled]] = OrderedDict()  # Oldest first.
        self._pending: dict[int, Future[_Compiled]] = {}
        self._done: queue.SimpleQueue[tuple[Request, Future[_Compiled]]] = queue.SimpleQueue()
        self._matchers: dict[int, LLMatcher] = {}

    @property
    def compiling(self) -> bool:
        return bool(self._pending)

    def __contains__(self, request_id: int) -> bool:
        return request_id in self._matchers or request_id in self._pending

    def preload(self) -> None:
        """Read the vocabulary now, since doing so for the first grammar would pause the loop."""
        self._pool.submit(self._compiler.preload)

    def add(self, request: Request) -> None:
        assert request.grammar is not None
        future = self._compiled.pop(request.grammar, None)
        if future is None or future.cancelled():
            future = self._pool.submit(self._compiler.matcher, request.grammar)
        self._compiled[request.grammar] = future
        if future.done() and not future.exception() and future.result().seconds < _QUICK:
            future = self._pool.submit(self._compiler.matcher, request.grammar)
        self._pending[request.id] = future
        if len(self._compiled) > _CACHED_GRAMMARS:
            self._compiled.popitem(last=False)
        future.add_done_callback(lambda done: self._done.put((request, done)))

    def ready(self, wait: float) -> list[tuple[Request, str | None]]:
        """Requests compiled since the last call, each with an error or None."""
        results: list[tuple[Request, str | None]] = []
        while self._pending:
            try:
                request, future = self._done.get(wait > 0 and not results, wait)
            except queue.Empty:
                break
            if self._pending.get(request.id) is not future:
                continue  # Removed while it compiled.
            del self._pending[request.id]
            if (error := future.exception()) is None:
                self._matchers[request.id] = future.result().matcher.deep_copy()
            results.append((request, None if error is None else str(error)))
        return results

    def allowed(self, request_id: int, drafts: list[int]) -> int:
        """How many leading drafts the grammar accepts. They end before any end token."""
        end_ids = self._compiler.end_ids
        drafts = list(takewhile(lambda token: token not in end_ids, drafts))
        return self._matchers[request_id].deep_copy().try_consume_tokens(drafts) if drafts else 0

    def masks(
        self, request_ids: list[int], drafts: Mapping[int, list[int]] | None = None
    ) -> np.ndarray:
        """int32 [rows, ceil(vocabulary / 32)], with a bit set for each allowed token.

        A request has a row before each of its drafts, which must be `allowed`, and one more.
        """
        from llguidance import numpy as fill

        plain, drafted, rows = [], [], 0
        for request_id in request_ids:
            matcher = self._matchers[request_id]
            if ahead := drafts.get(request_id) if drafts else None:
                # On a copy, since not every grammar can be rolled back.
                drafted.append((matcher.deep_copy(), rows, ahead))
                rows += len(ahead)
            else:
                plain.append((matcher, rows))
            rows += 1
        masks = np.empty((rows, self._compiler.words), np.int32)
        if len(plain) > _FEW_ROWS:
            fill.fill_next_token_bitmask_par(self._compiler.executor, plain, masks)
        else:
            for matcher, row in plain:
                fill.fill_next_token_bitmask(matcher, masks, row)
        if drafted:
            fill.fill_next_token_bitmask_par_with_draft_tokens(
                self._compiler.executor, drafted, masks
            )
        return np.ascontiguousarray(masks[:, : self._words])

    def advance(self, request_id: int, token: int) -> str | None:
        """Consume a sampled token. Returns why, if the grammar can be followed no further."""
        matcher = self._matchers[request_id]
        if token in self._compiler.end_ids and matcher.is_stopped() and not matcher.is_error():
            return None  # With ignore_eos, end tokens may follow each other.
        return None if matcher.consume_token(token) else _failure(matcher)

    def remove(self, request_id: int) -> None:
        self._matchers.pop(request_id, None)
        future = self._pending.pop(request_id, None)
        if future is not None and future not in self._pending.values():
            future.cancel()


class _Compiler:
    """Loads llguidance and the vocabulary on first use."""

    executor: "LLExecutor"

    def __init__(self, config: Config, vocab_size: int) -> None:
        self._config, self._vocab_size = config, vocab_size
        self._lock = threading.Lock()
        self._vocabulary: LLTokenizer | str | None = None  # Or why there is none.
        self.end_ids: frozenset[int] = frozenset()
        self.words = -(-vocab_size // 32)

    def preload(self) -> None:
        config = self._config
        if config.text.skip_tokenizer_init:
            return
        if (tokenizer_folder(config) / "tokenizer.json").exists():  # Else it takes Transformers.
            self._load()

    def _load(self) -> "LLTokenizer":
        from llguidance import LLExecutor

        with self._lock:
            if self._vocabulary is None:
                try:
                    self._vocabulary = load_vocabulary(self._config, self._vocab_size)
                except RequestError as error:
                    self._vocabulary = str(error)
                else:
                    self.end_ids = frozenset(self._vocabulary.eos_tokens)
                    self.words = -(-self._vocabulary.vocab_size // 32)
                    self.executor = LLExecutor()
        if isinstance(self._vocabulary, str):
            raise RequestError(self._vocabulary)
        return self._vocabulary

    def matcher(self, grammar: str) -> _Compiled:
        from llguidance import LLMatcher, LLParserLimits

        vocabulary = self._load()
        start = time.thread_time()
        limits = LLParserLimits(verbose_errors=False)  # Verbose ones quote the output.
        matcher = LLMatcher(vocabulary, grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()  # Some faults show only here, and the first mask is the dearest.
        if matcher.is_error():
            raise RequestError(_failure(matcher))
        return _Compiled(matcher, time.thread_time() - start)


def _failure(matcher: "LLMatcher") -> str:
    return f"The grammar cannot be enforced: {matcher.get_error().strip()[:400]}"
