"""Where drafts come from. A wrong one costs time, and changes nothing."""

from array import array
from typing import Protocol
from weakref import WeakKeyDictionary

import numpy as np

from fleetwing.core.step import UNKNOWN
from fleetwing.scheduler.sequence import Sequence


class Drafter(Protocol):
    def propose(self, seq: Sequence, count: int) -> list[int]:
        """Up to `count` guesses at what follows the sequence's prompt and output."""


class NgramDrafter:
    """Finds the last few tokens earlier in the sequence, and guesses what followed them there."""

    def __init__(self, shortest: int, longest: int) -> None:
        self._shortest, self._longest = shortest, longest
        self._tokens: WeakKeyDictionary[Sequence, array[int]] = WeakKeyDictionary()

    def propose(self, seq: Sequence, count: int) -> list[int]:
        if (known := self._tokens.get(seq)) is None:
            known = self._tokens[seq] = array("i", seq.prompt.tobytes())
        known.extend(seq.output[len(known) - len(seq.prompt) :])
        tokens = np.frombuffer(known, np.int32)
        ends, matched = np.flatnonzero(tokens[:-1] == tokens[-1]), 1
        while len(ends) and matched < self._longest:
            longer = ends[ends >= matched]
            longer = longer[tokens[longer - matched] == tokens[-1 - matched]]
            if not len(longer):
                break
            ends, matched = longer, matched + 1
        if not len(ends) or matched < self._shortest:
            return []
        # If the latest match runs into the end, the text is repeating itself.
        following = tokens[ends[-1] + 1 :][:count].tolist()
        return (following * count)[:count]


class ModelDrafter:
    """A draft model or a prediction head. The runner fills in its tokens, on the device."""

    def propose(self, seq: Sequence, count: int) -> list[int]:
        return [UNKNOWN] * count
