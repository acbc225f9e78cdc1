"""The batch-invariant `gated_delta`: `scan_tokens`, and the kernels before and after it.

Every run counts as short, and the plan ends with each token's run, or -1 for padding.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fleetwing.kernels.cuda.device_info import DeviceInfo, ceil_div, power_of_two, wait_for_inputs
from fleetwing.kernels.cuda.gdn.plan import plan_sizes
from fleetwing.kernels.cuda.gdn.recurrent import L2_EPS, load_rows, silu, softplus
from fleetwing.kernels.cuda.gdn.token_scan import Columns, launch_token_scan
from fleetwing.ops.delta import DeltaWeights
from fleetwing.ops.recurrent import State, StateView

TOKENS = tl.constexpr(8)  # For each program of `gdn_prepare` and `gdn_finish`.
SEARCHED = tl.constexpr(512)  # Tokens among which `gdn_save_windows` looks for saves at once.


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["owners"])
def gdn_prepare(
    x: tl.tensor,
    raw_gates: tl.tensor,
    conv: tl.tensor,
    log_rates: tl.tensor,
    step_bias: tl.tensor,
    inputs: tl.tensor,
    qkv: tl.tensor,
    gates: tl.tensor,
    runs: tl.tensor,
    owners: tl.tensor,
    tokens: int,
    STRIDE: tl.constexpr,
    GATE_STRIDE: tl.constexpr,
    TAPS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PADDED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Convolve one head of q, k or v into `qkv`. A value head also fills its part of `gates`."""
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    CHANNELS: tl.constexpr = 2 * KEYS + HEADS * VALUE_DIM
    WIDTH: tl.constexpr = 2 * KEY_DIM + VALUE_DIM
    token = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None]).to(tl.int64)
    head, i = tl.program_id(1), tl.arange(0, PADDED)[None, :]
    owner = tl.load(owners + token, token < tokens, -1)
    valid, value_head = owner >= 0, head - 2 * KEY_HEADS
    first, source = tl.load(runs + 1 + 3 * owner, valid, 0), tl.load(runs + 3 + 3 * owner, valid, 0)
    is_value = value_head >= 0
    channel = tl.where(is_value, 2 * KEYS + value_head * VALUE_DIM, head * KEY_DIM) + i
    inside = i < tl.where(is_value, VALUE_DIM, KEY_DIM)
    state_head = tl.where(is_value, value_head, head % KEY_HEADS * (HEADS // KEY_HEADS))
    past = inputs + (source.to(tl.int64) * HEADS + state_head) * ((TAPS - 1) * WIDTH)
    past += tl.minimum(head // KEY_HEADS, 2) * KEY_DIM + i
    taps = load_rows(conv + channel, inside, TAPS, CHANNELS)
    wait_for_inputs(PDL)
    y = tl.zeros((TOKENS, PADDED), tl.float32)
    for tap in tl.static_range(TAPS):
        earlier = token - (TAPS - 1 - tap)
        is_new, mask = earlier >= first, valid & inside
        new = tl.load(x + earlier * STRIDE + channel, mask & is_new, 0.0)
        old = tl.load(past + (token - first + tap) * WIDTH, mask & ~is_new & (source > 0), 0.0)
        y += tl.where(is_new, new, old).to(tl.float32) * taps[tap]
    y = silu(y)
    if is_value:
        raw = raw_gates + token * GATE_STRIDE + value_head
        step = tl.load(raw + HEADS, valid, 0.0).to(tl.float32) + tl.load(step_bias + value_head)
        own = gates + (token * HEADS + value_head) * 2
        tl.store(own, tl.exp(-tl.exp(tl.load(log_rates + value_head)) * softplus(step)), valid)
        tl.store(own + 1, tl.sigmoid(tl.load(raw, valid, 0.0).to(tl.float32)), valid)
    else:
        scale = tl.where(head < KEY_HEADS, KEY_DIM**-0.5, 1.0)
        y *= tl.rsqrt(tl.sum(y * y, 1, keep_dims=True) + L2_EPS) * scale
    tl.store(qkv + token * CHANNELS + channel, y, valid & inside)


@triton.jit(do_not_specialize_on_alignment=["saves"])
def gdn_save_windows(
    x: tl.tensor,
    inputs: tl.tensor,
    runs: tl.tensor,
    saves: tl.tensor,
    STRIDE: tl.constexpr,
    TAPS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Save the convolution's window wherever `saves` asks. A job is one run and one value head."""
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    WIDTH: tl.constexpr = 2 * KEY_DIM + VALUE_DIM
    PAST: tl.constexpr = TAPS - 1
    i, r = tl.arange(0, PADDED_WIDTH), tl.arange(0, SEARCHED)
    inside, part = i < WIDTH, tl.minimum(i // KEY_DIM, 2)
    wait_for_inputs(PDL)
    for job in range(tl.program_id(0), tl.load(runs) * HEADS, tl.num_programs(0)):
        run, head = runs + 1 + job // HEADS * 3, job % HEADS
        first, count, source = tl.load(run), tl.load(run + 1), tl.load(run + 2).to(tl.int64)
        within = tl.where(part < 2, head // (HEADS // KEY_HEADS) * KEY_DIM, head * VALUE_DIM)
        new = x + first.to(tl.int64) * STRIDE + part * (KEYS - KEY_DIM) + within + i
        own = inputs + head * (PAST * WIDTH) + i
        past = load_rows(own + source * (HEADS * PAST * WIDTH), inside & (source > 0), PAST, WIDTH)
        tl.debug_barrier()  # A save may overwrite what another thread has just read.
        for start in range(0, count, SEARCHED):
            pending = tl.load(saves + first + start + r, start + r < count, 0) > 0
            for _ in range(tl.sum(pending.to(tl.int32))):
                found = tl.min(tl.where(pending, r, SEARCHED))
                pending &= r != found
                slot = tl.load(saves + first + start + found).to(tl.int64)
                for tap in tl.static_range(PAST):
                    at = (start + found + 1 - PAST + tap).to(tl.int64)
                    row = tl.load(new + at * STRIDE, inside & (at >= 0), 0.0).to(tl.float32)
                    for old in tl.static_range(PAST):
                        row = tl.where(at == old - PAST, past[old], row)
                    tl.store(own + (slot * (HEADS * PAST) + tap) * WIDTH, row, inside)


@triton.jit(do_not_specialize=["tokens"])
def gdn_finish(
    x: tl.tensor,
    norm: tl.tensor,
    out: tl.tensor,
    tokens: int,
    STRIDE: tl.constexpr,
    EPS: tl.constexpr,
    CHANNELS: tl.constexpr,
    HEADS: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PADDED_VALUE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The gated RMSNorm of one head of `out`, in place."""
    token = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None]).to(tl.int64)
    j = tl.arange(0, PADDED_VALUE)[None, :]
    at, mask = tl.program_id(1) * VALUE_DIM + j, (token < tokens) & (j < VALUE_DIM)
    scale = tl.load(norm + j, j < VALUE_DIM, 0.0).to(tl.float32)
    wait_for_inputs(PDL)
    ptrs = out + token * (HEADS * VALUE_DIM) + at
    read = tl.load(ptrs, mask, 0.0).to(tl.float32)
    z = tl.load(x + token * STRIDE + CHANNELS + at, mask, 0.0).to(tl.float32)
    read *= tl.rsqrt(tl.sum(read * read, 1, keep_dims=True) / VALUE_DIM + EPS) * scale
    tl.store(ptrs, read * silu(z), mask)


def invariant_gated_delta(
    gpu: DeviceInfo, x: Tensor, gates: Tensor, weights: DeltaWeights, state: State, view: StateView
) -> Tensor:
    spec, tokens, plan = view.spec, len(x), view.plan
    sizes, heads = plan_sizes(spec.dtype, tokens, view.max_runs, True), spec.value_heads
    conv, log_rates, step_bias, norm, eps = weights
    shape = (spec.taps, spec.key_heads, heads, spec.key_dim, spec.value_dim)
    keys, channels = spec.key_heads * spec.key_dim, conv.shape[1]
    blocks = ceil_div(tokens, TOKENS.value)
    qkv = x.new_empty(tokens, channels, dtype=torch.float32)
    factors, out = qkv.new_empty(tokens, heads, 2), x.new_empty(tokens, heads * spec.value_dim)
    gpu.launch(
        gdn_prepare,
        (blocks, 2 * spec.key_heads + heads),
        *(x, gates, conv, log_rates, step_bias, state.inputs, qkv, factors, plan),
        *(plan[sizes.size :], tokens, x.stride(0), gates.stride(0), *shape),
        power_of_two(max(spec.key_dim, spec.value_dim)),
    )
    gpu.launch(
        gdn_save_windows,
        (min(view.max_runs * heads, 16 * gpu.multiprocessors),),
        *(x, state.inputs, plan, plan[sizes.saves_at :], x.stride(0), *shape),
        power_of_two(2 * spec.key_dim + spec.value_dim),
        num_warps=2,
    )
    columns = Columns(0, keys, 2 * keys, spec.key_heads)
    launch_token_scan(
        gpu, qkv, columns, factors, None, state.matrices, out, plan, sizes, view.max_runs
    )
    gpu.launch(
        gdn_finish,
        (blocks, heads),
        *(x, norm, out, tokens, x.stride(0), eps, channels, heads, spec.value_dim),
        power_of_two(spec.value_dim),
    )
    return out
