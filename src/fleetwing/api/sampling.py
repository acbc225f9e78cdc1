"""Resolves a caller's sampling parameters against one model, into what the engine may trust."""

import hashlib
import random
from collections.abc import Iterable, Set

from fleetwing.core.errors import ModelError, RequestError
from fleetwing.core.params import SamplingParams
from fleetwing.core.request import Sampling

_NEUTRAL = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
_COLDEST = 1e-5  # Dividing by less overflows, and changes no draw.
_BAN = -1e4


class SamplingRules:
    def __init__(
        self, defaults: dict, end_ids: Set[int], vocab_size: int, seeds: random.Random
    ) -> None:
        try:
            SamplingParams(**defaults)
        except RequestError as error:
            raise ModelError(f"In generation_config.json, {error}") from None
        self._defaults = _NEUTRAL | defaults
        self._vocab_size = vocab_size
        self._end_ids = frozenset(token for token in end_ids if 0 <= token < vocab_size)
        self._seeds = seeds

    def sampling(self, params: SamplingParams, index: int, banned: Set[int]) -> Sampling:
        """For a prompt's `index`-th choice."""
        chosen = {
            name: default if (value := getattr(params, name)) is None else value
            for name, default in self._defaults.items()
        }
        bias = dict(params.logit_bias or {})
        self._check_ids(bias, "logit_bias")
        bias |= {token: _BAN for token in banned if token < self._vocab_size}
        temperature, top_k, top_p = chosen["temperature"], int(chosen["top_k"]), chosen["top_p"]
        greedy = temperature < _COLDEST or top_k == 1 or top_p < 1e-30
        return Sampling(
            temperature=0.0 if greedy else float(temperature),
            top_k=top_k if not greedy and 0 < top_k < self._vocab_size else 0,
            top_p=1.0 if greedy else float(top_p),
            min_p=0.0 if greedy else float(chosen["min_p"]),
            seed=self._seed(params.seed, index),
            repetition_penalty=float(chosen["repetition_penalty"]),
            frequency_penalty=params.frequency_penalty or 0.0,
            presence_penalty=params.presence_penalty or 0.0,
            logit_bias=bias,
        )

    def stop_ids(self, params: SamplingParams) -> frozenset[int]:
        stops = frozenset() if params.ignore_eos else self._end_ids
        if params.stop_token_ids:
            self._check_ids(params.stop_token_ids, "stop_token_ids")
            stops = stops.union(params.stop_token_ids)
        if params.min_tokens and len(stops) == self._vocab_size:
            raise RequestError(
                "Every token is a stop token, so min_tokens cannot be reached.", field="min_tokens"
            )
        return stops

    def logprobs(self, count: int | None, field: str) -> int | None:
        if count is not None and count > self._vocab_size:
            raise RequestError(
                f"{field} is {count:,}, but the model has {self._vocab_size:,} tokens.", field=field
            )
        return self._vocab_size if count == -1 else count

    def _seed(self, seed: int | None, index: int) -> int:
        if seed is None:
            return self._seeds.getrandbits(63)
        if index == 0 and 0 <= seed < 2**63:
            return seed
        # Not seed + index: the choices of neighbouring seeds would repeat each other.
        return int.from_bytes(hashlib.sha256(b"%d/%d" % (seed, index)).digest()[:8]) >> 1

    def _check_ids(self, ids: Iterable[int], field: str) -> None:
        if (highest := max(ids, default=0)) >= self._vocab_size:
            raise RequestError(
                f"{field} names token {highest}, but ids run from 0 to {self._vocab_size - 1}.",
                field=field,
            )
