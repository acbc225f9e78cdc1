"""The gated delta rule. delta_plan.py says what short runs, long runs and chunks are."""

import torch
from torch import Tensor

from fleetwing.kernels.cuda.card import Card, ceil_div, power_of_two
from fleetwing.kernels.cuda.delta_chunks import (
    delta_convolve,
    delta_finish,
    delta_scan,
    delta_solve,
)
from fleetwing.kernels.cuda.delta_plan import CHUNK, sections
from fleetwing.kernels.cuda.delta_tokens import delta_tokens
from fleetwing.ops.delta import DeltaWeights
from fleetwing.ops.recurrent import State, StateView

BLOCKS = 2  # That a chunk is cut into, for the stages that multiply no matrices.
SCAN_SPARE_BYTES = 24_000  # Of shared memory, beside the chunks that the scan has in flight.


def gated_delta(
    card: Card, x: Tensor, gates: Tensor, weights: DeltaWeights, state: State, view: StateView
) -> Tensor:
    spec, tokens, plan = view.spec, len(x), view.plan
    sizes, heads = sections(spec, tokens, view.max_runs, view.plain), spec.value_heads
    conv, log_rates, step_bias, norm, eps = weights
    stride, gate_stride = x.stride(0), gates.stride(0)
    shape = (spec.taps, spec.key_heads, heads, spec.key_dim, spec.value_dim)
    key, value = (max(power_of_two(dim), 16) for dim in (spec.key_dim, spec.value_dim))
    padded, chunks = max(key, value), plan[sizes.chunks_at :]
    out = x.new_empty(tokens, heads * spec.value_dim)

    def grid(most: int, each: int) -> tuple[int]:
        """Programs share out the work that a step really has, which may be far below the most."""
        return (min(most, each * card.multiprocessors),)

    if sizes.chunks:
        qkv = x.new_empty(2 * spec.key_heads + heads, tokens, padded, dtype=torch.float16)
        mixes = qkv.new_empty(heads, tokens, 2, CHUNK)
        fades = x.new_empty(sizes.chunks, heads, 2, CHUNK, dtype=torch.float32)
        card.launch(
            delta_convolve,
            grid(sizes.chunks * len(qkv) * BLOCKS, 16),
            *(x, conv, state.inputs, qkv, chunks, tokens, stride, *shape, padded, BLOCKS),
        )
        card.launch(
            delta_solve,
            grid(sizes.chunks * heads, 2),
            *(gates, log_rates, step_bias, qkv, mixes, fades, chunks, tokens, gate_stride),
            *(spec.key_heads, heads, padded, key),
            num_stages=1,
        )
        rows, stages = _scan_tile(card, key, value)
        card.launch(
            delta_scan,
            grid(sizes.long_runs * heads * ceil_div(spec.value_dim, rows), 2),
            *(x, qkv, mixes, fades, *state, out, plan[sizes.long_at :], tokens, stride, *shape),
            *(padded, key, rows, stages),
        )
    # A scan of few runs leaves most of the card free, so the short runs go beside it.
    card.launch(
        delta_tokens,
        grid(view.max_runs * heads, 16),
        *(x, gates, conv, log_rates, step_bias, norm, *state, out, plan, plan[sizes.saves_at :]),
        *(stride, gate_stride, eps, *shape, key, value, sizes.chunks > 0),
        num_stages=1,
    )
    if sizes.chunks:
        card.launch(
            delta_finish,
            grid(sizes.chunks * heads * BLOCKS, 16),
            *(x, norm, out, chunks, stride, eps, conv.shape[1], heads, spec.value_dim, value),
            BLOCKS,
        )
    return out


def _scan_tile(card: Card, key: int, value: int) -> tuple[int, int]:
    """Rows of a matrix for each program, and the depth of its pipeline."""
    rows = min(value, 64 if card.hopper else 32)  # Older cards hold more operands in registers.
    chunk_bytes = 2 * CHUNK * (2 * key + rows + 2 * CHUNK)
    held = (card.shared_bytes - SCAN_SPARE_BYTES) // chunk_bytes
    return rows, max(min(held + (not card.hopper), 3), 1)
