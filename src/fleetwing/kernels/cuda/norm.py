"""RMSNorm, optionally fused with fp8 quantization."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fleetwing.kernels.cuda.device_info import DeviceInfo, ceil_div, power_of_two, wait_for_inputs
from fleetwing.kernels.cuda.quant.formats import quantize_rows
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
    GROUP: tl.constexpr,
    EARLY: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Normalize ROWS rows of `x`, [count, WIDTH], and multiply them by `weight` + OFFSET.

    An EPS of None skips the norm. With `scales` the output is quantized to 8 bits, with a scale for
    each GROUP of a row, or for each row if GROUP is None.
    """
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
    if GROUP is not None:
        grouped = tl.reshape(values, (ROWS * BLOCK // GROUP, GROUP))
        codes, group_scales = quantize_rows(grouped, out.dtype.element_ty)
        values, groups = tl.reshape(codes, (ROWS, BLOCK)), tl.arange(0, BLOCK // GROUP)[None, :]
        tl.store(
            scales + rows * (WIDTH // GROUP) + groups,
            tl.reshape(group_scales, (ROWS, BLOCK // GROUP)),
            (rows < count) & (groups < WIDTH // GROUP),
        )
    elif scales is not None:
        values, row_scales = quantize_rows(values, out.dtype.element_ty)
        tl.store(scales + rows, row_scales, rows < count)
    tl.store(out + rows * WIDTH + i, values, mask)


def rms_norm(gpu: DeviceInfo, x: Tensor, norm: Norm, early: bool = False) -> Tensor:
    out = x.new_empty(x.shape)
    _launch(gpu, x.reshape(-1, x.shape[-1]), norm, out, None, early)
    return out


def to_fp8(
    gpu: DeviceInfo, x: Tensor, norm: Norm | None, group: int | None = None
) -> tuple[Tensor, Tensor]:
    """norm(x) in fp8, and [tokens, groups] scales. It launches EARLY, so a GEMM must follow."""
    codes = x.new_empty(x.shape, dtype=torch.float8_e4m3fn)
    scales = x.new_empty(len(x), x.shape[1] // group if group else 1, dtype=torch.float32)
    _launch(gpu, x, norm, codes, scales, early=True, group=group)
    return codes, scales


def _launch(
    gpu: DeviceInfo,
    x: Tensor,
    norm: Norm | None,
    out: Tensor,
    scales: Tensor | None,
    early: bool,
    group: int | None = None,
) -> None:
    x = x if x.stride(1) == 1 else x.contiguous()
    if gpu.invariant and (x.stride(0) % 16 or x.data_ptr() % 16):
        # Alignment decides which thread holds which numbers, and so the order of their sum.
        x = x.clone(memory_format=torch.contiguous_format)
    count, width = x.shape
    block = power_of_two(width)
    rows = max(1024 // block, 1)
    weight, eps, offset = norm or (None, None, None)
    stride = x.stride(0) if count > 1 else width
    gpu.launch(
        _rms_norm,
        (ceil_div(count, rows),),
        *(x, weight, out, scales, count, eps, offset, stride, width, rows, block, group, early),
        num_warps=4 if block <= 2048 else 8 if block <= 8192 else 16,
    )
