"""Weights in panels: a few dozen outputs side by side, so that a product reads them in order."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fleetwing.kernels.cpu.isa import Isa
from fleetwing.kernels.cpu.launcher import FLOATS, Launcher, blocks
from fleetwing.ops.quantized import Quantized, Rows

UINT8_ZERO = 128  # The int8 dot product wants one side unsigned.
MXFP4_ZERO = 12  # So MXFP4's numbers, in halves, count from the lowest.
DEPTH = 32  # Inputs in a chunk. In 8 bits they share a scale, and an outlier harms them all.
SLAB = 2**22  # Numbers that are laid out at once, which bounds the copies.


class Scheme(NamedTuple):
    storage: str  # What the weights are kept as.
    operand: str  # What the inputs become, to be multiplied with them.
    grouped: bool  # Scales change along the inputs, or there are zero points.

    @property
    def unit(self) -> int:
        """Neighbouring inputs that one instruction multiplies and sums in each lane."""
        return {"float32": 1, "bfloat16": 2, "int8": 4}[self.operand]

    @property
    def zero(self) -> int:
        """What has been added to every weight, when it meets int8 operands."""
        return {"uint8": UINT8_ZERO, "mxfp4": MXFP4_ZERO}.get(self.storage, 0)

    @property
    def halved(self) -> bool:
        return self.storage in ("int4", "mxfp4")


@dataclass(frozen=True)
class Packed:
    # [panels, inputs / unit, panel, unit], padded to whole panels and chunks. In 4 bits, the first
    # half of each [panel, unit] is in the low halves of its bytes.
    values: Tensor
    scales: Tensor | None  # [panels, groups, panel], as are the zeros.
    zeros: Tensor | None
    scheme: Scheme
    chunks: int
    groups: int
    shape: torch.Size  # Before packing.
    dtype: torch.dtype

    @property
    def device(self) -> torch.device:
        return self.values.device


def pack(cpu: Launcher, weight: Rows) -> Packed | Rows:
    """[..., outputs, inputs]. A weight that the kernels cannot read comes back as it is."""
    isa, arena = cpu.isa, cpu.arena
    scheme = _choose_scheme(isa, weight)
    if scheme is None:
        return weight
    *stack, outputs, inputs = weight.shape
    panels, chunks = blocks(outputs, isa.panel), blocks(inputs, DEPTH)
    size = chunks * DEPTH * isa.panel // (2 if scheme.halved else 1)
    dtype = weight.dtype if isinstance(weight, Tensor) else torch.uint8
    values = arena.empty(dtype, math.prod(stack), panels, size)
    step = blocks(SLAB, size)
    for expert, matrix in enumerate(values):
        source = weight[expert] if stack else weight
        for first in range(0, panels, step):
            rows = source[first * isa.panel : (first + step) * isa.panel]
            matrix[first : first + step] = _lay_out(rows, scheme, isa.panel)
    if isinstance(weight, Tensor):
        return Packed(values, None, None, scheme, chunks, 1, weight.shape, weight.dtype)

    def by_panel(numbers: Tensor) -> Tensor:
        laid = F.pad(numbers, (0, 0, 0, -outputs % isa.panel)).unflatten(-2, (panels, -1)).mT
        return arena.empty(laid.dtype, *laid.shape).copy_(laid)

    scales, groups = by_panel(weight.scales), weight.scales.shape[-1]
    zeros = None if weight.zeros is None else by_panel(weight.zeros)
    return Packed(values, scales, zeros, scheme, chunks, groups, weight.shape, weight.dtype)


def _choose_scheme(isa: Isa, weight: Rows) -> Scheme | None:
    if weight.dtype not in FLOATS or not weight.shape.numel():
        return None
    if not isinstance(weight, Quantized):
        paired = weight.dtype == torch.bfloat16 and isa.bf16_dot
        return Scheme(FLOATS[weight.dtype], "bfloat16" if paired else "float32", False)
    storage = weight.format
    grouped = weight.scales.shape[-1] > 1 or storage in ("int4", "mxfp4")
    if (grouped and weight.group % DEPTH) or (weight.zeros is None) == (storage == "int4"):
        return None
    # Inputs are rounded to 8 bits only in a 16-bit model: float32 is asked for to be exact.
    if storage == "fp8" or not isa.byte_products or weight.dtype == torch.float32:
        return Scheme(storage, "float32", grouped)
    return Scheme("uint8" if storage == "int8" and isa.int8_dot else storage, "int8", grouped)


def _lay_out(rows: Rows, scheme: Scheme, panel: int) -> Tensor:
    x = rows if isinstance(rows, Tensor) else rows.codes().view(torch.uint8)
    if len(x) % panel or x.shape[1] % DEPTH:
        x = F.pad(x, (0, -x.shape[1] % DEPTH, 0, -len(x) % panel))
    if scheme.storage == "uint8":
        x = x ^ UINT8_ZERO
    # A unit moves as one element, which is several times faster.
    units = x.contiguous().view(torch.int32) if scheme.unit > 1 else x
    x = units.unflatten(0, (-1, panel)).mT.contiguous().view(x.dtype)
    if scheme.halved:
        low, high = x.chunk(2, dim=-1)
        x = low | high << 4
    return x.flatten(1)
