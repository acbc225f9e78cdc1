"""Rows of numbers in 8 or 4 bits. Weights and the KV cache share the format."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self

import torch
from torch import Tensor

FORMATS = {"int8": torch.int8, "fp8": torch.float8_e4m3fn, "int4": torch.uint8}
LARGEST = {"int8": 127.0, "fp8": 448.0}
SMALLEST_SCALE = 2.0**-100  # For rows of zeros.
MXFP4_GROUP = 32  # The format "mxfp4" is not among those on offer: only checkpoints bring it.
MXFP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # By a code's low bits. 8 is the sign.


@dataclass(frozen=True)
class Quantized:
    """(values - zeros) * scales, where neighbours in a row share a scale and a zero, in groups."""

    # [..., size] in int8 or float8_e4m3fn. Or uint8 [..., size / 2]: 4-bit codes, with the even
    # places in the low halves. Those of int4 are unsigned numbers, and those of mxfp4 are floats.
    values: Tensor
    scales: Tensor  # [..., groups] in float32. For mxfp4, uint8 that stand for 2 ** (n - 127).
    zeros: Tensor | None  # [..., groups] in uint8, for int4.
    dtype: torch.dtype  # Of the tensor that this stands for.

    @classmethod
    def empty(
        cls,
        shape: tuple[int, ...],
        format: str,
        dtype: torch.dtype,
        device: torch.device,
        group: int | None = None,
    ) -> Self:
        *rows, size = shape
        nibbles = format in ("int4", "mxfp4")
        kind = torch.uint8 if nibbles else FORMATS[format]
        values = torch.empty(*rows, size >> nibbles, dtype=kind, device=device)
        kind = torch.uint8 if format == "mxfp4" else torch.float32
        scales = torch.empty(*rows, size // (group or size), dtype=kind, device=device)
        zeros = torch.empty_like(scales, dtype=torch.uint8) if format == "int4" else None
        return cls(values, scales, zeros, dtype)

    @property
    def format(self) -> str:
        if self.scales.dtype == torch.uint8:
            return "mxfp4"
        return next(name for name, dtype in FORMATS.items() if dtype == self.values.dtype)

    @property
    def shape(self) -> torch.Size:
        *rows, size = self.values.shape
        return torch.Size([*rows, size << (self.values.dtype == torch.uint8)])

    @property
    def group(self) -> int:
        return self.shape[-1] // self.scales.shape[-1]

    @property
    def device(self) -> torch.device:
        return self.values.device

    @property
    def nbytes(self) -> int:
        return sum(t.nbytes for t in (self.values, self.scales, self.zeros) if t is not None)

    def __getitem__(self, rows: Any) -> "Quantized":
        """Index any dimension but the last. As with a tensor, a slice is a view."""
        values = self.values.view(torch.uint8)[rows].view(self.values.dtype)
        zeros = None if self.zeros is None else self.zeros[rows]
        return Quantized(values, self.scales[rows], zeros, self.dtype)

    def __setitem__(self, rows: Any, x: Tensor) -> None:
        """Quantize `x` into these rows."""
        new = quantize(x.to(self.device), self.format, self.group)
        self.values.view(torch.uint8)[rows] = new.values.view(torch.uint8)
        self.scales[rows] = new.scales
        if self.zeros is not None and new.zeros is not None:
            self.zeros[rows] = new.zeros

    def codes(self) -> Tensor:
        """`values`, with one element for each number."""
        if self.values.dtype != torch.uint8:
            return self.values
        return torch.stack([self.values & 15, self.values >> 4], dim=-1).flatten(-2)


Rows = Tensor | Quantized


def quantize(x: Tensor, format: str, group: int | None = None) -> Quantized:
    """Round to the nearest. A group with NaN or infinity in it reads back as NaN."""
    groups = x.float().unflatten(-1, (-1, group or x.shape[-1]))
    if format == "mxfp4":
        return Quantized(*_to_mxfp4(groups), None, x.dtype)
    if format == "int4":
        low, high = groups.amin(-1).clamp(max=0), groups.amax(-1).clamp(min=0)
        scales = _usable((high - low) / 15)
        zeros = (-low / scales).round()
        codes = ((groups / scales[..., None]).round() + zeros[..., None]).clamp(0, 15)
        return Quantized(_in_pairs(codes), scales, zeros.byte(), x.dtype)
    scales = _usable(groups.abs().amax(-1) / LARGEST[format])
    codes = (groups / scales[..., None]).flatten(-2)
    codes = codes.round() if format == "int8" else codes
    return Quantized(codes.to(FORMATS[format]), scales, None, x.dtype)


def dense(rows: Rows) -> Tensor:
    """The numbers that `rows` stands for."""
    if isinstance(rows, Tensor):
        return rows
    if rows.format == "mxfp4":
        return _from_mxfp4(rows)
    groups = rows.codes().float().unflatten(-1, (-1, rows.group))
    if rows.zeros is not None:
        groups -= rows.zeros[..., None]
    return groups.mul_(rows.scales[..., None]).flatten(-2).to(rows.dtype)


def _to_mxfp4(groups: Tensor) -> tuple[Tensor, Tensor]:
    """The least power of two that clips nothing. The last one, 255, stands for NaN."""
    scales = _usable(groups.abs().amax(-1) / MXFP4_MAGNITUDES[-1]).log2().ceil()
    sizes = groups.abs() * (-scales).exp2()[..., None]
    halfway = groups.new_tensor([(a + b) / 2 for a, b in pairwise(MXFP4_MAGNITUDES)])
    codes = torch.bucketize(sizes.contiguous(), halfway, out_int32=True) + 8 * (groups < 0)
    return _in_pairs(codes), (scales + 127).nan_to_num(255).byte()


def _from_mxfp4(rows: Quantized) -> Tensor:
    magnitudes = torch.tensor(MXFP4_MAGNITUDES, device=rows.device)
    numbers = torch.cat([magnitudes, -magnitudes])[rows.codes().int()]
    scales = (rows.scales.float() - 127).exp2().masked_fill(rows.scales == 255, torch.nan)
    return (
        numbers.unflatten(-1, (-1, rows.group)).mul_(scales[..., None]).flatten(-2).to(rows.dtype)
    )


def _in_pairs(groups: Tensor) -> Tensor:
    even, odd = groups.flatten(-2).byte().unflatten(-1, (-1, 2)).unbind(-1)
    return even | odd << 4


def _usable(scales: Tensor) -> Tensor:
    return scales.clamp(min=SMALLEST_SCALE).nan_to_num(torch.nan, torch.nan)
