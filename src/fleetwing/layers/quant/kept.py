"""Matrices that keep the codes which their checkpoint was published with."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fleetwing.layers.mesh import Shard, Span
from fleetwing.ops.linear import linear
from fleetwing.ops.norm import Norm, rms_norm
from fleetwing.ops.quantized import Quantized, Rows


class Coding(NamedTuple):
    format: str
    group: int | None  # None is one scale for each row.
    # Under activation order a group's inputs are scattered. Columns are then kept sorted by group,
    # and this gives each one's input.
    order: Tensor | None = None


Codings = Callable[[str], Coding | None]  # By a tensor's name.


def common_coding(codings: Codings, names: Sequence[str], inputs: int) -> Coding | None:
    """The coding of a matrix that stacks `names`, if they have one and a shard can keep it."""
    found = [codings(name) for name in names]
    first = found[0] if found else None
    if first is None or inputs % (first.group or 1):
        return None
    for other in found:
        if (
            other is None
            or other[:2] != first[:2]
            or (other.order is None) != (first.order is None)
        ):
            return None
        if first.order is None or other.order is None:
            continue
        if len(other.order) != inputs or not torch.equal(other.order, first.order):
            return None
    return first


def product_for(
    quantization: object, names: Sequence[str], weight: Rows, device: torch.device
) -> Callable[..., Tensor]:
    """The `linear` op, with its inputs in the order of the weight's columns."""
    coding = quantization(names[0]) if callable(quantization) else None
    if coding is None or coding.order is None or isinstance(weight, Tensor):
        return linear
    order = coding.order.to(device)

    def reordered(x: Tensor, *args: Any, norm: Norm | None = None, **options: Any) -> Tensor:
        x = x if norm is None else rms_norm(x, norm)
        return linear(x.index_select(1, order), *args, **options)

    return reordered


def copy_codes(matrix: Quantized, source: Quantized) -> None:
    matrix.values.view(torch.uint8).copy_(source.values.view(torch.uint8))
    matrix.scales.copy_(source.scales)
    if matrix.zeros is not None and source.zeros is not None:
        matrix.zeros.copy_(source.zeros)


def share_of(shard: Shard, whole: Rows) -> Rows:
    """Columns are cut between groups, unless a row is one group."""
    if isinstance(whole, Tensor):
        return shard.of(whole)

    def cut(tensor: Tensor) -> Tensor:
        each = shard.size // tensor.shape[shard.dim]
        if each == shard.size:
            return tensor
        spans = tuple(Span(*(n // each for n in span)) for span in shard.spans)
        return replace(shard, spans=spans).of(tensor)

    values = cut(whole.values.view(torch.uint8)).view(whole.values.dtype)
    zeros = None if whole.zeros is None else cut(whole.zeros)
    return Quantized(values, cut(whole.scales), zeros, whole.dtype)
