"""A Transformers model as it is, with a cache of its own for each request."""

import inspect
import logging
import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fleetwing.core.request import Request
from fleetwing.layers.batch import Batch
from fleetwing.layers.weights import Weights
from fleetwing.models.hf.encoder import ImageEncoder
from fleetwing.models.hf.skeleton import HfModel, set_attention, text_configs
from fleetwing.models.model import Model
from fleetwing.models.vision.encodings import any_length, refusal

log = logging.getLogger(__name__)
CACHE_NAMES = ("past_key_values", "cache_params", "state", "cache")
TRIAL = [3, 9, 4, 7, 5, 8]


@dataclass
class Row:
    request: Request
    tokens: list[int]
    cache: Any = None
    shift: int = 0  # Of later positions, after images with 3-D ones.
    logits: Tensor | None = field(default=None, repr=False)  # Of the last tokens computed.


class Fallback(Model):
    """Calls the model as `generate` does: the whole prompt, then a token at a time.

    Its hidden states are the logits themselves.
    """

    impl = "fallback"
    capturable = False

    def __init__(
        self, model: HfModel, weights: Weights, max_length: int, steady_length: int | None
    ) -> None:
        super().__init__()
        self.model, self.max_length, self.steady_length = model, max_length, steady_length
        self.dtype, self.device, self.weight_bytes = weights.dtype, weights.device, weights.nbytes
        self.cache_specs = []
        self._rounding = 1e-3 if self.dtype == torch.float32 else 0.1
        self._keywords = inspect.signature(model.forward).parameters
        self._cache_name = next((name for name in CACHE_NAMES if name in self._keywords), None)
        self._told_positions = True
        self._rows: dict[int, Row] = {}
        self.encoder = ImageEncoder.of(model, self.dtype, self.device)
        self.accepts_images = self.encoder is not None
        self._choose_attention()
        if self._cache_name:
            self._choose_decoding()
        if self._cache_name is None:
            log.warning(
                "The model has no cache that requests can keep apart: each token reruns all."
            )
        self.vocab_size = self.hidden_size = self._follow([[3, 4]], 2)[0].shape[1]

    def admit(self, row: int, request: Request) -> None:
        self._rows[row] = Row(request, list(request.prompt))
        if request.images:
            try:
                self._restart(self._rows[row])
            except Exception as error:
                del self._rows[row]
                raise refusal(error) from error

    def release(self, row: int) -> None:
        self._rows.pop(row, None)

    def weights_changed(self) -> None:
        if self.encoder:
            self.encoder.recent.clear()

    def forward(self, batch: Batch) -> Tensor:
        layout, ids = batch.layout, batch.ids.tolist()
        assert layout is not None
        kept = range(len(ids)) if batch.keep is None else batch.keep.tolist()
        places = {token: place for place, token in reversed(list(enumerate(kept)))}
        # A row that fails keeps its NaN, which fails its request alone.
        out = torch.full(
            (len(kept), self.vocab_size), torch.nan, dtype=self.dtype, device=self.device
        )
        columns = (layout.rows, layout.starts, layout.counts, layout.offsets)
        for number, start, count, offset in zip(*(c.tolist() for c in columns), strict=True):
            if (row := self._rows.get(number)) is None:
                continue
            try:
                self._advance(row, start, ids[offset : offset + count])
            except Exception:
                log.exception(f"The model failed on request {row.request.id}.")
                del self._rows[number]
                continue
            assert row.logits is not None
            first = len(row.tokens) - len(row.logits)
            for position in range(max(start, first), start + count):
                if (place := places.get(offset + position - start)) is not None:
                    out[place] = row.logits[position - first]
        return out

    def logits(self, hidden: Tensor, out: Tensor) -> None:
        out.copy_(hidden)

    def _advance(self, row: Row, start: int, ids: list[int]) -> None:
        if row.logits is None:
            self._restart(row)
        for token in ids[len(row.tokens) - start :]:
            row.tokens.append(token)
            if row.cache is None or len(row.tokens) - 1 == self.steady_length:
                self._restart(row)
            elif not self._told_positions:
                self._call(row, [token], 1)
            else:
                position = len(row.tokens) - 1 + row.shift
                positions = torch.tensor([[position]], device=self.device)
                self._call(row, [token], 1, **self._accepted(position_ids=positions))

    def _restart(self, row: Row) -> None:
        """Compute all of its tokens, on a new cache."""
        request, row.cache = row.request, None
        scored = request.prompt_logprobs is not None and row.logits is None
        keep, base = len(row.tokens) if scored else 1, self.model.base_model
        if not (self.encoder and request.images):
            if hasattr(base, "rope_deltas"):
                base.rope_deltas = None
            return self._call(row, row.tokens, keep)
        inputs, added = self.encoder.inputs(request), len(row.tokens) - len(request.prompt)
        for name in [name for name in inputs if name.endswith("token_type_ids")]:
            inputs[name] = torch.nn.functional.pad(inputs[name], (0, added))
        self._call(row, row.tokens, keep, **inputs)
        self.encoder.confirm()
        if (deltas := getattr(base, "rope_deltas", None)) is not None:
            row.shift = int(deltas)

    def _call(self, row: Row, ids: list[int], keep: int, **inputs: Any) -> None:
        name = self._cache_name
        if name and row.cache is not None:
            inputs[name] = row.cache
        inputs |= self._accepted(use_cache=name is not None, logits_to_keep=keep)
        with any_length():
            output = self.model(input_ids=torch.tensor([ids], device=self.device), **inputs)
        row.cache = getattr(output, name, None) if name else None
        row.logits = output.logits[0, -keep:].clone()

    def _accepted(self, **inputs: Any) -> dict[str, Any]:
        return {name: value for name, value in inputs.items() if name in self._keywords}

    def _follow(self, sequences: list[list[int]], prompt: int) -> list[Tensor]:
        """The last logits of sequences of one length, decoded by turns from `prompt` tokens on."""
        rows = [Row(Request(0, ids[:prompt], 1), ids[:prompt]) for ids in sequences]
        for position in range(prompt - 1, len(sequences[0])):
            for row, ids in zip(rows, sequences, strict=True):
                self._advance(row, position, [ids[position]])
        return [row.logits.float() for row in rows if row.logits is not None]

    def _choose_attention(self) -> None:
        """Eager attention defines the model. SDPA needs far less memory, if it does the same."""
        configs = text_configs(self.model)
        if any(config._attn_implementation != "sdpa" for config in configs):
            return
        (fast,) = self._follow([TRIAL], len(TRIAL))
        set_attention(configs, "eager")
        (defined,) = self._follow([TRIAL], len(TRIAL))
        capped = any(getattr(config, "attn_logit_softcapping", None) for config in configs)
        if not capped and _distance(fast, defined) <= self._rounding:
            set_attention(configs, "sdpa")

    def _choose_decoding(self) -> None:
        """Some models must be told a token's position, and some count in their own way."""
        (whole,) = self._follow([TRIAL], len(TRIAL))
        errors = {}
        for told in (True,) if hasattr(self.model.base_model, "rope_deltas") else (True, False):
            self._told_positions = told
            errors[told] = self._cache_error(whole)
        self._told_positions = min(errors, key=errors.__getitem__)
        if errors[self._told_positions] > self._rounding:
            self._cache_name = None

    def _cache_error(self, whole: Tensor) -> float:
        """How far a cache is from recomputing; infinite if it lacks part of its request's state."""
        try:
            (alone,) = self._follow([TRIAL], 4)
            by_turns, _ = self._follow([TRIAL, TRIAL[::-1]], 4)
        except Exception:
            log.debug("The model fails on its own cache.", exc_info=True)
            return math.inf
        return (
            math.inf
            if _distance(by_turns, alone) > self._rounding / 10
            else _distance(alone, whole)
        )


def _distance(got: Tensor, wanted: Tensor) -> float:
    return float((got - wanted).square().mean().sqrt() / wanted.std())
