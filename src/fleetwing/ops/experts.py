"""Mixtures of experts."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from fleetwing.ops.activation import clamped, gated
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
def route_and_weigh(
    logits: Tensor, count: int, top_k: int, renormalize: bool, scales: Tensor | None, shared: bool
) -> tuple[Tensor, Tensor]:
    """`route` by the first `count` logits, with each probability times its expert's scale.

    If `shared`, every token also takes expert `count`, by the sigmoid of that logit.
    """
    ids, weights = route(logits[:, :count].contiguous(), top_k, renormalize)
    if scales is not None:
        weights = weights * scales[ids].float()
    if shared:
        ids = F.pad(ids, (0, 1), value=count)
        weights = torch.cat([weights, logits[:, count, None].float().sigmoid()], dim=1)
    return ids, weights


@op
def add_gated(x: Tensor, y: Tensor, gates: Tensor) -> Tensor:
    """x + sigmoid(gates) * y, with one gate for each token. `gates` may be a matrix's column."""
    return (x.float() + gates[:, None].float().sigmoid() * y.float()).to(x.dtype)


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

    def apply(expert: int, x: Tensor) -> Tensor:
        inner = gated(F.linear(x, dense(gate_up[expert])), activation)
        return F.linear(inner, dense(down[expert]))

    return _mix(apply, x, ids, weights, norm, residual)


@op
def clamped_experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Rows,
    down: Rows,
    gate_up_bias: Tensor,
    down_bias: Tensor | None,
    *,
    norm: Norm | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """As `experts`, for gpt-oss's. Biases are [experts, outputs]. The stacks may be in mxfp4."""

    def apply(expert: int, x: Tensor) -> Tensor:
        inner = clamped(F.linear(x, dense(gate_up[expert]), gate_up_bias[expert]))
        bias = None if down_bias is None else down_bias[expert]
        return F.linear(inner, dense(down[expert]), bias)

    return _mix(apply, x, ids, weights, norm, residual)


def _mix(
    apply: Callable[[int, Tensor], Tensor],
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    norm: Norm | None,
    residual: Tensor | None,
) -> Tensor:
    total = torch.zeros_like(x, dtype=torch.float32)
    if norm is not None:
        x = rms_norm(x, norm)
    for expert in ids.unique().tolist():
        tokens, choice = torch.where(ids == expert)
        y = apply(expert, x[tokens])
        total.index_add_(0, tokens, y * weights[tokens, choice, None].float())
    return (total if residual is None else total + residual).to(x.dtype)
