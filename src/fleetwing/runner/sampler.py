"""From logits to tokens. Plain rows need one captured call; the others are edited first."""

from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from fleetwing.core.output import TokenLogprobs
from fleetwing.core.request import Request
from fleetwing.core.step import StepPlan
from fleetwing.ops.logits import add_bias, apply_masks, logprobs, penalize
from fleetwing.ops.sampling import sample
from fleetwing.platforms import Platform
from fleetwing.runner.inputs import StepInputs
from fleetwing.runner.table import RequestTable

CHUNK = 64  # Rows that are penalized or scored at once, which bounds their memory.
Masks = tuple[list[int], np.ndarray]  # Indices into a plan's `sampled`, and a bit mask for each.
T = TypeVar("T")


def scratch_bytes(vocab: int, length: int, rows: int) -> int:
    """The most that editing and scoring hold at once, beside the logits themselves."""
    return 4 * (CHUNK * (8 * vocab + 6 * length) + rows * vocab)


class Sampler:
    def __init__(
        self, platform: Platform, table: RequestTable, inputs: StepInputs, vocab: int
    ) -> None:
        self._platform, self._table, self._inputs = platform, table, inputs
        rows = inputs.max_entries
        self.logits = torch.zeros(max(rows, CHUNK), vocab, device=platform.device)
        self.drawn = torch.zeros(rows, dtype=torch.int32, device=platform.device)

    def draw(self, count: int) -> None:
        rows, positions = self._inputs.sample_rows[:count], self._inputs.sample_positions[:count]
        table = self._table
        sample(
            self.logits[:count], rows, positions, table.settings, table.tokens, self.drawn[:count]
        )

    def run(
        self, plan: StepPlan, masks: Masks | None, draw: Callable[[], None]
    ) -> Callable[[], tuple[list[int], dict[int, TokenLogprobs]]]:
        """Edit, draw and start the download. The function that comes back waits for it."""
        requests = [self._table.requests[plan.rows[entry]] for entry in plan.sampled]
        reported = [i for i, request in enumerate(requests) if request.logprobs is not None]
        if reported:
            index = self._upload(reported, np.int32)
            raw = self.logits[index]
        self._edit(plan, requests)
        if masks:
            self.mask(masks)
        draw()
        tokens = self._platform.download(self.drawn[: len(requests)])
        if not reported:
            return lambda: (tokens().tolist(), {})
        counts = [requests[i].logprobs or 0 for i in reported]
        scores = self.score(raw, self.drawn[index].clamp(min=0), counts)
        entries = [plan.sampled[i] for i in reported]
        return lambda: (tokens().tolist(), dict(zip(entries, scores(), strict=True)))

    def mask(self, masks: Masks) -> None:
        apply_masks(self.logits, self._upload(masks[0], np.int32), self._platform.upload(masks[1]))

    def score(
        self, logits: Tensor, token_ids: Tensor, counts: list[int]
    ) -> Callable[[], list[TokenLogprobs]]:
        """The logprobs of `token_ids`, each with its count of alternatives."""
        parts = [
            [self._platform.download(t) for t in logprobs(rows, ids, max(counts))]
            for rows, ids in zip(logits.split(CHUNK), token_ids.split(CHUNK), strict=True)
        ]

        def collect() -> list[TokenLogprobs]:
            values, ids = ([row for part in parts for row in part[i]().tolist()] for i in (0, 1))
            return [
                TokenLogprobs(v[0], i[0], i[1 : count + 1], v[1 : count + 1])
                for v, i, count in zip(values, ids, counts, strict=True)
            ]

        return collect

    def _edit(self, plan: StepPlan, requests: list[Request]) -> None:
        biases: list[tuple[int, int, float]] = []
        penalties = []
        for i, (entry, request) in enumerate(zip(plan.sampled, requests, strict=True)):
            wanted, prompt = request.sampling, len(request.prompt)
            length = plan.starts[entry] + plan.counts[entry]
            if wanted.logit_bias:
                biases += [(i, token, bias) for token, bias in wanted.logit_bias.items()]
            if length - prompt < request.min_tokens:
                biases += [(i, token, -np.inf) for token in request.stop_ids]
            strength = wanted.repetition_penalty, wanted.frequency_penalty, wanted.presence_penalty
            if strength != (1, 0, 0):
                penalties.append(((i, plan.rows[entry], prompt, length), strength))
        if biases:
            index, tokens, values = zip(*biases, strict=True)
            places = self._upload([index, tokens], np.int32)
            add_bias(self.logits, places[0], places[1], self._upload(values, np.float32))
        for chunk in _chunks(penalties):
            entries, strengths = zip(*chunk, strict=True)
            history = self._table.tokens[:, : max(entry[3] for entry in entries)]
            penalize(
                self.logits,
                history,
                self._upload(entries, np.int32),
                self._upload(strengths, np.float32),
            )

    def _upload(self, values: object, dtype: type) -> Tensor:
        return self._platform.upload(np.array(values, dtype))


def _chunks(items: list[T]) -> Iterator[list[T]]:
    return (items[i : i + CHUNK] for i in range(0, len(items), CHUNK))
