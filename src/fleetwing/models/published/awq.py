"""AWQ, in AutoAWQ's GEMM layout: words run along the outputs, the even ones first."""

from typing import Any

from torch import Tensor

from fleetwing.layers.quant.kept import Coding
from fleetwing.models.checkpoint import Tensors
from fleetwing.models.published.matrix import (
    Matrix,
    fields,
    modules_with,
    pair_up,
    take,
    unsupported,
)


def check(scheme: dict[str, Any]) -> Coding:
    layout = str(scheme.get("version") or scheme.get("format") or "gemm").lower()
    if layout != "gemm" or scheme.get("backend") == "llm-awq":
        raise unsupported(f"AWQ in the layout {'llm-awq' if layout == 'gemm' else layout!r}")
    if scheme.get("bits", 4) != 4:
        raise unsupported(f"AWQ at {scheme['bits']} bits")
    if not scheme.get("zero_point", True):
        raise unsupported("AWQ without zero points")
    group = scheme.get("group_size", 128)
    return Coding("int4", group if group > 0 else 128)


def decode(tensors: Tensors, scheme: dict[str, Any]) -> None:
    for module in modules_with(tensors, ".qweight"):
        matrix = _matrix(tensors, module, scheme.get("group_size", 128))
        tensors[f"{module}.weight"] = matrix.stored(module)


def _matrix(tensors: Tensors, module: str, group: int) -> Matrix:
    words = take(tensors, f"{module}.qweight", "int32")
    inputs, outputs = words.shape[0], 8 * words.shape[1]
    group = group if group > 0 else inputs
    groups = -(-inputs // group)
    zeros = take(tensors, f"{module}.qzeros", "int32", (groups, outputs // 8))
    scales = take(tensors, f"{module}.scales", shape=(groups, outputs))
    return Matrix(
        "int4",
        (outputs, inputs),
        group,
        lambda: pair_up(_by_output(words.read())).contiguous(),
        lambda: scales.read().T,
        lambda: _by_output(zeros.read()),
    )


def _by_output(words: Tensor) -> Tensor:
    return fields(words, 4).unflatten(1, (-1, 2, 4)).mT.flatten(1).T
