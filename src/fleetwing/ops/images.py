"""What images ask of a step, beyond their embeddings."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fleetwing.ops.attention import CacheView
from fleetwing.ops.masked_attention import attend_masked
from fleetwing.ops.op import op
from fleetwing.ops.quantized import Rows, dense


class Span(NamedTuple):
    """An image, all of whose tokens are in the step."""

    row: int
    start: int  # The position of its first token.
    end: int
    offset: int  # Of that token, among the step's.
    everywhere: bool  # Its tokens see each other in all layers, and not only within a window.


@op
def shifted(values: Tensor, keys: Tensor, shifts: Tensor) -> Tensor:
    """values[i] + shifts[keys[i]], all int32. The last shift serves every key beyond it."""
    return values + shifts[keys.clamp(max=len(shifts) - 1)]


@op
def attend_both_ways(
    out: Tensor,
    q: Tensor,
    cache: Rows,
    view: CacheView,
    spans: Sequence[Span],
    scale: float,
    softcap: float,
) -> None:
    """Amend `out`, the result of `attend`, so that an image's tokens see its later ones too.

    It reads `spans` on the host, so a step that calls it cannot be captured.
    """
    window = view.spec.window
    for row, start, end, offset, everywhere in spans:
        if not (window or everywhere):
            continue
        oldest = max(start - window + 1, 0) if window else 0
        keys = torch.arange(oldest, end, device=q.device)
        visible = keys[start - oldest :, None] - keys < (window or end)
        if everywhere:
            visible |= keys >= start
        tokens = slice(offset, offset + end - start)
        kv = dense(cache[view.table[row, oldest:end]])
        out[tokens] = attend_masked(q[tokens], kv, visible, scale, softcap, None)
