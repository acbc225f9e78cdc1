"""Logits processors and logprobs. Logits are [rows, vocabulary] in float32."""

import torch
from torch import Tensor

from fleetwing.ops.op import op

PADDING = -1  # Fills the start of a banned sequence that is shorter than the longest.


@op
def add_bias(logits: Tensor, index: Tensor, token_ids: Tensor, values: Tensor) -> None:
    """logits[index[i], token_ids[i]] += values[i]. Repeated (row, token) pairs accumulate."""
    logits.index_put_((index, token_ids), values, accumulate=True)


@op
def spread_logits(reduced: Tensor, token_ids: Tensor, logits: Tensor) -> None:
    """logits[:, token_ids] = reduced, and -inf elsewhere. `token_ids` are distinct, in int64."""
    logits.fill_(-torch.inf).index_copy_(1, token_ids, reduced)


@op
def penalize(logits: Tensor, tokens: Tensor, entries: Tensor, strengths: Tensor) -> None:
    """Apply the repetition, frequency and presence penalties, in place.

    `tokens` is the table of token ids, [requests, at least the longest length]. `entries` is
    [n, 4]: (row of logits, row of tokens, prompt length, length). `strengths` is [n, 3]:
    (repetition, frequency, presence). Only the repetition penalty counts the prompt.
    """
    index, rows, prompt_lengths, lengths = entries.long().unbind(1)
    repetition, frequency, presence = strengths[:, :, None].unbind(1)
    size = logits.shape[1]
    positions = torch.arange(tokens.shape[1], device=tokens.device)
    history = torch.where(positions < lengths[:, None], tokens[rows], size).long()
    generated = (positions >= prompt_lengths[:, None]).float()
    zeros = logits.new_zeros(len(rows), size + 1)
    seen = zeros.scatter(1, history, 1.0)[:, :size] > 0
    counts = zeros.scatter_add_(1, history, generated)[:, :size]
    x = logits[index]
    x = torch.where(seen, torch.where(x > 0, x / repetition, x * repetition), x)
    logits[index] = x - frequency * counts - presence * (counts > 0)


@op
def ban_sequences(logits: Tensor, tokens: Tensor, entries: Tensor, sequences: Tensor) -> None:
    """Set a banned sequence's last token to -inf, where a request ends with the rest of it.

    `entries` is [n, 3]: (row of logits, row of tokens, length). `sequences` is [count, width], with
    PADDING on the left. As in Transformers, a match cannot begin at position 0.
    """
    index, rows, lengths = entries.long()[:, :, None].unbind(1)
    prefixes, banned = sequences[:, :-1], sequences[:, -1].long()
    positions = lengths + torch.arange(-prefixes.shape[1], 0, device=tokens.device)
    recent = tokens[rows, positions.clamp(min=0)].masked_fill(positions < 1, PADDING)
    matched = ((prefixes == recent[:, None]) | (prefixes == PADDING)).all(-1)  # [entries, count]
    bias = logits.new_zeros(matched.shape).masked_fill(matched, -torch.inf)
    logits.index_put_((index, banned), bias, accumulate=True)


@op
def apply_masks(logits: Tensor, index: Tensor, masks: Tensor) -> None:
    """Apply grammar bitmasks: in logits[index[i]], a token whose bit in masks[i] is 0 gets -inf.

    `masks` is [n, ceil(vocabulary / 32)] in int32, with the lowest bit first.
    """
    shifts = torch.arange(32, device=masks.device, dtype=torch.int32)
    allowed = (masks[:, :, None] >> shifts & 1).flatten(1)[:, : logits.shape[1]]
    logits[index] = logits[index].masked_fill(allowed == 0, -torch.inf)


@op
def log_softmax(logits: Tensor) -> Tensor:
    """Each row's logprobs."""
    return logits.log_softmax(-1)


@op
def logprobs(logits: Tensor, token_ids: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The logprobs of `token_ids`, [rows], and of each row's `count` likeliest tokens.

    Returns two [rows, 1 + count] tensors: the given token's logprob followed by the top logprobs,
    and, in int32, its rank (from 1) followed by the top ids.
    """
    rows = log_softmax(logits)
    return _reported(rows, token_ids, rows.topk(count).indices)


def ordered_logprobs(logits: Tensor, token_ids: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`logprobs`, with the lower id first among equals. `topk` would order them by `count`."""
    rows, best = log_softmax(logits), token_ids.new_empty(len(logits), 0, dtype=torch.int64)
    if count:  # No logprob is positive, and the bits of a magnitude rise with it.
        keys = rows.abs().view(torch.int32).long().bitwise_left_shift_(32)
        keys |= torch.arange(rows.shape[1], device=rows.device)
        best = keys.topk(count, largest=False).indices
    return _reported(rows, token_ids, best)


def _reported(rows: Tensor, token_ids: Tensor, best: Tensor) -> tuple[Tensor, Tensor]:
    values = rows.gather(1, torch.cat([token_ids.long()[:, None], best], 1))
    ranks = (rows > values[:, :1]).sum(1, keepdim=True, dtype=torch.int32) + 1
    return values, torch.cat([ranks, best.int()], 1)
