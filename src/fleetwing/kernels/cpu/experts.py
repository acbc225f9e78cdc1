"""Mixtures of experts: tokens are sorted by expert, and go through the linear's kernels."""

import torch
from torch import Tensor

from fleetwing.kernels.cpu.launcher import FLOATS, Launcher, contiguous, indices
from fleetwing.kernels.cpu.linear import Sorted, block_rows, product
from fleetwing.kernels.cpu.packing import Packed, pack
from fleetwing.ops.norm import Norm
from fleetwing.ops.op import REFERENCES
from fleetwing.ops.quantized import Rows, dense


def route(cpu: Launcher, logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    tokens, count = logits.shape
    if logits.dtype not in FLOATS or top_k > count:
        return REFERENCES["route"](logits, top_k, renormalize)
    ids, weights = (cpu.empty(dtype, tokens, top_k) for dtype in (torch.int32, torch.float32))
    cpu.launch(
        ("experts.route", FLOATS[logits.dtype]), tokens, top_k * logits.nbytes,
        logits.contiguous(), cpu.empty(torch.float32, tokens, count), ids, weights,
        count, top_k, renormalize,
    )  # fmt: skip
    return ids, weights


def experts(
    cpu: Launcher,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Packed | Rows,
    down: Packed | Rows,
    activation: str,
    *,
    norm: Norm | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    if not isinstance(gate_up, Packed) and not isinstance(down, Packed):
        return REFERENCES["experts"](
            x, ids, weights, gate_up, down, activation, norm=norm, residual=residual
        )
    gate_up, down = _packed(cpu, gate_up), _packed(cpu, down)
    (tokens, top_k), (count, hidden, _), tile = ids.shape, down.shape, cpu.isa.rows
    choices = tokens * top_k
    # However the tokens are routed, there are no more rows and blocks than these.
    used, block = min(count, choices), block_rows(cpu, gate_up, tokens)
    rows = (used + (choices - used) // tile) * tile
    most_blocks = used + (choices - used) // block

    places, sources = cpu.empty(torch.int32, choices), cpu.empty(torch.int32, 2, rows)
    blocks = cpu.empty(torch.int32, most_blocks, 3)
    cpu.launch(
        ("experts.sort",), 1, 0,
        indices(ids), cpu.empty(torch.int32, count), places, sources, blocks,
        choices, top_k, count, rows, block, most_blocks,
    )  # fmt: skip
    inner = product(cpu, x, gate_up, None, norm, activation, order=Sorted(sources[0], blocks))
    results = cpu.empty(torch.float32, rows, hidden)
    product(cpu, inner, down, None, None, None, out=results, order=Sorted(sources[1], blocks))

    out = cpu.empty(x.dtype, tokens, hidden)
    cpu.launch(
        ("experts.combine", FLOATS[x.dtype]), tokens, 4 * choices * hidden,
        results, places, weights.float().contiguous(),
        contiguous(None if residual is None else residual.to(x.dtype)), out, top_k, hidden,
    )  # fmt: skip
    return out


def _packed(cpu: Launcher, stack: Packed | Rows) -> Packed:
    """The reference cannot read a packed stack, so its partner is widened for the one call."""
    packed = stack if isinstance(stack, Packed) else pack(cpu, dense(stack))
    assert isinstance(packed, Packed)
    return packed
