"""The `selective_scan` op: launches the chunked and recurrent kernels, or the invariant scan."""

import math

import torch
from torch import Tensor

from fleetwing.kernels.cuda.device_info import DeviceInfo, ceil_div, power_of_two
from fleetwing.kernels.cuda.gdn.plan import CHUNK, plan_sizes
from fleetwing.kernels.cuda.gdn.token_scan import Columns, launch_token_scan
from fleetwing.kernels.cuda.mamba.chunked import mamba_mix, mamba_scan
from fleetwing.kernels.cuda.mamba.recurrent import WIDENED, mamba_prepare, mamba_recurrent
from fleetwing.ops.mamba import ScanWeights, scan_groups
from fleetwing.ops.recurrent import RunsView

# Of a state, for each program. It is one warp, since more would trade their sums and operands
# through shared memory.
RECURRENT_CELLS = 1024
SHARERS = 4  # The most heads for which `mamba_mix` uses one product of C and B.
SCAN_SPARE_BYTES = 24_000  # Shared memory that the scan needs besides its pipeline.


def selective_scan(
    gpu: DeviceInfo,
    x: Tensor,
    steps: Tensor,
    weights: ScanWeights,
    matrices: Tensor,
    view: RunsView,
) -> Tensor:
    tokens, plan, (_, heads, head_dim, state_dim) = len(x), view.plan, matrices.shape
    sizes = plan_sizes(str(x.dtype).removeprefix("torch."), tokens, view.max_runs, view.plain)
    groups, out = scan_groups(x, matrices), x.new_empty(tokens, heads * head_dim)
    value, state = (max(power_of_two(dim), 16) for dim in (head_dim, state_dim))
    shape = (heads, head_dim, groups, state_dim, state)
    *by_head, (low, high) = weights
    stepping = (steps.stride(0), low if low > 0 else None, high if high < math.inf else None)

    if gpu.invariant:
        wide = x.new_empty(x.shape, dtype=torch.float32)
        gates, values = wide.new_empty(tokens, heads, 2), heads * head_dim
        gpu.launch(
            mamba_prepare,
            (tokens, ceil_div(x.shape[1], WIDENED.value)),
            *(x, steps, weights.log_rates, weights.step_bias, wide, gates, *stepping, x.shape[1]),
            *(heads, power_of_two(heads)),
        )
        columns = Columns(values + groups * state_dim, values, 0, groups)
        launch_token_scan(
            gpu, wide, columns, gates, weights.skip, matrices, out, plan, sizes, view.max_runs
        )
        return out

    def grid(most: int, each: int) -> tuple[int]:
        """At most `each` programs an SM. They loop over the step's jobs, often far below `most`."""
        return (min(most, each * gpu.multiprocessors),)

    rows = min(value, max(RECURRENT_CELLS // state, 1))
    gpu.launch(
        mamba_recurrent,
        grid(view.max_runs * heads * ceil_div(head_dim, rows), 32),
        *(x, steps, *by_head, matrices, out, plan, plan[sizes.saves_at :], *stepping, *shape, rows),
        num_warps=1,
        num_stages=1,
    )
    if not sizes.chunks:
        return out

    mixes = x.new_empty(heads, tokens, CHUNK)
    decays = x.new_empty(sizes.chunks, heads, 2, CHUNK, dtype=torch.float32)
    sharers = math.gcd(heads // groups, SHARERS)
    gpu.launch(
        mamba_mix,
        grid(sizes.chunks * heads // sharers, 16),
        *(x, steps, *by_head, mixes, decays, plan[sizes.chunks_at :], tokens, *stepping, *shape),
        sharers,
        num_stages=1,
    )
    rows = min(value, 64 if gpu.hopper else 32)  # Older GPUs hold more operands in registers.
    held = (gpu.shared_bytes - SCAN_SPARE_BYTES) // (2 * CHUNK * (2 * state + rows + CHUNK))
    gpu.launch(
        mamba_scan,
        grid(sizes.long_runs * heads * ceil_div(head_dim, rows), 4),
        *(x, mixes, decays, matrices, out, plan[sizes.long_at :], tokens, *shape, rows),
        max(min(held + (not gpu.hopper), 3), 1),
        num_warps=4 if state <= 128 else 8,
    )
    return out
