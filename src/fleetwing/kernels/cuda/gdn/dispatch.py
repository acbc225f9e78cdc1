"""The `gated_delta` op: launches the chunked and recurrent kernels. See plan.py for terms."""

import torch
from torch import Tensor

from fleetwing.kernels.cuda.device_info import DeviceInfo, ceil_div, power_of_two
from fleetwing.kernels.cuda.gdn.chunked import (
    gdn_conv,
    gdn_norm,
    gdn_scan,
    gdn_solve,
)
from fleetwing.kernels.cuda.gdn.invariant import invariant_gated_delta
from fleetwing.kernels.cuda.gdn.plan import CHUNK, plan_sizes
from fleetwing.kernels.cuda.gdn.recurrent import gdn_recurrent
from fleetwing.ops.delta import DeltaWeights
from fleetwing.ops.recurrent import State, StateView

BLOCKS = 2  # Blocks of tokens in a chunk, for `gdn_conv` and `gdn_norm`.
SCAN_SPARE_BYTES = 24_000  # Shared memory that the scan needs besides its pipeline.


def gated_delta(
    gpu: DeviceInfo, x: Tensor, gates: Tensor, weights: DeltaWeights, state: State, view: StateView
) -> Tensor:
    if gpu.invariant:
        return invariant_gated_delta(gpu, x, gates, weights, state, view)
    spec, tokens, plan = view.spec, len(x), view.plan
    sizes, heads = plan_sizes(spec.dtype, tokens, view.max_runs, view.plain), spec.value_heads
    conv, log_rates, step_bias, norm, eps = weights
    stride, gate_stride = x.stride(0), gates.stride(0)
    shape = (spec.taps, spec.key_heads, heads, spec.key_dim, spec.value_dim)
    key, value = (max(power_of_two(dim), 16) for dim in (spec.key_dim, spec.value_dim))
    padded, chunks = max(key, value), plan[sizes.chunks_at :]
    out = x.new_empty(tokens, heads * spec.value_dim)

    def grid(most: int, each: int) -> tuple[int]:
        """At most `each` programs an SM. They loop over the step's jobs, often far below `most`."""
        return (min(most, each * gpu.multiprocessors),)

    if sizes.chunks:
        qkv = x.new_empty(2 * spec.key_heads + heads, tokens, padded, dtype=torch.float16)
        mixes = qkv.new_empty(heads, tokens, 2, CHUNK)
        decays = x.new_empty(sizes.chunks, heads, 2, CHUNK, dtype=torch.float32)
        gpu.launch(
            gdn_conv,
            grid(sizes.chunks * len(qkv) * BLOCKS, 16),
            *(x, conv, state.inputs, qkv, chunks, tokens, stride, *shape, padded, BLOCKS),
        )
        gpu.launch(
            gdn_solve,
            grid(sizes.chunks * heads, 2),
            *(gates, log_rates, step_bias, qkv, mixes, decays, chunks, tokens, gate_stride),
            *(spec.key_heads, heads, padded, key),
            num_stages=1,
        )
        rows, stages = _scan_tile(gpu, key, value)
        gpu.launch(
            gdn_scan,
            grid(sizes.long_runs * heads * ceil_div(spec.value_dim, rows), 2),
            *(x, qkv, mixes, decays, *state, out, plan[sizes.long_at :], tokens, stride, *shape),
            *(padded, key, rows, stages),
        )
    # A scan of few runs leaves most of the GPU free, so the short runs overlap with it. More warps
    # make this kernel slower.
    gpu.launch(
        gdn_recurrent,
        grid(view.max_runs * heads, 16),
        *(x, gates, conv, log_rates, step_bias, norm, *state, out, plan, plan[sizes.saves_at :]),
        *(stride, gate_stride, eps, *shape, key, value, sizes.chunks > 0),
        num_stages=1,
    )
    if sizes.chunks:
        gpu.launch(
            gdn_norm,
            grid(sizes.chunks * heads * BLOCKS, 16),
            *(x, norm, out, chunks, stride, eps, conv.shape[1], heads, spec.value_dim, value),
            BLOCKS,
        )
    return out


def _scan_tile(gpu: DeviceInfo, key: int, value: int) -> tuple[int, int]:
    """The state rows that each program of `gdn_scan` takes, and its pipeline's depth."""
    rows = min(value, 64 if gpu.hopper else 32)  # Older GPUs hold more operands in registers.
    chunk_bytes = 2 * CHUNK * (2 * key + rows + 2 * CHUNK)
    held = (gpu.shared_bytes - SCAN_SPARE_BYTES) // chunk_bytes
    return rows, max(min(held + (not gpu.hopper), 3), 1)
