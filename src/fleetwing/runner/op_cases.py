"""Inputs for each op. A case returns a call, and the call returns all that the op computed."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fleetwing.core.cache import CacheSpec, StateSpec
from fleetwing.core.request import Sampling
from fleetwing.ops import (
    activation,
    branches,
    experts,
    images,
    logits,
    lora,
    pointwise,
    rope,
    sampling,
    table,
)
from fleetwing.ops.attention import CacheView, Layout, attend, attend_gated, plan_attention
from fleetwing.ops.cache import empty_cache
from fleetwing.ops.delta import DeltaWeights, gated_delta
from fleetwing.ops.linear import linear
from fleetwing.ops.masked_attention import attend_masked
from fleetwing.ops.norm import Norm, rms_norm
from fleetwing.ops.recurrent import Runs, StateView, empty_state, plan_recurrence
from fleetwing.ops.sink_attention import attend_or_sink, attend_with_sinks
from fleetwing.runner.table import encode_settings

HIDDEN, VOCAB, HEADS, KV_HEADS, HEAD_DIM, EXPERTS, CONTEXT = 512, 1000, 8, 2, 64, 4, 96
Call = Callable[[], Any]


@dataclass
class Inputs:
    """Two of these make the same values, if they are asked in the same order."""

    tokens: int
    dtype: torch.dtype
    device: torch.device
    pack: Callable[[Tensor], Any] = lambda weight: weight
    pack_embedding: Callable[[Tensor], Any] = lambda weight: weight

    def __post_init__(self) -> None:
        self._random = np.random.default_rng(0)

    def floats(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        values = torch.from_numpy(self._random.standard_normal(shape, np.float32))
        return values.to(self.device, dtype or self.dtype)

    def ints(self, values: Any) -> Tensor:
        return torch.tensor(np.asarray(values), dtype=torch.int32, device=self.device)

    def picks(self, among: int, count: int | None = None) -> Tensor:
        return self.ints(self._random.permutation(among)[: count or self.tokens])

    def rows(self, width: int = HIDDEN) -> Tensor:
        return self.floats(self.tokens, width)

    def logits(self) -> Tensor:
        return self.floats(self.tokens, VOCAB, dtype=torch.float32)

    def weight(self, *shape: int) -> Any:
        return self.pack(self.floats(*shape) * shape[-1] ** -0.5)

    def norm(self, size: int = HIDDEN) -> Norm:
        return Norm(self.floats(size) / 4, 1e-6, 1.0)

    def cache(self) -> Tensor:
        cache = empty_cache(self.spec(), CONTEXT, self.dtype, self.device)
        assert isinstance(cache, Tensor)
        return cache.copy_(self.floats(*cache.shape))

    def spec(self) -> CacheSpec:
        return CacheSpec(HEADS, KV_HEADS, HEAD_DIM, str(self.dtype).removeprefix("torch."))

    def queries(self) -> Tensor:
        return self.floats(self.tokens, HEADS, HEAD_DIM)


def _changing(target: Tensor, call: Call) -> Call:
    return lambda: (call(), target)


def _linear(k: Inputs) -> Call:
    x, bias, norm, residual = k.rows(), k.floats(2 * HIDDEN), k.norm(), k.rows()
    up, down, head = (k.weight(rows, HIDDEN) for rows in (2 * HIDDEN, HIDDEN, VOCAB))
    out = k.logits()
    return lambda: (
        linear(x, up, bias, norm=norm, gate="silu"),
        linear(x, down, residual=residual),
        linear(x, head, norm=norm, out=out),
        out,
    )


def _embed(k: Inputs) -> Call:
    ids, tied = k.picks(VOCAB), k.weight(VOCAB, HIDDEN)
    own = k.pack_embedding(k.floats(VOCAB, HIDDEN))
    return lambda: (table.embed(ids, tied), table.embed(ids, own))


def _experts(k: Inputs, clamped: bool = False) -> Call:
    ids = torch.stack([k.picks(EXPERTS, 2) for _ in range(k.tokens)])
    shares = k.floats(k.tokens, 2, dtype=torch.float32).softmax(1)
    stacks = k.weight(EXPERTS, 512, HIDDEN), k.weight(EXPERTS, HIDDEN, 256)
    fused: dict[str, Any] = {"norm": k.norm(), "residual": k.rows()}
    if clamped:
        biases = 4 * k.floats(EXPERTS, 512), k.floats(EXPERTS, HIDDEN)
        return partial(experts.clamped_experts, k.rows(), ids, shares, *stacks, *biases, **fused)
    return partial(experts.experts, k.rows(), ids, shares, *stacks, "silu", **fused)


def _route(k: Inputs, weigh: bool = False) -> Call:
    scores = torch.stack([k.picks(16, 16) for _ in range(k.tokens)]).to(k.dtype) / 4  # No ties.
    if weigh:
        return partial(experts.route_and_weigh, scores, 13, 2, True, k.floats(13), True)
    return partial(experts.route, scores, 2, True)


def _step(k: Inputs) -> tuple[CacheView, Layout]:
    """The last tokens of one request, whose slots are scattered."""
    spec = k.spec()
    entry = np.array([[0], [CONTEXT - k.tokens], [k.tokens], [0]], np.int32)
    layout = Layout(entry[0], entry[1], entry[2], entry[3], [], k.tokens, 1, k.tokens == 1)
    slots, plan = k.picks(CONTEXT, CONTEXT)[None], k.ints(plan_attention(layout, spec))
    return CacheView(spec, slots, slots[0, -k.tokens :].clone(), plan, 1, layout.plain), layout


def _attend(k: Inputs) -> Call:
    return partial(attend, k.queries(), k.cache(), _step(k)[0], 0.125)


def _attend_masked(k: Inputs) -> Call:
    visible = k.rows(CONTEXT) > -0.5
    return partial(attend_masked, k.queries(), k.cache(), visible, 0.125, 0.0, None)


def _rope_and_store(k: Inputs) -> Call:
    angles = k.floats(CONTEXT, HEAD_DIM // 2, dtype=torch.float32)
    qkv, cache = k.rows((HEADS + 2 * KV_HEADS) * HEAD_DIM), k.cache()
    places = k.picks(CONTEXT), k.picks(CONTEXT), torch.cat([angles.cos(), angles.sin()], 1)
    norms = k.norm(HEAD_DIM), k.norm(HEAD_DIM)
    return _changing(cache, partial(rope.rope_and_store, qkv, cache, *places, *norms))


def _attend_or_sink(k: Inputs) -> Call:
    where = k.ints(np.zeros(k.tokens)), k.ints(np.arange(CONTEXT - k.tokens, CONTEXT))
    sinks = k.floats(HEADS, dtype=torch.float32) + 3
    return partial(attend_or_sink, k.queries(), k.cache(), _step(k)[0], *where, 0.125, sinks)


def _prepare_heads(k: Inputs) -> Call:
    angles, cache = k.floats(CONTEXT, HEAD_DIM // 8, dtype=torch.float32), k.cache()
    given = k.picks(CONTEXT), k.picks(CONTEXT), torch.cat([angles.cos(), angles.sin()], 1)
    norms, calls = (k.norm(HEAD_DIM), k.norm(HEAD_DIM)), []
    for kind in (rope.Heads(True, 1, True, True), rope.Heads(stored=0)):
        qkv = k.rows(((1 + kind.gated) * HEADS + kind.stored * KV_HEADS) * HEAD_DIM)
        calls.append(partial(rope.prepare_heads, qkv, cache, *given, *norms, kind))
    return _changing(cache, lambda: [call() for call in calls])


def _attend_both_ways(k: Inputs) -> Call:
    out, first = k.queries(), CONTEXT - k.tokens
    spans = [images.Span(0, first, CONTEXT, 0, True)]
    given = out, k.queries(), k.cache(), _step(k)[0], spans, 0.125, 0.0
    return _changing(out, partial(images.attend_both_ways, *given))


def _store_kv(k: Inputs) -> Call:
    keys, values = (k.floats(k.tokens, KV_HEADS, HEAD_DIM) for _ in range(2))
    cache = k.cache()
    return _changing(cache, partial(rope.store_kv, keys, values, cache, k.picks(CONTEXT)))


def _gated_delta(k: Inputs) -> Call:
    """One run, which saves a state on its way, and its last one over its source."""
    spec = StateSpec(KV_HEADS, HEADS, HEAD_DIM, HEAD_DIM, 4, k.spec().dtype)
    channels, state = (2 * KV_HEADS + HEADS) * HEAD_DIM, empty_state(spec, 3, k.device)
    state.matrices.copy_(k.floats(*state.matrices.shape))
    state.inputs.copy_(k.floats(*state.inputs.shape[2:]))  # Heads that share a key must agree.
    saves = np.zeros(k.tokens, np.int32)
    saves[k.tokens // 2], saves[-1] = 2, 1
    offsets, counts, sources = np.array([[0], [k.tokens], [1]], np.int32)
    runs = Runs(offsets, counts, sources, saves, k.tokens, 1, k.tokens == 1)
    view = StateView(spec, k.ints(plan_recurrence(runs, spec)), 1, runs.plain)
    log_rates, step_bias = k.floats(2, HEADS, dtype=torch.float32) - 1
    weights = DeltaWeights(k.floats(4, channels), log_rates, step_bias, k.floats(HEAD_DIM), 1e-6)
    x, gates = k.rows(channels + HEADS * HEAD_DIM), k.rows(2 * HEADS)
    return lambda: (gated_delta(x, gates, weights, state, view), *state)


def _sample(k: Inputs) -> Call:
    wanted = [Sampling(i % 2, top_k=i % 3 * 20, seed=i) for i in range(1, k.tokens + 1)]
    settings = k.ints([encode_settings(one, VOCAB) for one in wanted])
    tokens, out = k.ints(np.zeros((k.tokens, CONTEXT))), k.ints(np.zeros(k.tokens))
    given = k.logits(), k.picks(k.tokens), k.picks(CONTEXT), settings, tokens, out
    return _changing(out, _changing(tokens, partial(sampling.sample, *given)))


def _grid(k: Inputs) -> Tensor:
    return k.picks(CONTEXT**2, CONTEXT**2).view(CONTEXT, CONTEXT)


def _scatter(k: Inputs) -> Call:
    grid, updates = _grid(k), torch.cat([k.picks(CONTEXT) for _ in range(3)])
    return _changing(grid, partial(table.scatter, grid, updates))


def _put_rows(k: Inputs) -> Call:
    rows = k.floats(CONTEXT, HIDDEN)
    return _changing(rows, partial(table.put_rows, rows, k.picks(CONTEXT), k.rows()))


def _copy_rows(k: Inputs) -> Call:
    out = k.rows()
    return _changing(out, partial(table.copy_rows, k.rows(), out))


def _edit(op: Callable[..., None], k: Inputs, *args: Any) -> Call:
    scores = k.logits()
    return _changing(scores, partial(op, scores, *args))


def _penalize(k: Inputs) -> Call:
    entries = k.ints([(i, i, 8, CONTEXT) for i in range(k.tokens)])
    strengths = torch.tensor([(1.3, 0.2, 0.1)] * k.tokens, device=k.device)
    return _edit(logits.penalize, k, _grid(k) % VOCAB, entries, strengths)


def _apply_masks(k: Inputs) -> Call:
    masks = k.floats(k.tokens, -(-VOCAB // 32), dtype=torch.float32).view(torch.int32)
    return _edit(logits.apply_masks, k, k.picks(k.tokens), masks)


def _add_lora(k: Inputs) -> Call:
    a, b = k.floats(2, 32, HIDDEN) * HIDDEN**-0.5, k.floats(2, HIDDEN, 16) / 4
    slots = k.ints(np.arange(1, k.tokens + 1) % 3)
    return partial(lora.add_lora, k.rows(), k.rows(), slots, a, b, (HIDDEN // 2,) * 2, "silu")


def _own_logits(k: Inputs) -> Call:
    slots = k.ints(np.arange(1, k.tokens + 1) % 3)
    return _edit(lora.own_logits, k, k.rows(), slots, k.floats(2, VOCAB, HIDDEN))


CASES: dict[str, Callable[[Inputs], Call]] = {
    "activate": lambda k: partial(pointwise.activate, k.rows(), "gelu_tanh"),
    "add": lambda k: partial(pointwise.add, k.rows(), k.rows()),
    "add_bias": lambda k: _edit(
        logits.add_bias, k, k.picks(k.tokens), k.picks(VOCAB), k.logits()[:, 0].clone()
    ),
    "add_gated": lambda k: partial(experts.add_gated, k.rows(), k.rows(), k.rows(3)[:, 1]),
    "add_lora": _add_lora,
    "add_normed": lambda k: partial(branches.add_normed, k.rows(), k.rows(), k.norm(), k.floats(1)),
    "apply_masks": _apply_masks,
    "attend": _attend,
    "attend_both_ways": _attend_both_ways,
    "attend_gated": lambda k: partial(
        attend_gated, k.queries(), k.cache(), _step(k)[0], 0.125, k.queries()
    ),
    "attend_masked": _attend_masked,
    "attend_or_sink": _attend_or_sink,
    "attend_with_sinks": lambda k: partial(
        attend_with_sinks, k.queries(), k.cache(), *_step(k), 0.125, k.floats(HEADS)
    ),
    "cap_logits": lambda k: _edit(pointwise.cap_logits, k, 0.5, 2.0),
    "clamped_experts": partial(_experts, clamped=True),
    "copy_rows": _copy_rows,
    "embed": _embed,
    "empty_cache": _store_kv,  # A layout shows only in what is stored there.
    "experts": _experts,
    "gate_values": lambda k: partial(branches.gate_values, k.rows(), k.rows(), "gelu_tanh"),
    "gated": lambda k: partial(activation.gated, k.rows(), "silu"),
    "gated_delta": _gated_delta,
    "layer_norm": lambda k: partial(
        pointwise.layer_norm, k.rows(), k.floats(HIDDEN), k.floats(HIDDEN), 1e-5
    ),
    "linear": _linear,
    "logprobs": lambda k: partial(logits.logprobs, k.logits(), k.picks(VOCAB), 5),
    "lookup": lambda k: partial(table.lookup, _grid(k), k.picks(CONTEXT), k.picks(CONTEXT)),
    "own_logits": _own_logits,
    "penalize": _penalize,
    "plan_attention": _attend,  # A plan is its platform's own, and shows only in the result.
    "plan_recurrence": _gated_delta,
    "prepare_heads": _prepare_heads,
    "put_rows": _put_rows,
    "rms_norm": lambda k: partial(rms_norm, k.rows(), k.norm()),
    "rope_and_store": _rope_and_store,
    "route": _route,
    "route_and_weigh": partial(_route, weigh=True),
    "sample": _sample,
    "scaled": lambda k: partial(pointwise.scaled, k.rows(), 1.5),
    "scatter": _scatter,
    "shifted": lambda k: partial(images.shifted, k.picks(VOCAB), k.picks(CONTEXT), k.picks(40, 40)),
    "store_kv": _store_kv,
    "take_rows": lambda k: partial(table.take_rows, k.floats(CONTEXT, HIDDEN), k.picks(CONTEXT)),
}
