"""The ops that have a twin here."""

from collections.abc import Callable
from functools import partial
from typing import Any

from fleetwing.kernels.cpu.activation import gated
from fleetwing.kernels.cpu.attention import attend, attend_gated, attend_or_sink
from fleetwing.kernels.cpu.branches import add_normed, gate_values
from fleetwing.kernels.cpu.cache import empty_cache
from fleetwing.kernels.cpu.delta import gated_delta
from fleetwing.kernels.cpu.experts import (
    add_gated,
    clamped_experts,
    experts,
    route,
    route_and_weigh,
)
from fleetwing.kernels.cpu.images import shifted
from fleetwing.kernels.cpu.launcher import Launcher
from fleetwing.kernels.cpu.linear import linear
from fleetwing.kernels.cpu.norm import rms_norm
from fleetwing.kernels.cpu.pointwise import activate, add, cap_logits, layer_norm, scaled
from fleetwing.kernels.cpu.rope import prepare_heads, rope_and_store, store_kv
from fleetwing.kernels.cpu.sampling import sample
from fleetwing.kernels.cpu.table import copy_rows, embed, lookup, put_rows, take_rows
from fleetwing.ops.op import Twins

TWINS: tuple[Callable[..., Any], ...] = (
    *(activate, add, attend, cap_logits, embed, empty_cache, experts, gated, layer_norm, linear),
    *(lookup, rms_norm, rope_and_store, route, sample, scaled, store_kv, take_rows),
    *(add_gated, clamped_experts, route_and_weigh, gated_delta, copy_rows, put_rows, shifted),
    *(add_normed, attend_gated, attend_or_sink, gate_values, prepare_heads),
)


def twins(cpu: Launcher) -> Twins:
    return {twin.__name__: partial(twin, cpu) for twin in TWINS}
