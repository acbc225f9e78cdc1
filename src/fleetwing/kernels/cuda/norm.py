"""Normalization."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fleetwing.kernels.cuda.card import Card, ceil_div, power_of_two, wait_for_inputs
from fleetwing.kernels.cuda.quantized import narrow
from fleetwing.ops.norm import Norm


@triton.jit(do_not_specialize=["count"])
def _rms_norm(
    x: tl.tensor,
    weight: tl.tensor | None,
    out: tl.tensor,
    scales: tl.tensor | None,
    count: int,
    EPS: tl.constexpr,
    OFFSET: tl.constexpr,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    i = tl.arange(0, BLOCK)[None, :]
    mask = (rows < count) & (i < WIDTH)
    scale = 1.0
    if weight is not None:
        scale = tl.load(weight + i, i < WIDTH, 0.0).to(tl.float32) + OFFSET
    wait_for_inputs(PDL, EARLY)
    values = tl.load(x + rows * STRIDE + i, mask, 0.0).to(tl.float32)
    if EPS is not None:
        values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / WIDTH + EPS) * scale
    if scales is not None:
        values, steps = narrow(values, out.dtype.element_ty)
        tl.store(scales + rows, steps, rows < count)
    tl.store(out + rows * WIDTH + i, values, mask)


def rms_norm(card: Card, x: Tensor, norm: Norm, early: bool = False) -> Tensor:
    out = x.new_empty(x.shape)
    _launch(card, x.reshape(-1, x.shape[-1]), norm, out, None, early)
    return out


def to_fp8(card: Card, x: Tensor, norm: Norm | None) -> tuple[Tensor, Tensor]:
    """norm(x) as codes, with a scale for each token, for a product that follows at once."""
    codes = x.new_empty(x.shape, dtype=torch.float8_e4m3fn)
    scales = x.new_empty(len(x), 1, dtype=torch.float32)
    _launch(card, x, norm, codes, scales, early=True)
    return codes, scales


def _launch(
    card: Card, x: Tensor, norm: Norm | None, out: Tensor, scales: Tensor | None, early: bool
) -> None:
    x = x if x.stride(1) == 1 else x.contiguous()
    count, width = x.shape
    block = power_of_two(width)
    rows = max(1024 // block, 1)
    weight, eps, offset = norm or (None, None, None)
    stride = x.stride(0) if count > 1 else width
    card.launch(
        _rms_norm,
        (ceil_div(count, rows),),
        *(x, weight, out, scales, count, eps, offset, stride, width, rows, block, early),
        num_warps=4 if block <= 2048 else 8 if block <= 8192 else 16,
    )
