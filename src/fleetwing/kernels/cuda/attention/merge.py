"""Merges a token's partials into its attention. See plan.py for terms."""

import triton
import triton.language as tl

from fleetwing.kernels.cuda.attention.online_softmax import apply_sink_and_gate, initial_state
from fleetwing.kernels.cuda.device_info import wait_for_inputs


@triton.jit
def merge_partials(
    partials: tl.tensor,
    partial_lse: tl.tensor,
    out: tl.tensor,
    token: tl.tensor,
    kv_head: tl.tensor,
    first_partial: tl.tensor,
    count: tl.tensor,
    sinks: tl.tensor | None,
    gate: tl.tensor | None,
    GATE_STRIDES: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_GROUP: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Merge a token's `count` partials for one KV head, BLOCK at a time, into `out`."""
    g, d = tl.arange(0, PADDED_GROUP), tl.arange(0, PADDED_DIM)
    heads = kv_head * GROUP + tl.minimum(g, GROUP - 1)
    acc, row_max, row_sum = initial_state(PADDED_GROUP, PADDED_DIM)
    for start in range(0, count, BLOCK):
        i = start + tl.arange(0, BLOCK)[:, None]
        offsets, mask = (first_partial + i) * HEADS + heads[None, :], i < count
        lse = tl.load(partial_lse + offsets, mask, float("-inf"), cache_modifier=".cg")
        wanted = mask[:, :, None] & (d < DIM)[None, None, :]
        values = tl.load(
            partials + offsets[:, :, None] * DIM + d, wanted, 0.0, cache_modifier=".cg"
        )
        new_max = tl.maximum(row_max, tl.max(lse, 0))
        probs, rescale = tl.exp2(lse - new_max[None, :]), tl.exp2(row_max - new_max)
        acc = acc * rescale[:, None] + tl.sum(values * probs[:, :, None], 0)
        row_max, row_sum = new_max, row_sum * rescale + tl.sum(probs, 0)
    result, merged_lse = acc / row_sum[:, None], row_max + tl.log2(row_sum)
    final = apply_sink_and_gate(result, merged_lse, sinks, gate, token, heads, GATE_STRIDES, DIM)
    starts = out + (token.to(tl.int64) * HEADS + heads) * DIM
    tl.store(starts[:, None] + d, final, (g < GROUP)[:, None] & (d < DIM))


@triton.jit(do_not_specialize=["members_at", "counts_at"])
def merge_members(
    plan: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    partial_lse: tl.tensor,
    members_at: int,
    counts_at: int,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_GROUP: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    MERGED: tl.constexpr,
    sinks: tl.tensor | None,
    gate: tl.tensor | None,
    GATE_STRIDES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Merge the partials of the tokens that share a prefix. A job is a member and a KV head."""
    jobs = tl.load(plan + counts_at - 1) * KV_HEADS
    # Idle programs exit at once, but one must wait, as device_info.py explains.
    if (jobs == 0) & (tl.program_id(0) == 0):
        wait_for_inputs(PDL, EARLY=True)
    for job in range(tl.program_id(0), jobs, tl.num_programs(0)):
        member = plan + members_at + 2 * (job // KV_HEADS)
        token, first_partial = tl.load(member), tl.load(member + 1)
        count = tl.load(plan + counts_at + job // KV_HEADS)
        wait_for_inputs(PDL, EARLY=True)
        merge_partials(
            partials, partial_lse, out, token, job % KV_HEADS, first_partial, count,
            sinks, gate, GATE_STRIDES,
            KV_HEADS * GROUP, GROUP, DIM, PADDED_GROUP, PADDED_DIM, MERGED,
        )  # fmt: skip
