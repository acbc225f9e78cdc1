"""Quantizing a full-precision checkpoint as it is read."""

from typing import Literal, NamedTuple

from fleetwing.layers.quant.prequantized import QuantSchemes, copy_codes
from fleetwing.ops.quantized import BASIC_FORMATS, Quantized, Rows

# "wide" is for the vocabulary, where errors reach the logits undamped. "exact" is for routers,
# where a small error picks another expert.
Precision = Literal["any", "wide", "exact"]
Quantization = str | QuantSchemes | None  # A method to apply, or the checkpoint's own schemes.

INT4_GROUPS = (128, 64, 32)
MIN_GROUPS = 16  # Per row. Narrow models suffer most from 4 bits, so they get smaller groups.
BLOCK = 2**20  # Numbers that are quantized at once, which bounds the float32 copies.
DEVICE_BLOCK = 2**24  # On an accelerator, smaller ones would spend their time in launches.


class QuantSupport(NamedTuple):
    """What a platform's kernels take. `Platform` describes the first two fields."""

    formats: frozenset[str] = BASIC_FORMATS
    int8_group: int | None = None
    packs: bool = True  # It may replace a loaded matrix with one in a layout of its own.


def choose_format(
    method: str | None, precision: Precision, inputs: int, int8_group: int | None = None
) -> tuple[str, int | None] | None:
    """The format and group size that --quantization gives a matrix, or None to leave it plain."""
    if method is None or precision == "exact":
        return None
    if method == "int8":
        return method, int8_group if int8_group and inputs % int8_group == 0 else None
    if precision == "wide":
        return "int8", None
    if method != "int4":
        return method, None
    groups = [group for group in INT4_GROUPS if inputs % group == 0]
    if not groups:
        return "int8", None
    return "int4", next((g for g in groups if inputs // g >= MIN_GROUPS), groups[-1])


def quantize_into(matrix: Quantized, source: Rows) -> None:
    """Fill `matrix` from `source`: quantize it in blocks, or copy it if it is already quantized."""
    if isinstance(source, Quantized):
        return copy_codes(matrix, source)
    block = BLOCK if matrix.device.type == "cpu" else DEVICE_BLOCK
    step = max(block // source.shape[1], 1)
    for first in range(0, len(source), step):
        matrix[first : first + step] = source[first : first + step]
