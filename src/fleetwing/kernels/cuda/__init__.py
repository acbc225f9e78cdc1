"""Triton twins of the ops. Each takes a `Card`, and then its op's arguments."""

from functools import partial

from fleetwing.kernels.cuda import (
    activation,
    attention,
    attention_plan,
    branches,
    delta,
    delta_plan,
    experts,
    images,
    linear,
    logits,
    lora,
    norm,
    pointwise,
    rope,
    routing,
    sampling,
    table,
)
from fleetwing.kernels.cuda.card import Card
from fleetwing.ops.op import Twins

TWINS = (
    activation.gated,
    attention.attend,
    attention.attend_gated,
    attention.attend_or_sink,
    attention_plan.plan_attention,
    branches.add_normed,
    branches.gate_values,
    delta.gated_delta,
    delta_plan.plan_recurrence,
    experts.clamped_experts,
    experts.experts,
    images.shifted,
    linear.linear,
    logits.apply_masks,
    lora.add_lora,
    lora.own_logits,
    norm.rms_norm,
    pointwise.cap_logits,
    pointwise.scaled,
    rope.prepare_heads,
    rope.rope_and_store,
    rope.store_kv,
    routing.add_gated,
    routing.route,
    routing.route_and_weigh,
    sampling.sample,
    table.embed,
    table.lookup,
    table.scatter,
    table.take_rows,
)


def twins(card: Card) -> Twins:
    return {twin.__name__: partial(twin, card) for twin in TWINS}
