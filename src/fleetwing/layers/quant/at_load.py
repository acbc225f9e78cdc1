"""Quantizing a full-precision checkpoint as it is read."""

from collections.abc import Sequence
from typing import Literal

from fleetwing.layers.quant.kept import Codings, common_coding, copy_codes
from fleetwing.ops.quantized import Quantized, Rows

# "wide" is for the vocabulary, where errors reach the logits undamped. "exact" is for routers,
# where a small error picks another expert.
Precision = Literal["any", "wide", "exact"]
Quantization = str | Codings | None  # A method to apply, or what the checkpoint already has.

INT4_GROUPS = (128, 64, 32)
MIN_GROUPS = 16  # In a row. Narrow models suffer most from 4 bits, so they get smaller groups.
BLOCK = 2**20  # Numbers that are quantized at once, which bounds the float32 copies.
DEVICE_BLOCK = 2**24  # On an accelerator, smaller ones would spend their time in launches.


def choose_format(
    method: Quantization, precision: Precision, inputs: int, names: Sequence[str] = ()
) -> tuple[str, int | None] | None:
    """A matrix's format and group size, or None to keep the model's dtype."""
    if method is None or precision == "exact":
        return None
    if not isinstance(method, str):
        coding = common_coding(method, names, inputs) if precision == "any" else None
        return coding and (coding.format, coding.group)
    if precision == "wide":
        return "int8", None
    if method != "int4":
        return method, None
    groups = [group for group in INT4_GROUPS if inputs % group == 0]
    if not groups:
        return "int8", None
    return "int4", next((g for g in groups if inputs // g >= MIN_GROUPS), groups[-1])


def quantize_into(matrix: Quantized, source: Rows) -> None:
    if isinstance(source, Quantized):
        return copy_codes(matrix, source)
    block = BLOCK if matrix.device.type == "cpu" else DEVICE_BLOCK
    step = max(block // source.shape[1], 1)
    for first in range(0, len(source), step):
        matrix[first : first + step] = source[first : first + step]
