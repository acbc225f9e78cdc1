"""A byte for each weight, with scales by tensor, row, group or block: FP8, and int8 alike."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fleetwing.layers.quant.kept import Coding
from fleetwing.models.checkpoint import Stored, Tensors, mismatch
from fleetwing.models.published.matrix import Matrix, modules_with, take, unsupported

FORMATS = {"float8_e4m3fn": "fp8", "int8": "int8"}


def check(scheme: dict[str, Any]) -> Coding:
    if (kind := scheme.get("fmt", "e4m3")) != "e4m3":
        raise unsupported(f"FP8 in the format {kind!r}")
    block = scheme.get("weight_block_size")
    return Coding("fp8", block[1] if block else None)


def decode(tensors: Tensors, scheme: dict[str, Any]) -> None:
    block = scheme.get("weight_block_size")
    for ending in (".weight_scale", ".weight_scale_inv"):  # Both multiply.
        for module in modules_with(tensors, ending):
            name = f"{module}.weight"
            weight, scale = take(tensors, name, "float8_e4m3fn"), tensors.pop(module + ending)
            tensors[name] = matrix(name, weight, scale, None, [block] if block else []).stored(name)


def matrix(
    name: str, weight: Stored, scale: Stored, zero: Stored | None, blocks: Sequence[Sequence[int]]
) -> Matrix:
    """`blocks` are the shapes, beside a tensor and a row, that the config lets a scale serve."""
    if weight.dtype not in FORMATS:
        raise unsupported(f"scales on {weight.dtype} values, as in {name}")
    if "float" not in scale.dtype:
        raise unsupported(f"scales in {scale.dtype}, as in {name}")
    outputs, inputs = weight.shape
    height, width = block_of(name, (outputs, inputs), scale, blocks)

    def by_row(stored: Stored) -> Tensor:
        grid = stored.read().reshape(-(-outputs // height), -1)
        return grid.repeat_interleave(height, dim=0)[:outputs]

    zeros = None
    if zero is not None and zero.read().float().any():
        if zero.shape != scale.shape:
            raise mismatch(f"the zero points and the scales of {name} differ in shape")
        zeros = lambda: by_row(zero).float()  # noqa: E731
    format = FORMATS[weight.dtype]
    return Matrix(format, (outputs, inputs), width, weight.read, lambda: by_row(scale), zeros)


def block_of(
    name: str, shape: tuple[int, int], scale: Stored, blocks: Sequence[Sequence[int]]
) -> tuple[int, int]:
    """The rows and columns that share a scale."""
    outputs, inputs = shape
    if math.prod(scale.shape) == 1:
        return shape
    if scale.shape in ((outputs,), (outputs, 1)):
        return 1, inputs
    for height, width in blocks:
        if scale.shape == (-(-outputs // height), -(-inputs // width)):
            return height, width
    raise mismatch(f"{name} is {list(shape)}, but its scales are {list(scale.shape)}")
