"""Compiles grammars on other threads, as often as their requests need to be masked side by side.

A request follows a copy of a compiled matcher. Copies of one compilation share a lock, so their
masks are made in turn, however many cores there are.
"""

import os
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from fleetwing.core.config import Config
from fleetwing.core.errors import RequestError
from fleetwing.text.tokenizer import tokenizer_folder
from fleetwing.text.vocabulary import load_vocabulary

if TYPE_CHECKING:
    from llguidance import LLExecutor, LLMatcher, LLTokenizer

_IDLE = 64  # Compilations that are kept without a user.
# A grammar is compiled for each of its requests until that has taken this many seconds. Even the
# slowest is compiled twice for each thread that makes masks, so that those seldom meet.
_BUDGET = 4.0


class Compiled(NamedTuple):
    matcher: "LLMatcher"
    seconds: float
    reversible: bool  # Tokens can be rolled back, which Lark's stop= and max_tokens= rule out.


@dataclass(eq=False)
class Compilation:
    grammar: str
    future: Future[Compiled]
    users: int = 0


class GrammarCompiler:
    """Loads llguidance and the vocabulary on first use. Only the engine's thread may call it."""

    executor: "LLExecutor"

    def __init__(self, config: Config, vocab_size: int) -> None:
        self._config, self._vocab_size = config, vocab_size
        self._lock = threading.Lock()
        self._vocabulary: LLTokenizer | str | None = None  # Or why there is none.
        self.end_ids: frozenset[int] = frozenset()
        self.words = -(-vocab_size // 32)
        self.threads = _mask_threads()
        # Repeats queue among themselves, so they never delay another grammar's first.
        self._firsts = ThreadPoolExecutor(4, thread_name_prefix="grammar")
        self._repeats = ThreadPoolExecutor(-(-self.threads // 3), thread_name_prefix="grammar-more")
        self._known: dict[str, list[Compilation]] = {}
        self._idle: dict[Compilation, None] = {}  # Oldest first.

    def preload(self) -> None:
        config = self._config
        if config.text.skip_tokenizer_init:
            return
        if (tokenizer_folder(config) / "tokenizer.json").exists():  # Else it takes Transformers.
            self._firsts.submit(self._load)

    def take(self, grammar: str) -> Compilation:
        """One that nobody else uses, if that is worth its time. Pair it with `release`."""
        known = self._known.setdefault(grammar, [])
        best = min(known, key=lambda other: other.users, default=None)
        if best is None or (best.users and self._may_repeat(grammar)):
            pool = self._repeats if known else self._firsts
            known.append(best := Compilation(grammar, pool.submit(self._compile, grammar)))
        best.users += 1
        self._idle.pop(best, None)
        return best

    def cost(self, grammar: str) -> float | None:
        """Seconds to compile it; None until a compilation has shown that it is sound."""
        futures = (compilation.future for compilation in self._known.get(grammar, ()))
        return next((f.result().seconds for f in futures if f.done() and not f.exception()), None)

    def release(self, compilation: Compilation, *, spoiled: bool = False) -> None:
        """A matcher that has failed may have `spoiled` the lexer that its copies share."""
        compilation.users -= 1
        if compilation not in self._known.get(compilation.grammar, ()):
            return
        if spoiled or (not compilation.users and compilation.future.cancel()):
            self._forget(compilation)
        elif not compilation.users:
            self._idle[compilation] = None
            if len(self._idle) > _IDLE:  # A grammar's only one goes last.
                spare = (idle for idle in self._idle if len(self._known[idle.grammar]) > 1)
                self._forget(next(spare, next(iter(self._idle))))

    def _may_repeat(self, grammar: str) -> bool:
        seconds, count = self.cost(grammar), len(self._known[grammar])
        if seconds is None or self.threads == 1:
            return False
        return count < 2 * self.threads or count * seconds < _BUDGET

    def _forget(self, compilation: Compilation) -> None:
        self._idle.pop(compilation, None)
        self._known[compilation.grammar].remove(compilation)
        if not self._known[compilation.grammar]:
            del self._known[compilation.grammar]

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
                    self.executor = LLExecutor(self.threads)
        if isinstance(self._vocabulary, str):
            raise RequestError(self._vocabulary)
        return self._vocabulary

    def _compile(self, grammar: str) -> Compiled:
        from llguidance import LLMatcher, LLParserLimits

        vocabulary = self._load()
        start = time.thread_time()
        limits = LLParserLimits(verbose_errors=False)  # Verbose ones quote the output.
        matcher = LLMatcher(vocabulary, grammar, log_level=0, limits=limits)
        mask = matcher.compute_bitmask()  # Some faults show only here, and the first is dearest.
        if matcher.is_error():
            raise RequestError(failure(matcher))
        probe, token = matcher.deep_copy(), int.from_bytes(mask, "little").bit_length() - 1
        reversible = probe.consume_token(token) and probe.rollback(1)
        return Compiled(matcher, time.thread_time() - start, reversible)


def failure(matcher: "LLMatcher") -> str:
    return f"The grammar cannot be enforced: {matcher.get_error().strip()[:400]}"


def _mask_threads() -> int:
    """The other cores are for the loop and the front end."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(32, max(1, (cores or 1) * 4 // 5))
