"""The FlashAttention inner loop, shared by the prefill and decode kernels.

The query heads of one KV head are rows of the same matrix, so keys and values are read once for the
group. Scores are in base 2: SCALE and SOFTCAP include a factor of log2(e).
"""

import triton
import triton.language as tl

from fleetwing.kernels.cuda.quant.formats import widen

LOWEST = tl.constexpr(-1e30)  # Unlike -inf, it can be subtracted from itself.
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def load_heads(
    starts: tl.tensor, valid: tl.tensor, DIM: tl.constexpr, PADDED_DIM: tl.constexpr
) -> tl.tensor:
    """Load one head from each of the pointers `starts` -> [rows, PADDED_DIM], zero where masked."""
    d = tl.arange(0, PADDED_DIM)[None, :]
    mask = valid[:, None] if DIM == PADDED_DIM else valid[:, None] & (d < DIM)
    return tl.load(starts[:, None] + d, mask, 0.0, eviction_policy="evict_first")


@triton.jit
def online_softmax(
    state: "tuple[tl.tensor, tl.tensor, tl.tensor]",
    q: tl.tensor,
    cache: tl.tensor,
    scales: tl.tensor | None,
    head_entry: tl.tensor,
    slots: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    last_key: tl.tensor | None,
    SCALE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    WINDOW: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    AHEAD: tl.constexpr = False,
    oldest: tl.tensor | None = None,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Fold keys [first, end) into `state`: (acc [rows, dim], row_max [rows], row_sum [rows]).

    `q` is [rows, padded dim], and `slots` points to the request's slot for each position. `scales`
    holds an 8-bit cache's scale for each key and value. `last_key` is the last key that each row
    may see. None means no masking, and the range must then be whole blocks. AHEAD loads slots one
    iteration early, for a loop that Triton does not pipeline. Keys before `oldest` are not read.
    """
    acc, row_max, row_sum = state
    if AHEAD:
        following = first + tl.arange(0, BLOCK)
        prefetched = tl.load(slots + following, following < end, 0)
    for start in range(first, end, BLOCK):
        keys = start + tl.arange(0, BLOCK)
        valid = keys < end if last_key is not None else keys == keys
        if oldest is not None:
            valid &= keys >= oldest
        # The cache is indexed in entries of DIM numbers: a head's key, then its value.
        if AHEAD:
            own = prefetched
            prefetched = tl.load(slots + keys + BLOCK, keys + BLOCK < end, 0)
        else:
            own = tl.load(slots + keys, valid, 0)
        entries = own.to(tl.int64) * (2 * KV_HEADS) + head_entry
        k = widen(load_heads(cache + entries * DIM, valid, DIM, q.shape[1]), q.dtype)
        scores = tl.dot(q, k.T, input_precision="ieee") * SCALE
        if scales is not None:
            scores *= tl.load(scales + entries, valid, 0.0)[None, :]
        if SOFTCAP > 0:
            scores = SOFTCAP * (2 * tl.sigmoid(scores * (2 / SOFTCAP)) - 1)
        if last_key is not None:
            visible = keys[None, :] <= last_key[:, None]
            if WINDOW:
                visible &= keys[None, :] > last_key[:, None] - WINDOW
            scores = tl.where(visible, scores, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        probs, rescale = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)
        row_max, row_sum = new_max, row_sum * rescale + tl.sum(probs, 1)
        v = widen(load_heads(cache + entries * DIM + DIM, valid, DIM, q.shape[1]), q.dtype)
        if scales is not None:
            v = (v * tl.load(scales + entries + 1, valid, 0.0)[:, None]).to(q.dtype)
        acc = tl.dot(probs.to(v.dtype), v, acc * rescale[:, None], input_precision="ieee")
    return acc, row_max, row_sum


@triton.jit
def apply_sink_and_gate(
    result: tl.tensor,
    lse: tl.tensor,
    sinks: tl.tensor | None,
    gate: tl.tensor | None,
    tokens: tl.tensor,
    heads: tl.tensor,
    GATE_STRIDES: tl.constexpr,
    DIM: tl.constexpr,
) -> tl.tensor:
    """Scale a final result, [rows, dim], for the attention sink and the sigmoid output gate.

    The sink is one more logit in the softmax's denominator. Every row of `heads` must be in range.
    """
    if sinks is not None:
        sink = tl.load(sinks + heads).to(tl.float32) * LOG2_E
        result *= (1 / (1 + tl.exp2(sink - lse)))[:, None]
    if gate is not None:
        starts = gate + tokens.to(tl.int64) * GATE_STRIDES[0] + heads * GATE_STRIDES[1]
        result *= tl.sigmoid(load_heads(starts, heads >= 0, DIM, result.shape[1]).to(tl.float32))
    return result


@triton.jit
def initial_state(ROWS: tl.constexpr, DIM: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The state of `online_softmax` before any key."""
    lowest = tl.full((ROWS,), LOWEST, tl.float32)
    return tl.zeros((ROWS, DIM), tl.float32), lowest, tl.zeros((ROWS,), tl.float32)
