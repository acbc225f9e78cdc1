"""The ops that have a twin here."""

from collections.abc import Callable
from functools import partial
from typing import Any

from fleetwing.kernels.cpu.activation import gated
from fleetwing.kernels.cpu.attention import attend
from fleetwing.kernels.cpu.cache import empty_cache
from fleetwing.kernels.cpu.experts import experts, route
from fleetwing.kernels.cpu.launcher import Launcher
from fleetwing.kernels.cpu.linear import linear
from fleetwing.kernels.cpu.norm import rms_norm
from fleetwing.kernels.cpu.pointwise import activate, add, cap_logits, layer_norm, scaled
from fleetwing.kernels.cpu.rope import rope_and_store, store_kv
from fleetwing.kernels.cpu.sampling import sample
from fleetwing.kernels.cpu.table import embed, lookup, take_rows
from fleetwing.ops.op import Twins

TWINS: tuple[Callable[..., Any], ...] = (
    *(activate, add, attend, cap_logits, embed, empty_cache, experts, gated, layer_norm, linear),
    *(lookup, rms_norm, rope_and_store, route, sample, scaled, store_kv, take_rows),
)


def twins(cpu: Launcher) -> Twins:
    return {twin.__name__: partial(twin, cpu) for twin in TWINS}
