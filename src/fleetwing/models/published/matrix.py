"""A quantized linear of any scheme, as a tensor that the loader can read."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fleetwing.core.errors import ModelError
from fleetwing.layers.quant.kept import Coding
from fleetwing.models.checkpoint import Codes, Stored, Tensors, mismatch
from fleetwing.ops.quantized import Quantized, dense

MIN_GROUP = 8  # The kernels read groups that are a power of two, from here on.


@dataclass(frozen=True)
class Matrix:
    """(values - zeros) * scales. `values` gives them as `Quantized.values` holds them."""

    format: str
    shape: tuple[int, int]
    group: int  # Inputs that share a scale. The last group may be short.
    values: Callable[[], Tensor]
    scales: Callable[[], Tensor]  # [outputs, groups], as are the zeros.
    zeros: Callable[[], Tensor] | None = None
    groups: Tensor | None = None  # Each input's group, where the checkpoint says.

    def stored(self, name: str) -> Stored:
        inputs, order = self.shape[1], None
        if self.groups is not None:
            in_order = torch.arange(inputs) // self.group
            if not torch.equal(self.groups.long().sort().values, in_order):
                raise mismatch(f"the g_idx of {name} does not make groups of {self.group}")
            if not torch.equal(self.groups.long(), in_order):
                order = self.groups.argsort(stable=True)
        by_row = self.group >= inputs and self.format != "int4"
        common = math.gcd(self.group, inputs)
        group = inputs if by_row else min(common & -common, 128)

        def coded() -> Quantized:
            own = torch.arange(0, inputs, group) // self.group
            zeros = None if self.zeros is None else self.zeros()[:, own]
            matrix = Quantized(self.values(), self.scales().float()[:, own], zeros, torch.float32)
            return matrix if order is None else _sorted(matrix, order)

        def read() -> Tensor:
            numbers = dense(coded())
            return numbers if order is None else numbers[:, order.argsort()]

        kept = (by_row or group >= MIN_GROUP) and (self.zeros is None) != (self.format == "int4")
        codes = Codes(Coding(self.format, None if by_row else group, order), coded)
        return Stored(self.shape, "float32", read, codes if kept else None, decoded=True)


def _sorted(matrix: Quantized, order: Tensor) -> Quantized:
    codes = matrix.codes().view(torch.uint8)[:, order]
    values = pair_up(codes) if matrix.format == "int4" else codes.view(matrix.values.dtype)
    return Quantized(values, matrix.scales, matrix.zeros, matrix.dtype)


def octets(words: Tensor) -> Tensor:
    """Each row of int32 as bytes, the lowest first."""
    return words.flatten().view(torch.uint8).view(len(words), -1)


def fields(words: Tensor, bits: int) -> Tensor:
    """Each row of int32 as unsigned numbers of 4 or 8 bits, the lowest first."""
    data = octets(words)
    return data if bits == 8 else torch.stack([data & 15, data >> 4], dim=-1).flatten(-2)


def pair_up(nibbles: Tensor) -> Tensor:
    return nibbles[:, 0::2] | nibbles[:, 1::2] << 4


def signed(codes: Tensor) -> Tensor:
    """Bytes that count from 128, as int8."""
    return (codes ^ 128).view(torch.int8)


def take(
    tensors: Tensors, name: str, dtype: str | None = None, shape: tuple[int, ...] | None = None
) -> Stored:
    """Remove a tensor that the scheme needs. Without a shape, it must be a matrix."""
    if name not in tensors:
        raise mismatch(f"missing: {name}")
    stored = tensors.pop(name)
    if dtype and stored.dtype != dtype:
        raise mismatch(f"{name} holds {stored.dtype} values, and not {dtype}")
    if (stored.shape != shape) if shape else (len(stored.shape) != 2 or 0 in stored.shape):
        wanted = list(shape) if shape else "a matrix"
        raise mismatch(f"{name} is {list(stored.shape)} but should be {wanted}")
    return stored


def modules_with(tensors: Tensors, ending: str) -> list[str]:
    """The quantized modules. Those that a scheme skipped have a plain weight, and stay so."""
    return [name.removesuffix(ending) for name in tensors if name.endswith(ending)]


def unsupported(what: str) -> ModelError:
    return ModelError(
        f"Fleetwing cannot read checkpoints quantized with {what}.",
        fix="Use the unquantized checkpoint, with --quantization if need be.",
    )
