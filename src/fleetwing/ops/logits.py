"""Changing and reading logits, which are [rows, vocabulary] in float32."""

import torch
from torch import Tensor

from fleetwing.ops.op import op


@op
def add_bias(logits: Tensor, index: Tensor, token_ids: Tensor, values: Tensor) -> None:
    """logits[index[i], token_ids[i]] += values[i]. A place may come twice."""
    logits.index_put_((index, token_ids), values, accumulate=True)


@op
def penalize(logits: Tensor, tokens: Tensor, entries: Tensor, strengths: Tensor) -> None:
    """Apply the three penalties, in place.

    A row of `entries` is (row of logits, row of tokens, prompt length, length), and a row of
    `strengths` is (repetition, frequency, presence). `tokens` is as wide as the longest length.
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
def apply_masks(logits: Tensor, index: Tensor, masks: Tensor) -> None:
    """Rule out, in logits[index[i]], each token whose bit in masks[i] (int32 words) is clear."""
    shifts = torch.arange(32, device=masks.device, dtype=torch.int32)
    allowed = (masks[:, :, None] >> shifts & 1).flatten(1)[:, : logits.shape[1]]
    logits[index] = logits[index].masked_fill(allowed == 0, -torch.inf)


@op
def logprobs(logits: Tensor, token_ids: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Each row's [own logprob, the `count` best logprobs] and [own rank, the best ids]."""
    rows = logits.log_softmax(-1)
    own = rows.gather(1, token_ids.long()[:, None])
    best = rows.topk(count)
    ranks = (rows > own).sum(1, keepdim=True, dtype=torch.int32) + 1
    return torch.cat([own, best.values], 1), torch.cat([ranks, best.indices.int()], 1)
