"""Mixtures of experts: tokens are sorted by expert, and go through the linear's kernels."""

import torch
from torch import Tensor

from fleetwing.kernels.cpu.launcher import FLOATS, Launcher, contiguous, indices, same_float
from fleetwing.kernels.cpu.linear import Sorted, block_rows, product
from fleetwing.kernels.cpu.packing import Packed, pack
from fleetwing.ops.norm import Norm
from fleetwing.ops.op import REFERENCES
from fleetwing.ops.quantized import Rows, dense


def route(cpu: Launcher, logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    if logits.dtype not in FLOATS or top_k > logits.shape[1]:
        return REFERENCES["route"](logits, top_k, renormalize)
    return route_and_weigh(cpu, logits, logits.shape[1], top_k, renormalize, None, False)


def route_and_weigh(
    cpu: Launcher,
    logits: Tensor,
    count: int,
    top_k: int,
    renormalize: bool,
    scales: Tensor | None,
    shared: bool,
) -> tuple[Tensor, Tensor]:
    if not same_float(logits, scales) or top_k > count:
        return REFERENCES["route_and_weigh"](logits, count, top_k, renormalize, scales, shared)
    (tokens, stride), choices = logits.shape, top_k + shared
    ids, weights = (cpu.empty(dtype, tokens, choices) for dtype in (torch.int32, torch.float32))
    cpu.launch(
        ("experts.route", FLOATS[logits.dtype]), tokens, top_k * logits.nbytes,
        logits.contiguous(), contiguous(scales), cpu.empty(torch.float32, tokens, count),
        ids, weights, stride, count, top_k, renormalize, shared,
    )  # fmt: skip
    return ids, weights


def add_gated(cpu: Launcher, x: Tensor, y: Tensor, gates: Tensor) -> Tensor:
    if not same_float(x, y, gates):
        return REFERENCES["add_gated"](x, y, gates)
    out = cpu.empty(x.dtype, *x.shape)
    cpu.launch(
        ("experts.add_gated", FLOATS[x.dtype]), x.shape[0], 3 * x.nbytes,
        x.contiguous(), y.contiguous(), gates, out, gates.stride(0), x.shape[1],
    )  # fmt: skip
    return out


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
    return _mix(cpu, x, ids, weights, gate_up, down, (None, None), activation, norm, residual)


def clamped_experts(
    cpu: Launcher,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Packed | Rows,
    down: Packed | Rows,
    gate_up_bias: Tensor,
    down_bias: Tensor | None,
    *,
    norm: Norm | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    biases = gate_up_bias, down_bias
    if not isinstance(gate_up, Packed) and not isinstance(down, Packed):
        return REFERENCES["clamped_experts"](
            x, ids, weights, gate_up, down, *biases, norm=norm, residual=residual
        )
    return _mix(cpu, x, ids, weights, gate_up, down, biases, "clamped", norm, residual)


def _mix(
    cpu: Launcher,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Packed | Rows,
    down: Packed | Rows,
    biases: tuple[Tensor | None, Tensor | None],
    activation: str,
    norm: Norm | None,
    residual: Tensor | None,
) -> Tensor:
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
    inner = product(cpu, x, gate_up, biases[0], norm, activation, order=Sorted(sources[0], blocks))
    results = cpu.empty(torch.float32, rows, hidden)
    product(cpu, inner, down, biases[1], None, None, out=results, order=Sorted(sources[1], blocks))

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
