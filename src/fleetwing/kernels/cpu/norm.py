"""Normalization."""

from torch import Tensor

from fleetwing.kernels.cpu.launcher import (
    FLOATS,
    Launcher,
    blocks,
    contiguous,
    rows_in_task,
    same_float,
)
from fleetwing.ops.norm import Norm
from fleetwing.ops.op import REFERENCES


def rms_norm(cpu: Launcher, x: Tensor, norm: Norm) -> Tensor:
    if not fits(norm, x, x.shape[-1]):
        return REFERENCES["rms_norm"](x, norm)
    return normalize(cpu, x, norm.weight, None, norm.eps, norm.offset)


def fits(norm: Norm, x: Tensor, size: int) -> bool:
    """Whether a kernel can apply `norm` to runs of `size` numbers from `x`."""
    return same_float(x, norm.weight) and (norm.weight is None or norm.weight.shape == (size,))


def normalize(
    cpu: Launcher, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, offset: float
) -> Tensor:
    rows, size = x.shape[:-1].numel(), x.shape[-1]
    out, block = cpu.empty(x.dtype, *x.shape), rows_in_task(size)
    cpu.launch(
        ("norm.normalize", FLOATS[x.dtype]), blocks(rows, block), x.nbytes,
        x.contiguous(), contiguous(weight), contiguous(bias), out,
        rows, block, size, float(eps), float(offset),
    )  # fmt: skip
    return out
