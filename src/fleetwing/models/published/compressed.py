"""compressed-tensors, which llm-compressor writes."""

from typing import Any

import torch
from torch import Tensor

from fleetwing.layers.quant.kept import Coding
from fleetwing.models.checkpoint import Tensors, mismatch
from fleetwing.models.published import mxfp4, scaled
from fleetwing.models.published.matrix import (
    Matrix,
    fields,
    modules_with,
    octets,
    signed,
    take,
    unsupported,
)

MXFP4 = "mxfp4-pack-quantized"
LAYOUTS = {"float-quantized", "int-quantized", "naive-quantized", "pack-quantized", MXFP4}
FORMATS = {("float", 8): "fp8", ("int", 8): "int8", ("int", 4): "int4"}


def check(scheme: dict[str, Any]) -> Coding | None:
    if (sparse := (scheme.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise unsupported(f"compressed-tensors in the sparse layout {sparse!r}")
    if scheme.get("transform_config"):
        raise unsupported("compressed-tensors' transforms (transform_config)")
    codings = []
    for group in _groups(scheme):
        layout, weights = group.get("format") or scheme.get("format"), group["weights"]
        if layout not in LAYOUTS:
            raise unsupported(f"compressed-tensors in the layout {layout!r}")
        kind = weights.get("type", "int"), weights.get("num_bits", 8)
        if layout == MXFP4:
            codings.append(mxfp4.CODING)
        elif kind in FORMATS:
            block = _block(weights)
            codings.append(
                Coding(FORMATS[kind], block[1] if block else 128 * (kind[1] == 4) or None)
            )
        else:
            raise unsupported(f"compressed-tensors' {kind[1]}-bit {kind[0]} weights")
    return codings[0] if codings else None


def decode(tensors: Tensors, scheme: dict[str, Any]) -> None:
    blocks = [block for group in _groups(scheme) if (block := _block(group["weights"]))]
    for module in modules_with(tensors, ".weight_scale"):
        name, packed = f"{module}.weight", tensors.get(f"{module}.weight_packed")
        if packed is None:
            weight, scale = take(tensors, name), tensors.pop(f"{name}_scale")
            zero = tensors.pop(f"{name}_zero_point", None)
            matrix = scaled.matrix(name, weight, scale, zero, blocks)
        elif packed.dtype == "uint8":
            matrix = mxfp4.matrix(tensors, module)
        else:
            matrix = _packed(tensors, name, blocks)
        tensors[name] = matrix.stored(module)


def _groups(scheme: dict[str, Any]) -> list[dict[str, Any]]:
    return [group for group in (scheme.get("config_groups") or {}).values() if group.get("weights")]


def _block(weights: dict[str, Any]) -> list[int] | None:
    group = weights.get("group_size") or 0
    return weights.get("block_structure") or ([1, group] if group > 0 else None)


def _packed(tensors: Tensors, name: str, blocks: list[list[int]]) -> Matrix:
    """Numbers count from the middle of their range. Zero points are packed down the outputs."""
    words, scale = take(tensors, f"{name}_packed", "int32"), tensors.pop(f"{name}_scale")
    outputs, inputs = take(tensors, f"{name}_shape", shape=(2,)).read().tolist()
    bits = next((b for b in (4, 8) if words.shape == (outputs, -(-inputs * b // 32))), None)
    if bits is None or inputs % 2:
        raise mismatch(f"{name}_packed is {list(words.shape)}, for a weight of {[outputs, inputs]}")
    height, group = scaled.block_of(name, (outputs, inputs), scale, blocks)
    count, points, groups = -(-inputs // group), None, None
    if f"{name}_zero_point" in tensors:
        rows = -(-outputs * bits // 32)
        points = take(tensors, f"{name}_zero_point", "int32", (rows, count))
    if f"{name}_g_idx" in tensors:
        groups = take(tensors, f"{name}_g_idx", shape=(inputs,)).read()
        groups = None if -1 in groups else groups  # It was never filled in.

    def values() -> Tensor:
        codes = octets(words.read())[:, : inputs * bits // 8]
        return codes if bits == 4 else signed(codes)

    def scales() -> Tensor:
        return scale.read().reshape(-1, count).repeat_interleave(height, dim=0)[:outputs]

    def zeros() -> Tensor:
        if points is None:
            return torch.full((outputs, count), 8, dtype=torch.uint8)
        codes = fields(points.read().T, bits).T[:outputs]
        return codes if bits == 4 else signed(codes)

    origins = zeros if bits == 4 or points else None
    return Matrix(f"int{bits}", (outputs, inputs), group, values, scales, origins, groups)
