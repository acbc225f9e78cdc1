"""The distribution that `sample` draws from, for --logprobs-mode processed_logprobs."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fleetwing.core.request import Sampling
from fleetwing.platforms import Platform


def apply_sampling(
    platform: Platform, logits: Tensor, settings: Sequence[Sampling], drawn: Tensor
) -> None:
    """Apply each row's temperature, top-k, top-p and min-p in place. The host does not wait.

    A greedy row stays as it is, as in vLLM. The token that was `drawn` is always kept: at the edge
    of top-p, the sampler's kernel may round the other way.
    """
    vocab = logits.shape[1]
    table = [(s.temperature or 1, s.top_p, s.min_p, s.top_k or vocab) for s in settings]
    temperature, top_p, min_p, top_k = platform.upload(np.array(table, np.float32)).T[:, :, None]
    logits.sub_(logits.amax(-1, keepdim=True)).div_(temperature)
    floor = min_p.log()  # [rows, 1]: the least that is kept.
    if any(s.top_k or s.top_p < 1 for s in settings):
        ordered = logits.sort(descending=True).values
        kth = ordered.gather(1, top_k.long().clamp(max=vocab) - 1)
        # In fixed point, since the order of a GPU's cumulative sum depends on the count of rows.
        mass = ordered.masked_fill(ordered < kth, -torch.inf).exp_().mul_(2**42).long().cumsum_(1)
        enough = (top_p * mass[:, -1:].double()).long()
        last = ordered.gather(1, (mass[:, :-1] < enough).sum(1, keepdim=True))
        floor = floor.maximum(torch.where(top_p < 1, last, kth))
    logits.masked_fill_(logits < floor.minimum(logits.gather(1, drawn.long()[:, None])), -torch.inf)
