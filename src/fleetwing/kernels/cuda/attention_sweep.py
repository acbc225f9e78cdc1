"""The loop over keys that tiles and pieces share.

The query heads that share a KV head are rows of one product, so keys and values are read once.
Scores are kept in base 2.
"""

import triton
import triton.language as tl

from fleetwing.kernels.cuda.quantized import widen

LOWEST = tl.constexpr(-1e30)  # Unlike -inf, it can be subtracted from itself.
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def load_heads(
    starts: tl.tensor, real: tl.tensor, DIM: tl.constexpr, PADDED_DIM: tl.constexpr
) -> tl.tensor:
    d = tl.arange(0, PADDED_DIM)[None, :]
    mask = real[:, None] if DIM == PADDED_DIM else real[:, None] & (d < DIM)
    return tl.load(starts[:, None] + d, mask, 0.0, eviction_policy="evict_first")


@triton.jit
def sweep(
    state: "tuple[tl.tensor, tl.tensor, tl.tensor]",
    q: tl.tensor,
    cache: tl.tensor,
    scales: tl.tensor | None,
    head_entry: tl.tensor,
    slots: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    newest: tl.tensor | None,
    SCALE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    WINDOW: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    AHEAD: tl.constexpr = False,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Fold keys [first, end) into each row's (weighted values, best score, sum of weights).

    `newest` is the last key that each row may see; None means all, in whole blocks. AHEAD looks
    slots up a turn early, for a loop that Triton does not pipeline.
    """
    total, best, weight = state
    if AHEAD:
        following = first + tl.arange(0, BLOCK)
        ahead = tl.load(slots + following, following < end, 0)
    for start in range(first, end, BLOCK):
        keys = start + tl.arange(0, BLOCK)
        real = keys < end if newest is not None else keys == keys
        # An entry is a head's key, and its value is the next one.
        if AHEAD:
            own = ahead
            ahead = tl.load(slots + keys + BLOCK, keys + BLOCK < end, 0)
        else:
            own = tl.load(slots + keys, real, 0)
        entries = own.to(tl.int64) * (2 * KV_HEADS) + head_entry
        k = widen(load_heads(cache + entries * DIM, real, DIM, q.shape[1]), q.dtype)
        scores = tl.dot(q, k.T, input_precision="ieee") * SCALE
        if scales is not None:
            scores *= tl.load(scales + entries, real, 0.0)[None, :]
        if SOFTCAP > 0:
            scores = SOFTCAP * (2 * tl.sigmoid(scores * (2 / SOFTCAP)) - 1)
        if newest is not None:
            visible = keys[None, :] <= newest[:, None]
            if WINDOW:
                visible &= keys[None, :] > newest[:, None] - WINDOW
            scores = tl.where(visible, scores, float("-inf"))
        new_best = tl.maximum(best, tl.max(scores, 1))
        shares, fade = tl.exp2(scores - new_best[:, None]), tl.exp2(best - new_best)
        best, weight = new_best, weight * fade + tl.sum(shares, 1)
        v = widen(load_heads(cache + entries * DIM + DIM, real, DIM, q.shape[1]), q.dtype)
        if scales is not None:
            v = (v * tl.load(scales + entries + 1, real, 0.0)[:, None]).to(q.dtype)
        total = tl.dot(shares.to(v.dtype), v, total * fade[:, None], input_precision="ieee")
    return total, best, weight


@triton.jit
def damped(
    result: tl.tensor,
    log_weight: tl.tensor,
    sinks: tl.tensor | None,
    gate: tl.tensor | None,
    tokens: tl.tensor,
    heads: tl.tensor,
    GATE_STRIDES: tl.constexpr,
    DIM: tl.constexpr,
) -> tl.tensor:
    """A finished result, less the sink's share and through the gate. All rows name real heads."""
    if sinks is not None:
        sink = tl.load(sinks + heads).to(tl.float32) * LOG2_E
        result *= (1 / (1 + tl.exp2(sink - log_weight)))[:, None]
    if gate is not None:
        starts = gate + tokens.to(tl.int64) * GATE_STRIDES[0] + heads * GATE_STRIDES[1]
        result *= tl.sigmoid(load_heads(starts, heads >= 0, DIM, result.shape[1]).to(tl.float32))
    return result


@triton.jit
def no_keys(ROWS: tl.constexpr, DIM: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    lowest = tl.full((ROWS,), LOWEST, tl.float32)
    return tl.zeros((ROWS, DIM), tl.float32), lowest, tl.zeros((ROWS,), tl.float32)
