"""Mixtures of experts."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fleetwing.ops.activation import gated
from fleetwing.ops.norm import Norm, rms_norm
from fleetwing.ops.op import op
from fleetwing.ops.quantized import Rows, dense


@op
def route(logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    """[tokens, experts] -> each token's best experts (int32) and their float32 probabilities."""
    weights, ids = logits.float().softmax(-1).topk(top_k)
    if renormalize:
        weights = weights / weights.sum(-1, keepdim=True)
    return ids.int(), weights


@op
def experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Rows,
    down: Rows,
    activation: str,
    *,
    norm: Norm | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """residual + the weighted sum of each token's experts, applied to norm(x).

    `gate_up` is [experts, 2 * width, hidden] and `down` is [experts, hidden, width].
    The result may overwrite `residual`.
    """
    total = torch.zeros_like(x, dtype=torch.float32)
    if norm is not None:
        x = rms_norm(x, norm)
    for expert in ids.unique().tolist():
        tokens, choice = torch.where(ids == expert)
        inner = gated(F.linear(x[tokens], dense(gate_up[expert])), activation)
        y = F.linear(inner, dense(down[expert]))
        total.index_add_(0, tokens, y * weights[tokens, choice, None].float())
    return (total if residual is None else total + residual).to(x.dtype)
