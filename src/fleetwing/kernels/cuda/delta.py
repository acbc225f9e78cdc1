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

TUNE = dict(
    tw=4,
    tg=16,
    tr=None,
    cr=32,
    cw=4,
    cg=16,
    sg=3,
    sr=None,
    st=3,
    vd=True,
    rows=64,
    sw=4,
    scg=2,
    scr=None,
    fr=32,
    fg=16,
    only=None,
)


def gated_delta(
    card: Card, x: Tensor, gates: Tensor, weights: DeltaWeights, state: State, view: StateView
) -> Tensor:
    spec, tokens, plan, t = view.spec, len(x), view.plan, TUNE
    sizes, heads = sections(spec, tokens, view.max_runs, view.plain), spec.value_heads
    conv, log_rates, step_bias, norm, eps = weights
    stride, gate_stride = x.stride(0), gates.stride(0)
    shape = (spec.taps, spec.key_heads, heads, spec.key_dim, spec.value_dim)
    key, value = (max(power_of_two(dim), 16) for dim in (spec.key_dim, spec.value_dim))
    padded, chunks = max(key, value), plan[sizes.chunks_at :]
    out = x.new_empty(tokens, heads * spec.value_dim)

    def grid(works: int, each: int) -> tuple[int]:
        """Programs share the work that a step really has, so few are ever idle."""
        return (min(works, each * card.multiprocessors),)

    def launch(kernel, *args, **options):
        if not t["only"] or t["only"] in kernel.__name__:
            card.launch(kernel, *args, **options)

    if sizes.chunks:
        qkv = x.new_empty(2 * spec.key_heads + heads, tokens, padded, dtype=torch.float16)
        mixes = x.new_empty(heads, tokens, 2, CHUNK, dtype=torch.float16)
        fades = x.new_empty(sizes.chunks, heads, 2, CHUNK, dtype=torch.float32)
        launch(
            delta_convolve,
            grid(sizes.chunks * len(qkv) * CHUNK // t["cr"], t["cg"]),
            *(x, conv, state.inputs, qkv, chunks, tokens, stride, *shape, padded, CHUNK // t["cr"]),
            num_warps=t["cw"],
        )
        launch(
            delta_solve,
            grid(sizes.chunks * heads, t["sg"]),
            *(gates, log_rates, step_bias, qkv, mixes, fades, chunks, tokens, gate_stride),
            *(spec.key_heads, heads, padded, key),
            num_stages=1,
            maxnreg=t["sr"],
        )
        rows = min(value, t["rows"] if card.hopper else 32)
        stage_bytes = 2 * CHUNK * (2 * key + rows + 2 * CHUNK)
        stages = min((card.shared_bytes - 24_000) // stage_bytes + (not card.hopper), t["st"])
        launch(
            delta_scan,
            grid(sizes.long_runs * heads * ceil_div(spec.value_dim, rows), t["scg"]),
            *(x, qkv, mixes, fades, *state, out, plan[sizes.long_at :], tokens, stride, *shape),
            *(padded, key, rows, max(stages, 1), t["vd"]),
            num_warps=t["sw"],
            maxnreg=t["scr"],
        )
    launch(
        delta_tokens,
        grid(view.max_runs * heads, t["tg"]),
        *(x, gates, conv, log_rates, step_bias, norm, *state, out, plan, plan[sizes.saves_at :]),
        *(stride, gate_stride, eps, *shape, key, value, sizes.chunks > 0),
        num_warps=t["tw"],
        num_stages=1,
        maxnreg=t["tr"],
    )
    if sizes.chunks:
        launch(
            delta_finish,
            grid(sizes.chunks * heads * CHUNK // t["fr"], t["fg"]),
            *(
                x,
                norm,
                out,
                chunks,
                stride,
                eps,
                conv.shape[1],
                heads,
                spec.value_dim,
                value,
                CHUNK // t["fr"],
            ),
        )
    return out
