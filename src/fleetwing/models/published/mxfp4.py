"""MXFP4: 4-bit floats, in groups of 32 that share a power of two."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from fleetwing.layers.quant.kept import Coding
from fleetwing.models.checkpoint import Stored, Tensors, mismatch
from fleetwing.models.published.matrix import Matrix, modules_with, take

GROUP = 32
CODING = Coding("int8", GROUP)
_HALVES = (0, 1, 2, 3, 4, 6, 8, 12)  # Each magnitude is a whole number of halves.
_NUMBERS = (*_HALVES, *(-n for n in _HALVES))
_PAIRS = torch.tensor([(low, high) for high in _NUMBERS for low in _NUMBERS], dtype=torch.int8)


def check(scheme: dict[str, Any]) -> None:
    """gpt-oss has only its experts so, and those run on Transformers' own code."""


def decode(tensors: Tensors, scheme: dict[str, Any]) -> None:
    for name in modules_with(tensors, "_blocks"):
        shape = tensors[f"{name}_blocks"].shape
        if len(shape) != 4 or shape[3] != GROUP // 2:
            raise mismatch(f"{name}_blocks is {list(shape)}, which is no stack of MXFP4 experts")
        blocks = take(tensors, f"{name}_blocks", "uint8", shape)
        scales = take(tensors, f"{name}_scales", "uint8", shape[:3])
        decoded = (shape[0], shape[2] * GROUP, shape[1])
        tensors[name] = Stored(decoded, "bfloat16", partial(_experts, blocks, scales), decoded=True)


def matrix(tensors: Tensors, module: str) -> Matrix:
    """One linear, as compressed-tensors writes it. It is kept exactly, in 8 bits."""
    packed = take(tensors, f"{module}.weight_packed", "uint8")
    outputs, inputs = packed.shape[0], 2 * packed.shape[1]
    scales = take(tensors, f"{module}.weight_scale", "uint8", (outputs, inputs // GROUP))
    parts = (lambda: _halves(packed.read())), (lambda: _half_steps(scales.read()))
    return Matrix("int8", (outputs, inputs), GROUP, *parts)


def _halves(packed: Tensor) -> Tensor:
    return _PAIRS[packed.int()].flatten(-2)


def _half_steps(exponents: Tensor) -> Tensor:
    return (exponents.float() - 128).exp2()


def _experts(blocks: Stored, scales: Stored) -> Tensor:
    """[experts, inputs, outputs]. Every such number is exact in bfloat16."""
    count, outputs, groups = scales.shape
    numbers = torch.empty(count, outputs, groups, GROUP, dtype=torch.bfloat16)
    for out, packed, exponents in zip(numbers, blocks.read(), scales.read(), strict=True):
        out.copy_(_halves(packed) * _half_steps(exponents)[..., None])
    return numbers.flatten(2).mT
