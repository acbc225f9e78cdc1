"""Rows of numbers in 8 or 4 bits. Weights and the KV cache share the format."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

FORMATS = {"int8": torch.int8, "fp8": torch.float8_e4m3fn, "int4": torch.uint8}
LARGEST = {"int8": 127.0, "fp8": 448.0}
SMALLEST_SCALE = 2.0**-100  # For rows of zeros.


@dataclass(frozen=True)
class Quantized:
    """(values - zeros) * scales, where neighbours in a row share a scale and a zero, in groups."""

    # [..., size] in int8 or float8_e4m3fn. Or uint8 [..., size / 2]: unsigned 4-bit numbers,
    # with the even places in the low halves.
    values: Tensor
    scales: Tensor  # [..., groups] in float32.
    zeros: Tensor | None  # [..., groups] in uint8, for 4 bits.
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
        nibbles = format == "int4"
        values = torch.empty(*rows, size >> nibbles, dtype=FORMATS[format], device=device)
        scales = torch.empty(*rows, size // (group or size), dtype=torch.float32, device=device)
        zeros = torch.empty_like(scales, dtype=torch.uint8) if nibbles else None
        return cls(values, scales, zeros, dtype)

    @property
    def format(self) -> str:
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
    if format == "int4":
        low, high = groups.amin(-1).clamp(max=0), groups.amax(-1).clamp(min=0)
        scales = _usable((high - low) / 15)
        zeros = (-low / scales).round()
        codes = ((groups / scales[..., None]).round() + zeros[..., None]).clamp(0, 15)
        even, odd = codes.flatten(-2).byte().unflatten(-1, (-1, 2)).unbind(-1)
        return Quantized(even | odd << 4, scales, zeros.byte(), x.dtype)
    scales = _usable(groups.abs().amax(-1) / LARGEST[format])
    codes = (groups / scales[..., None]).flatten(-2)
    codes = codes.round() if format == "int8" else codes
    return Quantized(codes.to(FORMATS[format]), scales, None, x.dtype)


def dense(rows: Rows) -> Tensor:
    """The numbers that `rows` stands for."""
    if isinstance(rows, Tensor):
        return rows
    groups = rows.codes().float().unflatten(-1, (-1, rows.group))
    if rows.zeros is not None:
        groups -= rows.zeros[..., None]
    return groups.mul_(rows.scales[..., None]).flatten(-2).to(rows.dtype)


def _usable(scales: Tensor) -> Tensor:
    return scales.clamp(min=SMALLEST_SCALE).nan_to_num(torch.nan, torch.nan)
