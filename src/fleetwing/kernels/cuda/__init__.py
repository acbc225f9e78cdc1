"""Triton twins of the ops. Each takes a `Card`, and then its op's arguments."""

from functools import partial

from fleetwing.kernels.cuda import (
    activation,
    attention,
    attention_plan,
    experts,
    linear,
    logits,
    lora,
    norm,
    rope,
    sampling,
    table,
)
from fleetwing.kernels.cuda.card import Card
from fleetwing.ops.op import Twins

TWINS = (
    activation.gated,
    attention.attend,
    attention_plan.plan_attention,
    experts.experts,
    experts.route,
    linear.linear,
    logits.apply_masks,
    lora.add_lora,
    lora.own_logits,
    norm.rms_norm,
    rope.rope_and_store,
    rope.store_kv,
    sampling.sample,
    table.embed,
    table.lookup,
    table.scatter,
    table.take_rows,
)


def twins(card: Card) -> Twins:
    return {twin.__name__: partial(twin, card) for twin in TWINS}
