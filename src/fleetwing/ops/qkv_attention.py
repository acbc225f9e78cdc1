"""All of an attention layer that lies between its two projections."""

from typing import NamedTuple

from torch import Tensor

from fleetwing.ops.attention import CacheView, attend, attend_gated
from fleetwing.ops.norm import Norm
from fleetwing.ops.op import op
from fleetwing.ops.quantized import Rows
from fleetwing.ops.rope import Heads, prepare_heads, rope_and_store
from fleetwing.ops.sink_attention import attend_or_sink


class AttentionParams(NamedTuple):
    """A layer's constants, as `prepare_heads` and the attention ops take them."""

    rope: Tensor | None
    q_norm: Norm | None
    k_norm: Norm | None
    kind: Heads
    scale: float
    softcap: float = 0.0  # At most one of a softcap, sinks and `kind.gated` is set.
    sinks: Tensor | None = None


@op
def attend_qkv(
    qkv: Tensor,
    cache: Rows,
    view: CacheView,
    rows: Tensor,
    positions: Tensor,
    params: AttentionParams,
) -> Tensor:
    """Prepare the heads, store keys and values, and attend -> [tokens, heads, head_dim].

    It only calls other ops, so a platform need replace it only to fuse them. `rows` and `positions`
    are as in `attend_or_sink`.
    """
    q = prepare_queries(qkv, cache, view, positions, params)
    return attend_queries(q, qkv, cache, view, rows, positions, params)


def prepare_queries(
    qkv: Tensor, cache: Rows, view: CacheView, positions: Tensor, params: AttentionParams
) -> Tensor:
    """The first half of `attend_qkv`."""
    args = qkv, cache, view.slots, positions, params.rope, params.q_norm, params.k_norm
    return rope_and_store(*args) if params.kind == Heads() else prepare_heads(*args, params.kind)


def attend_queries(
    q: Tensor,
    qkv: Tensor,
    cache: Rows,
    view: CacheView,
    rows: Tensor,
    positions: Tensor,
    params: AttentionParams,
) -> Tensor:
    """The second half of `attend_qkv`."""
    if params.sinks is not None:
        return attend_or_sink(q, cache, view, rows, positions, params.scale, params.sinks)
    if params.kind.gated:
        return attend_gated(q, cache, view, params.scale, output_gates(qkv, q))
    return attend(q, cache, view, params.scale, params.softcap)


def output_gates(qkv: Tensor, q: Tensor) -> Tensor:
    """The view of `qkv` that holds a gate for each element of `q`."""
    return qkv.unflatten(1, (-1, q.shape[2]))[:, 1 : 2 * q.shape[1] : 2]
