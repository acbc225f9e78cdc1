"""A test case for each op. It builds inputs, and returns a call that gives all the op's outputs."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fleetwing.core.cache import StateSpec
from fleetwing.core.request import Sampling
from fleetwing.ops import (
    activation,
    branches,
    experts,
    heads,
    images,
    logits,
    lora,
    pointwise,
    rope,
    routing,
    sampling,
    table,
)
from fleetwing.ops.attention import CacheView, Layout, attend, attend_gated, plan_attention
from fleetwing.ops.cache import empty_cache
from fleetwing.ops.calibrated_kv import prepare_heads_calibrated
from fleetwing.ops.delta import DeltaWeights, gated_delta
from fleetwing.ops.linear import linear
from fleetwing.ops.masked_attention import attend_masked
from fleetwing.ops.norm import rms_norm
from fleetwing.ops.qkv_attention import AttentionParams, attend_qkv
from fleetwing.ops.quantized import Quantized, dense
from fleetwing.ops.recurrent import Runs, StateView, empty_state, plan_recurrence
from fleetwing.ops.sampling import encode_settings
from fleetwing.ops.sink_attention import attend_or_sink
from fleetwing.platforms.conformance import drafts, encoder, latent, mamba
from fleetwing.platforms.conformance.inputs import (
    CONTEXT,
    EXPERTS,
    HEAD_DIM,
    HEADS,
    HIDDEN,
    KV_HEADS,
    VOCAB,
    Call,
    CaseInputs,
)


def _with_output(target: Tensor, call: Call) -> Call:
    """Make `call` also return `target`, which it changes in place."""
    return lambda: (call(), target)


def _linear(inputs: CaseInputs) -> Call:
    x, bias, norm, residual = inputs.rows(), inputs.floats(2 * HIDDEN), inputs.norm(), inputs.rows()
    up, down, head = (inputs.weight(rows, HIDDEN) for rows in (2 * HIDDEN, HIDDEN, VOCAB))
    out = inputs.logits()
    return lambda: (
        linear(x, up, bias, norm=norm, gate="silu"),
        linear(x, down, residual=residual),
        linear(x, head, norm=norm, out=out),
        out,
    )


def _embed(inputs: CaseInputs) -> Call:
    ids, tied = inputs.picks(VOCAB), inputs.weight(VOCAB, HIDDEN)
    own = inputs.pack_embedding(inputs.matrix(VOCAB, HIDDEN))
    return lambda: (table.embed(ids, tied), table.embed(ids, own))


def _experts(inputs: CaseInputs, op: Callable[..., Tensor] = experts.experts) -> Call:
    ids = torch.stack([inputs.picks(EXPERTS, 2) for _ in range(inputs.tokens)])
    shares = inputs.floats(inputs.tokens, 2, dtype=torch.float32).softmax(1)
    gated = op is not experts.squared_relu_experts
    stacks = inputs.weight(EXPERTS, 256 * (1 + gated), HIDDEN), inputs.weight(EXPERTS, HIDDEN, 256)
    fused: dict[str, Any] = {"norm": inputs.norm(), "residual": inputs.rows()}
    more: tuple[Any, ...] = ("silu",) if gated else ()
    if op is experts.clamped_experts:
        more = 4 * inputs.floats(EXPERTS, 512), inputs.floats(EXPERTS, HIDDEN)
    if op is experts.local_experts:  # Other ranks' experts lie on both sides of these.
        ids, more = 2 * ids - 2, ((None, None), "silu", False, 2 * EXPERTS)
    return partial(op, inputs.rows(), ids, shares, *stacks, *more, **fused)


def _empty_logits(inputs: CaseInputs) -> Call:
    x, router = inputs.rows(), inputs.weight(64, HIDDEN)
    return lambda: linear(x, router, out=routing.empty_logits(x, 64))


def _route_grouped(inputs: CaseInputs) -> Call:
    scores = inputs.floats(inputs.tokens, 24, dtype=torch.float32)
    bias = inputs.floats(24, dtype=torch.float32) / 4
    v2 = routing.Routing(False, 16.0, groups=4, top_groups=2, group_best=1)
    return lambda: (
        routing.route_grouped(scores, bias, 5, True, routing.Routing(True, 2.5, 1e-6, 4, 2), 2),
        routing.route_grouped(scores, None, 3, False, v2, 0),
    )


def _norm_across_heads(inputs: CaseInputs) -> Call:
    norm, alone, split = inputs.norm(400), inputs.rows(), inputs.rows()
    squares = inputs.floats(inputs.tokens, 2, dtype=torch.float32).exp()

    def call() -> tuple[Tensor, Tensor]:
        heads.norm_across_heads(alone, norm, 300, None, 1)
        heads.norm_across_heads(split, norm, 300, squares, 2)
        return alone, split

    return call


def _route(inputs: CaseInputs, weigh: bool = False) -> Call:
    scores = (
        torch.stack([inputs.picks(16, 16) for _ in range(inputs.tokens)]).to(inputs.dtype) / 4
    )  # No ties.
    if weigh:
        return partial(experts.route_and_weigh, scores, 13, 2, True, inputs.floats(13), True)
    return partial(experts.route, scores, 2, True)


def _cache_view(inputs: CaseInputs) -> CacheView:
    """A step over the last tokens of one request, whose slots are scattered."""
    spec = inputs.spec()
    entry = np.array([[0], [CONTEXT - inputs.tokens], [inputs.tokens], [0]], np.int32)
    layout = Layout(
        entry[0], entry[1], entry[2], entry[3], [], inputs.tokens, 1, inputs.tokens == 1
    )
    slots, plan = inputs.picks(CONTEXT, CONTEXT)[None], inputs.ints(plan_attention(layout, spec))
    return CacheView(spec, slots, slots[0, -inputs.tokens :].clone(), plan, 1, layout.plain)


def _attend(inputs: CaseInputs) -> Call:
    return partial(attend, inputs.queries(), inputs.cache(), _cache_view(inputs), 0.125)


def _attend_masked(inputs: CaseInputs) -> Call:
    visible = inputs.rows(CONTEXT) > -0.5
    return partial(attend_masked, inputs.queries(), inputs.cache(), visible, 0.125, 0.0, None)


def _rope_and_store(inputs: CaseInputs) -> Call:
    angles = inputs.floats(CONTEXT, HEAD_DIM // 2, dtype=torch.float32)
    qkv, cache = inputs.rows((HEADS + 2 * KV_HEADS) * HEAD_DIM), inputs.cache()
    places = (
        inputs.picks(CONTEXT),
        inputs.picks(CONTEXT),
        torch.cat([angles.cos(), angles.sin()], 1),
    )
    norms = inputs.norm(HEAD_DIM), inputs.norm(HEAD_DIM)
    return _with_output(cache, partial(rope.rope_and_store, qkv, cache, *places, *norms))


def _rows_and_positions(inputs: CaseInputs) -> tuple[Tensor, Tensor]:
    """Those of the step that `_cache_view` plans."""
    positions = np.arange(CONTEXT - inputs.tokens, CONTEXT)
    return inputs.ints(np.zeros(inputs.tokens)), inputs.ints(positions)


def _attend_or_sink(inputs: CaseInputs) -> Call:
    where = _rows_and_positions(inputs)
    sinks = inputs.floats(HEADS, dtype=torch.float32) + 3
    return partial(
        attend_or_sink, inputs.queries(), inputs.cache(), _cache_view(inputs), *where, 0.125, sinks
    )


def _attend_qkv(inputs: CaseInputs) -> Call:
    angles = inputs.floats(CONTEXT, HEAD_DIM // 2, dtype=torch.float32)
    turns = torch.cat([angles.cos(), angles.sin()], 1)
    norms = inputs.norm(HEAD_DIM), inputs.norm(HEAD_DIM)
    qkv, cache = inputs.rows((HEADS + 2 * KV_HEADS) * HEAD_DIM), inputs.cache()
    given = qkv, cache, _cache_view(inputs), *_rows_and_positions(inputs)
    params = AttentionParams(turns, *norms, rope.Heads(), 0.125)
    return _with_output(cache, partial(attend_qkv, *given, params))


def _prepare_heads(inputs: CaseInputs) -> Call:
    angles, cache = inputs.floats(CONTEXT, HEAD_DIM // 8, dtype=torch.float32), inputs.cache()
    given = inputs.picks(CONTEXT), inputs.picks(CONTEXT), torch.cat([angles.cos(), angles.sin()], 1)
    norms, calls = (inputs.norm(HEAD_DIM), inputs.norm(HEAD_DIM)), []
    for kind in (rope.Heads(True, 1, True, True), rope.Heads(stored=0)):
        qkv = inputs.rows(((1 + kind.gated) * HEADS + kind.stored * KV_HEADS) * HEAD_DIM)
        calls.append(partial(rope.prepare_heads, qkv, cache, *given, *norms, kind))
    return _with_output(cache, lambda: [call() for call in calls])


def _prepare_heads_calibrated(inputs: CaseInputs) -> Call:
    """RoPE makes quarter turns, which are exact: a rounding error could change an FP8 code."""
    turns = inputs.floats(CONTEXT, HEAD_DIM // 2, dtype=torch.float32) > 0
    given = inputs.picks(CONTEXT), inputs.picks(CONTEXT), torch.cat([turns, ~turns], 1).float()
    qkv = inputs.rows((HEADS + 2 * KV_HEADS) * HEAD_DIM)
    cache = empty_cache(replace(inputs.spec(), dtype="fp8"), CONTEXT, inputs.dtype, inputs.device)
    assert isinstance(cache, Quantized)
    scales = 2.0 ** inputs.ints([[-8, -5], [0, -9]])  # The two smallest saturate.

    def call() -> tuple[Tensor, Tensor]:
        q = prepare_heads_calibrated(qkv, cache, *given, None, None, rope.Heads(), scales)
        return q, dense(cache[given[0]])

    return call


def _attend_both_ways(inputs: CaseInputs) -> Call:
    out, first = inputs.queries(), CONTEXT - inputs.tokens
    spans = [images.Span(0, first, CONTEXT, 0, True)]
    given = out, inputs.queries(), inputs.cache(), _cache_view(inputs), spans, 0.125, 0.0
    return _with_output(out, partial(images.attend_both_ways, *given))


def _store_kv(inputs: CaseInputs) -> Call:
    keys, values = (inputs.floats(inputs.tokens, KV_HEADS, HEAD_DIM) for _ in range(2))
    cache = inputs.cache()
    return _with_output(cache, partial(rope.store_kv, keys, values, cache, inputs.picks(CONTEXT)))


def _gated_delta(inputs: CaseInputs) -> Call:
    """One run, which saves a state midway, and overwrites its source state at the end."""
    spec = StateSpec(KV_HEADS, HEADS, HEAD_DIM, HEAD_DIM, 4, inputs.spec().dtype)
    channels, state = (2 * KV_HEADS + HEADS) * HEAD_DIM, empty_state(spec, 3, inputs.device)
    state.matrices.copy_(inputs.floats(*state.matrices.shape))
    state.inputs.copy_(inputs.floats(*state.inputs.shape[2:]))  # Heads that share a key must agree.
    saves = np.zeros(inputs.tokens, np.int32)
    saves[inputs.tokens // 2], saves[-1] = 2, 1
    offsets, counts, sources = np.array([[0], [inputs.tokens], [1]], np.int32)
    runs = Runs(offsets, counts, sources, saves, inputs.tokens, 1, inputs.tokens == 1)
    view = StateView(spec, inputs.ints(plan_recurrence(runs, spec)), 1, runs.plain)
    log_rates, step_bias = inputs.floats(2, HEADS, dtype=torch.float32) - 1
    weights = DeltaWeights(
        inputs.floats(4, channels), log_rates, step_bias, inputs.floats(HEAD_DIM), 1e-6
    )
    x, gates = inputs.rows(channels + HEADS * HEAD_DIM), inputs.rows(2 * HEADS)
    return lambda: (gated_delta(x, gates, weights, state, view), *state)


def _sample(inputs: CaseInputs) -> Call:
    wanted = [Sampling(i % 2, top_k=i % 3 * 20, seed=i) for i in range(1, inputs.tokens + 1)]
    settings = inputs.ints([encode_settings(one, VOCAB) for one in wanted])
    tokens, out = (
        inputs.ints(np.zeros((inputs.tokens, CONTEXT))),
        inputs.ints(np.zeros(inputs.tokens)),
    )
    given = (
        inputs.logits(),
        inputs.picks(inputs.tokens),
        inputs.picks(CONTEXT),
        settings,
        tokens,
        out,
    )
    return _with_output(out, _with_output(tokens, partial(sampling.sample, *given)))


def _grid(inputs: CaseInputs) -> Tensor:
    return inputs.picks(CONTEXT**2, CONTEXT**2).view(CONTEXT, CONTEXT)


def _scatter(inputs: CaseInputs) -> Call:
    grid, updates = _grid(inputs), torch.cat([inputs.picks(CONTEXT) for _ in range(3)])
    return _with_output(grid, partial(table.scatter, grid, updates))


def _put_rows(inputs: CaseInputs) -> Call:
    rows = inputs.floats(CONTEXT, HIDDEN)
    return _with_output(rows, partial(table.put_rows, rows, inputs.picks(CONTEXT), inputs.rows()))


def _copy_rows(inputs: CaseInputs) -> Call:
    out = inputs.rows()
    return _with_output(out, partial(table.copy_rows, inputs.rows(), out))


def _on_logits(op: Callable[..., None], inputs: CaseInputs, *args: Any) -> Call:
    scores = inputs.logits()
    return _with_output(scores, partial(op, scores, *args))


def _spread_logits(inputs: CaseInputs) -> Call:
    reduced, scores = inputs.logits()[:, :100].clone(), inputs.logits()
    token_ids = inputs.picks(VOCAB, 100).long()
    return _with_output(scores, partial(logits.spread_logits, reduced, token_ids, scores))


def _penalize(inputs: CaseInputs) -> Call:
    entries = inputs.ints([(i, i, 8, CONTEXT) for i in range(inputs.tokens)])
    strengths = torch.tensor([(1.3, 0.2, 0.1)] * inputs.tokens, device=inputs.device)
    return _on_logits(logits.penalize, inputs, _grid(inputs) % VOCAB, entries, strengths)


def _ban_sequences(inputs: CaseInputs) -> Call:
    entries = inputs.ints([(i, i, CONTEXT) for i in range(inputs.tokens)])
    history = _grid(inputs) % VOCAB
    sequences = history[:4, -3:].roll(-1, 1)  # The first two columns end a row's history.
    sequences[::2, 0] = logits.PADDING
    return _on_logits(logits.ban_sequences, inputs, history, entries, sequences)


def _apply_masks(inputs: CaseInputs) -> Call:
    masks = inputs.floats(inputs.tokens, -(-VOCAB // 32), dtype=torch.float32).view(torch.int32)
    return _on_logits(logits.apply_masks, inputs, inputs.picks(inputs.tokens), masks)


def _add_lora(inputs: CaseInputs) -> Call:
    a, b = inputs.floats(2, 32, HIDDEN) * HIDDEN**-0.5, inputs.floats(2, HIDDEN, 16) / 4
    slots = inputs.ints(np.arange(1, inputs.tokens + 1) % 3)
    return partial(
        lora.add_lora, inputs.rows(), inputs.rows(), slots, a, b, (HIDDEN // 2,) * 2, "silu"
    )


def _own_logits(inputs: CaseInputs) -> Call:
    slots = inputs.ints(np.arange(1, inputs.tokens + 1) % 3)
    return _on_logits(
        lora.own_logits, inputs, inputs.rows(), slots, inputs.floats(2, VOCAB, HIDDEN)
    )


CASES: dict[str, Callable[[CaseInputs], Call]] = {
    **drafts.CASES,
    **encoder.CASES,
    "activate": lambda inputs: partial(pointwise.activate, inputs.rows(), "gelu_tanh"),
    "add": lambda inputs: partial(pointwise.add, inputs.rows(), inputs.rows()),
    "add_bias": lambda inputs: _on_logits(
        logits.add_bias,
        inputs,
        inputs.picks(inputs.tokens),
        inputs.picks(VOCAB),
        inputs.logits()[:, 0].clone(),
    ),
    "add_gated": lambda inputs: partial(
        experts.add_gated, inputs.rows(), inputs.rows(), inputs.rows(3)[:, 1]
    ),
    "add_lora": _add_lora,
    "add_normed": lambda inputs: partial(
        branches.add_normed, inputs.rows(), inputs.rows(), inputs.norm(), inputs.floats(1)
    ),
    "apply_masks": _apply_masks,
    "attend": _attend,
    "attend_both_ways": _attend_both_ways,
    "attend_gated": lambda inputs: partial(
        attend_gated, inputs.queries(), inputs.cache(), _cache_view(inputs), 0.125, inputs.queries()
    ),
    "attend_latent": latent.attention_case,
    "attend_masked": _attend_masked,
    "attend_or_sink": _attend_or_sink,
    "attend_qkv": _attend_qkv,
    "ban_sequences": _ban_sequences,
    "cap_logits": lambda inputs: _on_logits(pointwise.cap_logits, inputs, 0.5, 2.0),
    "causal_conv": mamba.conv_case,
    "clamped_experts": partial(_experts, op=experts.clamped_experts),
    "concat": lambda inputs: partial(table.concat, [inputs.rows(), inputs.rows(48)]),
    "copy_rows": _copy_rows,
    "embed": _embed,
    "empty_cache": _store_kv,  # The layout is checked through what is stored in it.
    "empty_logits": _empty_logits,
    "experts": _experts,
    "gate_values": lambda inputs: partial(
        branches.gate_values, inputs.rows(), inputs.rows(), "gelu_tanh"
    ),
    "gated": lambda inputs: partial(activation.gated, inputs.rows(), "silu"),
    "gated_delta": _gated_delta,
    "gated_rms_norm": mamba.norm_case,
    "input_weighted_experts": partial(_experts, op=experts.input_weighted_experts),
    "layer_norm": lambda inputs: partial(
        pointwise.layer_norm, inputs.rows(), inputs.floats(HIDDEN), inputs.floats(HIDDEN), 1e-5
    ),
    "linear": _linear,
    "local_experts": partial(_experts, op=experts.local_experts),
    "log_softmax": lambda inputs: partial(logits.log_softmax, inputs.logits()),
    "logprobs": lambda inputs: partial(logits.logprobs, inputs.logits(), inputs.picks(VOCAB), 5),
    "lookup": lambda inputs: partial(
        table.lookup, _grid(inputs), inputs.picks(CONTEXT), inputs.picks(CONTEXT)
    ),
    "norm_across_heads": _norm_across_heads,
    "own_logits": _own_logits,
    "penalize": _penalize,
    "pick_keys": latent.indexer_case,
    "plan_attention": _attend,  # A plan's format is private, so only the result is checked.
    "plan_latent": latent.attention_case,
    "plan_recurrence": _gated_delta,
    "plan_runs": mamba.scan_case,
    "prepare_heads": _prepare_heads,
    "prepare_heads_calibrated": _prepare_heads_calibrated,
    "put_rows": _put_rows,
    "qk_mean_squares": lambda inputs: partial(heads.qk_mean_squares, inputs.rows(), 300, 100),
    "rms_norm": lambda inputs: partial(rms_norm, inputs.rows(), inputs.norm()),
    "rope_and_store": _rope_and_store,
    "route": _route,
    "route_and_weigh": partial(_route, weigh=True),
    "route_grouped": _route_grouped,
    "sample": _sample,
    "scaled": lambda inputs: partial(pointwise.scaled, inputs.rows(), 1.5),
    "scatter": _scatter,
    "selective_scan": mamba.scan_case,
    "shifted": lambda inputs: partial(
        images.shifted, inputs.picks(VOCAB), inputs.picks(CONTEXT), inputs.picks(40, 40)
    ),
    "spread_logits": _spread_logits,
    "squared_relu": lambda inputs: partial(activation.squared_relu, inputs.rows()),
    "squared_relu_experts": partial(_experts, op=experts.squared_relu_experts),
    "store_kv": _store_kv,
    "take_rows": lambda inputs: partial(
        table.take_rows, inputs.floats(CONTEXT, HIDDEN), inputs.picks(CONTEXT)
    ),
    "tune_temperature": lambda inputs: partial(
        heads.tune_temperature, inputs.queries(), inputs.picks(CONTEXT), heads.Temperature(4, 0.5)
    ),
}
