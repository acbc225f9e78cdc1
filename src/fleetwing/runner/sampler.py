"""Samples tokens in one captured call, after applying any biases, penalties, bans and masks."""

from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from fleetwing.core.output import TokenLogprobs
from fleetwing.core.request import Request
from fleetwing.core.step import FAULT, RULED_OUT, Masks, StepPlan
from fleetwing.ops.logits import (
    add_bias,
    apply_masks,
    ban_sequences,
    log_softmax,
    logprobs,
    penalize,
)
from fleetwing.ops.sampling import sample
from fleetwing.platforms import Platform
from fleetwing.runner.bans import BanTensors
from fleetwing.runner.inputs import StepInputs
from fleetwing.runner.processed_logits import apply_sampling
from fleetwing.runner.request_table import RequestTable

CHUNK_ROWS = 64  # Rows whose penalties or logprobs are computed at once, to bound their memory.
ENDLESS = 2**31 - 1
T = TypeVar("T")


def scratch_bytes(vocab: int, length: int, rows: int) -> int:
    """The peak memory of penalties and logprobs, beside the logits themselves."""
    return 4 * (CHUNK_ROWS * (8 * vocab + 6 * length) + rows * vocab)


class Sampler:
    """Owns the buffers `logits`, [entries, vocabulary] in float32, and `sampled_tokens`."""

    def __init__(
        self, platform: Platform, table: RequestTable, inputs: StepInputs, vocab: int
    ) -> None:
        self._platform, self._table, self._inputs = platform, table, inputs
        rows = inputs.max_entries
        self.logits = torch.zeros(max(rows, CHUNK_ROWS), vocab, device=platform.device)
        self.sampled_tokens = torch.zeros(rows, dtype=torch.int32, device=platform.device)

    def draw(self, count: int) -> None:
        """Sample from the first `count` rows of logits, into the request table too. Capturable."""
        rows, positions = self._inputs.sample_rows[:count], self._inputs.sample_positions[:count]
        table = self._table
        sample(
            self.logits[:count],
            rows,
            positions,
            table.settings,
            table.tokens,
            self.sampled_tokens[:count],
        )

    def run(
        self, plan: StepPlan, masks: Masks | None, draw: Callable[[], None]
    ) -> Callable[[], tuple[list[int], dict[int, TokenLogprobs]]]:
        """Process the logits, call `draw`, and start the download.

        The returned function waits for the tokens, and for the logprobs by entry.
        """
        if not (masks or self._table.processed_rows):
            draw()
            tokens = self._platform.download(self.sampled_tokens[: len(plan.sampled)])
            return lambda: (tokens().tolist(), {})
        requests = [self._table.requests[plan.rows[entry]] for entry in plan.sampled]
        reported = [i for i, request in enumerate(requests) if request.logprobs is not None]
        if reported:
            index = self._upload(reported, np.int32)
            processed = requests[reported[0]].sampling.processed_logprobs  # An engine has one mode.
            if not processed:
                scored = self.logits[index]
        # Bans and a grammar may leave no token between them, which is no fault of the model's.
        finite = None
        if self._table.bans and (masks or any(b.allows_few for b in self._table.bans.values())):
            finite = self.logits[: len(requests)].amax(-1).isfinite()
        self._bias_and_penalize(plan, requests)
        if self._table.bans:
            self._ban(plan, requests)
        if masks:
            self.mask(masks)
        if reported and processed:
            scored = self.logits[index]
        draw()
        drawn = self.sampled_tokens[: len(requests)]
        if finite is not None:
            drawn = drawn.masked_fill(finite & (drawn == FAULT), RULED_OUT)
        tokens = self._platform.download(drawn)
        if not reported:
            return lambda: (tokens().tolist(), {})
        counts = [requests[i].logprobs or 0 for i in reported]
        token_ids = self.sampled_tokens[index].clamp(min=0)
        if processed:
            settings = _chunks([requests[i].sampling for i in reported])
            chunks = zip(
                scored.split(CHUNK_ROWS), settings, token_ids.split(CHUNK_ROWS), strict=True
            )
            for chunk in chunks:
                apply_sampling(self._platform, *chunk)
        wait = self.compute_logprobs(scored, token_ids, counts)
        if any(labels := [requests[i].logprob_token_ids for i in reported]):
            wait = self._with_labels(scored, labels, wait)
        entries = [plan.sampled[i] for i in reported]
        return lambda: (tokens().tolist(), dict(zip(entries, wait(), strict=True)))

    def mask(self, masks: Masks) -> None:
        apply_masks(
            self.logits,
            self._upload(masks.indices, np.int32),
            self._platform.upload(masks.bitmasks),
        )

    def compute_logprobs(
        self, logits: Tensor, token_ids: Tensor, counts: list[int]
    ) -> Callable[[], list[TokenLogprobs]]:
        """Queue the logprob of each of `token_ids`, with its row's `counts[i]` top logprobs."""
        parts = [
            [self._platform.download(t) for t in logprobs(rows, ids, max(counts))]
            for rows, ids in zip(logits.split(CHUNK_ROWS), token_ids.split(CHUNK_ROWS), strict=True)
        ]

        def collect() -> list[TokenLogprobs]:
            values, ids = ([row for part in parts for row in part[i]().tolist()] for i in (0, 1))
            return [
                TokenLogprobs(v[0], i[0], i[1 : count + 1], v[1 : count + 1])
                for v, i, count in zip(values, ids, counts, strict=True)
            ]

        return collect

    def _with_labels(
        self,
        logits: Tensor,
        labels: list[tuple[int, ...]],
        wait: Callable[[], list[TokenLogprobs]],
    ) -> Callable[[], list[TokenLogprobs]]:
        """Make `wait` report each row's `labels`, where it has any, as its alternatives."""
        index, parts = [i for i, ids in enumerate(labels) if ids], []
        for chunk in _chunks(index):
            width = max(len(labels[i]) for i in chunk)
            ids = [labels[i] + (0,) * (width - len(labels[i])) for i in chunk]
            rows = log_softmax(logits[self._upload(chunk, np.int32)])
            values = rows.gather(1, self._upload(ids, np.int64))  # [rows, width]
            ranks = torch.stack([(rows > own[:, None]).sum(1) + 1 for own in values.T], 1)
            parts.append((self._platform.download(values), self._platform.download(ranks)))

        def collect() -> list[TokenLogprobs]:
            entries = wait()
            values, ranks = ([row for part in parts for row in part[i]().tolist()] for i in (0, 1))
            for i, v, r in zip(index, values, ranks, strict=True):
                own, ids = entries[i], list(labels[i])
                entries[i] = TokenLogprobs(own.logprob, own.rank, ids, v[: len(ids)], r[: len(ids)])
            return entries

        return collect

    def _bias_and_penalize(self, plan: StepPlan, requests: list[Request]) -> None:
        biases: list[tuple[int, int, float, int]] = []  # Each with the length at which it ends.
        penalties = []
        for i, (entry, request) in enumerate(zip(plan.sampled, requests, strict=True)):
            sampling, prompt = request.sampling, len(request.prompt)
            length = plan.num_computed_tokens[entry] + plan.query_lens[entry]
            if sampling.logit_bias:
                biases += [(i, token, bias, ENDLESS) for token, bias in sampling.logit_bias.items()]
            if length - prompt < request.min_tokens:
                biases += [
                    (i, token, -np.inf, prompt + request.min_tokens) for token in request.stop_ids
                ]
            strength = (
                sampling.repetition_penalty,
                sampling.frequency_penalty,
                sampling.presence_penalty,
            )
            if strength != (1, 0, 0):
                penalties.append(((i, plan.rows[entry], prompt, length), strength))
        if biases:
            index, tokens, values, ends = zip(*biases, strict=True)
            places = self._upload([index, tokens], np.int32)
            added = self._upload(values, np.float32)
            if plan.unverified:
                lengths = self._inputs.next_positions[places[0]]
                added.masked_fill_(lengths >= self._upload(ends, np.int32), 0)
            add_bias(self.logits, places[0], places[1], added)
        for chunk in _chunks(penalties):
            entries, strengths = zip(*chunk, strict=True)
            longest = max(entry[3] for entry in entries) + plan.outcomes - 1
            penalize(
                self.logits,
                self._table.tokens[:, :longest],
                self._upload_entries(entries, plan),
                self._upload(strengths, np.float32),
            )

    def _ban(self, plan: StepPlan, requests: list[Request]) -> None:
        """Banned sequences are matched on the device, so the host never waits for a token."""
        groups: dict[BanTensors, list[tuple[int, int, int]]] = {}
        for i, entry in enumerate(plan.sampled):
            if bans := self._table.bans.get(row := plan.rows[entry]):
                length = plan.num_computed_tokens[entry] + plan.query_lens[entry]
                groups.setdefault(bans, []).append((i, row, length))
        for bans, entries in groups.items():
            if bans.mask is not None:
                self._mask_rows([i for i, _, _ in entries], bans.mask)
            if bans.first_mask is not None:
                firsts = [i for i, _, length in entries if length == len(requests[i].prompt)]
                self._mask_rows(firsts, bans.first_mask)
            if bans.sequences is not None:
                for chunk in _chunks(entries):
                    places = self._upload_entries(chunk, plan)
                    ban_sequences(self.logits, self._table.tokens, places, bans.sequences)

    def _mask_rows(self, index: list[int], mask: Tensor) -> None:
        if index:
            apply_masks(self.logits, self._upload(index, np.int32), mask.repeat(len(index), 1))

    def _upload_entries(self, entries: object, plan: StepPlan) -> Tensor:
        """Each begins with its row of logits, and ends with a length that drafts may add to."""
        uploaded = self._upload(entries, np.int32)
        if plan.unverified:
            uploaded[:, -1] = self._inputs.next_positions[uploaded[:, 0]]
        return uploaded

    def _upload(self, values: object, dtype: type) -> Tensor:
        return self._platform.upload(np.array(values, dtype))


def _chunks(items: list[T]) -> Iterator[list[T]]:
    return (items[i : i + CHUNK_ROWS] for i in range(0, len(items), CHUNK_ROWS))
