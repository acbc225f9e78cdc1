"""GPTQ, as AutoGPTQ and GPTQModel write it: words run along the inputs."""

from typing import Any

import torch
from torch import Tensor

from fleetwing.layers.quant.kept import Coding
from fleetwing.models.checkpoint import Stored, Tensors, mismatch
from fleetwing.models.published.matrix import (
    Matrix,
    fields,
    modules_with,
    octets,
    signed,
    take,
    unsupported,
)

ZERO_OFFSETS = {"gptq": 1, "gptq_v2": 0}  # The first format stores each zero point less one.


def check(scheme: dict[str, Any]) -> Coding:
    if (layout := _layout(scheme)) not in ZERO_OFFSETS:
        raise unsupported(f"GPTQ in the layout {layout!r}")
    if scheme.get("bits") not in (4, 8):
        raise unsupported(f"GPTQ at {scheme.get('bits')} bits")
    group = scheme.get("group_size", 128)
    return Coding(f"int{scheme['bits']}", group if group > 0 else 128)


def decode(tensors: Tensors, scheme: dict[str, Any]) -> None:
    for module in modules_with(tensors, ".qweight"):
        tensors[f"{module}.weight"] = _matrix(tensors, module, scheme).stored(module)
        # AutoGPTQ once gave every linear a bias, of zeros where the model has none.
        if (bias := tensors.get(f"{module}.bias")) and not bias.read().any():
            tensors[f"{module}.bias"] = Stored(bias.shape, bias.dtype, bias.read, spare=True)


def _layout(scheme: dict[str, Any]) -> str:
    if scheme.get("is_marlin_format"):
        return "marlin"
    return str(scheme.get("checkpoint_format") or scheme.get("format") or "gptq").lower()


def _matrix(tensors: Tensors, module: str, scheme: dict[str, Any]) -> Matrix:
    """Bits and groups are read from the tensors, since `dynamic` varies them by module."""
    words, points = (take(tensors, f"{module}.{part}", "int32") for part in ("qweight", "qzeros"))
    outputs = words.shape[1]
    bits = points.shape[1] * 32 // outputs
    if bits not in (4, 8):
        raise unsupported(f"GPTQ at {bits} bits, as in {module}")
    inputs, groups = words.shape[0] * 32 // bits, None
    group = scheme.get("group_size", 128)
    if f"{module}.g_idx" in tensors or scheme.get("desc_act"):
        groups = take(tensors, f"{module}.g_idx", shape=(inputs,)).read()
        group = int((groups == 0).sum())
    group = group if group > 0 else inputs
    scales = take(tensors, f"{module}.scales", shape=(-(-inputs // group), outputs))
    if points.shape[0] != scales.shape[0]:
        raise mismatch(f"the qzeros and the scales of {module} differ in their groups")

    def zeros() -> Tensor:
        return (fields(points.read(), bits).T + ZERO_OFFSETS[_layout(scheme)]) & (2**bits - 1)

    def values() -> Tensor:
        codes = octets(words.read().T)
        return codes if bits == 4 else signed(codes)

    origins: Any = zeros
    if bits == 8:
        centred = torch.all(zeros() == 128)
        origins = None if centred else lambda: signed(zeros())
    shape = (outputs, inputs)
    return Matrix(f"int{bits}", shape, group, values, lambda: scales.read().T, origins, groups)
