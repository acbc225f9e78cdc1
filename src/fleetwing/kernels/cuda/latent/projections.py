"""The kernels before and after absorbed attention, which apply the two halves of `up`.

A program keeps one slice of a head's weight, which it loads while the kernel before it still runs,
and takes the absorbed tokens through it a block at a time. `records` lists them, as in plan.py.
"""

import triton
import triton.language as tl

from fleetwing.kernels.cuda.attention.online_softmax import initial_state
from fleetwing.kernels.cuda.device_info import wait_for_inputs
from fleetwing.kernels.cuda.latent.rows import (
    copy_rotated,
    load_rows,
    padded,
    store_rows,
    write_cache,
)


@triton.jit(do_not_specialize=["count", "parts"])
def store_and_absorb(
    q: tl.tensor,
    kv: tl.tensor,
    up: tl.tensor,
    absorbed: tl.tensor,
    latents: tl.tensor,
    scales: tl.tensor | None,
    rope_keys: tl.tensor,
    slots: tl.tensor,
    rope: tl.tensor,
    positions: tl.tensor,
    records: tl.tensor,
    count: int,
    parts: int,
    q_stride: int,
    kv_stride: int,
    norm_weight: tl.tensor | None,
    EPS: tl.constexpr,
    OFFSET: tl.constexpr,
    HEADS: tl.constexpr,
    RANK: tl.constexpr,
    ROPE: tl.constexpr,
    NOPE: tl.constexpr,
    VALUE: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STORED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Fill `absorbed`, [absorbed tokens, HEADS, RANK + ROPE], and cache all `count` tokens.

    A head has a program for each COLUMNS of its absorbed query and one for its rotated part, and
    `parts` such sets share the tokens. The remaining programs each store STORED tokens.
    """
    SLICES: tl.constexpr = (RANK + COLUMNS - 1) // COLUMNS
    EACH: tl.constexpr = HEADS * (SLICES + 1)
    program = tl.program_id(0)
    if program >= parts * EACH:
        own = ((program - parts * EACH) * STORED + tl.arange(0, STORED)).to(tl.int64)
        exists, r = own < count, tl.arange(0, padded(RANK))[None, :]
        slot, position = tl.load(slots + own, exists, 0), tl.load(positions + own, exists, 0)
        gain = 1.0
        if norm_weight is not None:
            gain = tl.load(norm_weight + r, r < RANK, 0.0).to(tl.float32) + OFFSET
        wait_for_inputs(PDL)
        x = load_rows(kv + own * kv_stride, exists, RANK).to(tl.float32)
        keys, stored = kv + own * kv_stride + RANK, rope_keys + slot.to(tl.int64) * ROPE
        copy_rotated(keys, stored, exists, rope, position, ROPE, INTERLEAVED)
        x *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / RANK + EPS) * gain
        write_cache(latents, scales, slot, x.to(kv.dtype.element_ty), exists, RANK)
    else:
        head, piece = program % EACH // (SLICES + 1), program % (SLICES + 1)
        columns, d = piece * COLUMNS + tl.arange(0, COLUMNS)[None, :], tl.arange(0, padded(NOPE))
        weights = up + (head * (NOPE + VALUE) + d[:, None]) * RANK + columns
        weight = tl.load(weights, (d[:, None] < NOPE) & (columns < RANK), 0.0)
        total, first = tl.load(records - 1), program // EACH * TOKENS
        i = first + tl.arange(0, TOKENS)
        tokens = tl.load(records + 4 * i, i < total, 0)
        places = tl.load(positions + tokens)
        wait_for_inputs(PDL)
        for _ in range(first, total, parts * TOKENS):
            sources = q + tokens.to(tl.int64) * q_stride + head * (NOPE + ROPE)
            targets, valid = absorbed + (i.to(tl.int64) * HEADS + head) * (RANK + ROPE), i < total
            if piece == SLICES:
                copy_rotated(sources + NOPE, targets + RANK, valid, rope, places, ROPE, INTERLEAVED)
            else:
                y = tl.dot(load_rows(sources, valid, NOPE), weight, input_precision="ieee")
                tl.store(targets[:, None] + columns, y, valid[:, None] & (columns < RANK))
            i += parts * TOKENS
            tokens = tl.load(records + 4 * i, i < total, 0)
            places = tl.load(positions + tokens, i < total, 0)


@triton.jit
def _own_partials(
    records: tl.tensor, start: tl.tensor, total: tl.tensor, TOKENS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A block of absorbed tokens: (each token, its first and end partial, the block's two)."""
    i = start + tl.arange(0, TOKENS)
    ends = tl.load(records + 4 * tl.minimum(i + 1, total) + 3)
    firsts = tl.load(records + 4 * tl.minimum(i, total) + 3)
    first = tl.load(records + 4 * tl.minimum(start, total) + 3)
    end = tl.load(records + 4 * tl.minimum(start + TOKENS, total) + 3)
    return tl.load(records + 4 * tl.minimum(i, total)), firsts, ends, first, end


@triton.jit
def _merge_as_attention(
    partials: tl.tensor,
    partial_lse: tl.tensor,
    firsts: tl.tensor,
    ends: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    head: tl.tensor,
    HEADS: tl.constexpr,
    RANK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Each token's weighted sum of its partials, and the sum of the weights.

    This is attention whose scores are the LSEs of a token's own partials. So it runs on the tensor
    cores, equally fast for one token with many partials and for many with one.
    """
    acc, row_max, row_sum = initial_state(firsts.shape[0], padded(RANK))
    for block in range(first, end, BLOCK):
        i = block + tl.arange(0, BLOCK)
        offsets = i.to(tl.int64) * HEADS + head
        values = load_rows(partials + offsets * RANK, i < end, RANK)
        lse = tl.load(partial_lse + offsets, i < end, 0.0)
        own = (firsts[:, None] <= i[None, :]) & (i[None, :] < ends[:, None])
        scores = tl.where(own, lse[None, :], float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        shares = tl.exp2(scores - new_max[:, None]).to(values.dtype)
        rescale = tl.exp2(row_max - new_max)
        row_max, row_sum = new_max, row_sum * rescale + tl.sum(shares.to(tl.float32), 1)
        acc = tl.dot(shares, values, acc * rescale[:, None], input_precision="ieee")
    return acc, row_sum


@triton.jit
def _merge_in_order(
    partials: tl.tensor,
    partial_lse: tl.tensor,
    firsts: tl.tensor,
    ends: tl.tensor,
    head: tl.tensor,
    HEADS: tl.constexpr,
    RANK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The same, one partial at a time, so that it does not matter where a token's partials lie."""
    acc, row_max, row_sum = initial_state(firsts.shape[0], padded(RANK))
    for i in range(tl.max(ends - firsts)):
        offsets, exists = (firsts + i).to(tl.int64) * HEADS + head, firsts + i < ends
        values = load_rows(partials + offsets * RANK, exists, RANK).to(tl.float32)
        lse = tl.load(partial_lse + offsets, exists, float("-inf"))
        new_max = tl.maximum(row_max, lse)
        share, rescale = tl.exp2(lse - new_max), tl.exp2(row_max - new_max)
        row_max, row_sum = new_max, tl.fma(row_sum, rescale, share)
        acc = tl.fma(values, share[:, None], acc * rescale[:, None])
    return acc, row_sum


@triton.jit
def merge_and_project(
    partials: tl.tensor,
    partial_lse: tl.tensor,
    up: tl.tensor,
    out: tl.tensor,
    records: tl.tensor,
    HEADS: tl.constexpr,
    RANK: tl.constexpr,
    NOPE: tl.constexpr,
    VALUE: tl.constexpr,
    OUT: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
    INVARIANT: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Merge the absorbed tokens' partials, and project them to `out`, [tokens, HEADS, OUT]."""
    SLICES: tl.constexpr = (VALUE + COLUMNS - 1) // COLUMNS
    head, first_column = tl.program_id(0) // SLICES, tl.program_id(0) % SLICES * COLUMNS
    columns = first_column + tl.arange(0, COLUMNS)
    weight = load_rows(up + (head * (NOPE + VALUE) + NOPE + columns) * RANK, columns < VALUE, RANK)
    total, stride = tl.load(records - 1), tl.num_programs(1) * TOKENS
    tokens, firsts, ends, first, end = _own_partials(
        records, tl.program_id(1) * TOKENS, total, TOKENS
    )
    wait_for_inputs(PDL)
    for start in range(tl.program_id(1) * TOKENS, total, stride):
        if INVARIANT:
            acc, row_sum = _merge_in_order(partials, partial_lse, firsts, ends, head, HEADS, RANK)
        else:
            acc, row_sum = _merge_as_attention(
                partials, partial_lse, firsts, ends, first, end, head, HEADS, RANK, BLOCK
            )
        valid = firsts < ends
        merged = (acc * (1 / tl.where(valid, row_sum, 1.0))[:, None]).to(weight.dtype)
        targets = out + (tokens.to(tl.int64) * HEADS + head) * OUT + first_column
        y = tl.dot(merged, weight.T, input_precision="ieee")
        store_rows(targets, y, valid, VALUE - first_column)
        tokens, firsts, ends, first, end = _own_partials(records, start + stride, total, TOKENS)
