"""Brings a runner up: weights, a rehearsal, the memory plan, the cache and captured steps."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from fleetwing.core.cache import Capacity
from fleetwing.core.config import Config
from fleetwing.core.errors import ConfigError
from fleetwing.layers.mesh import ALONE
from fleetwing.models.loader import load_model
from fleetwing.models.model import Model
from fleetwing.platforms import Platform
from fleetwing.runner.memory import CachePlanner
from fleetwing.runner.residence import Residence
from fleetwing.runner.runner import Runner
from fleetwing.runner.sampler import scratch_bytes

if TYPE_CHECKING:
    from fleetwing.runner.group import Group

log = logging.getLogger(__name__)
GIB = 2**30
DRIVER_BYTES = GIB // 2  # Captured steps and late-loaded library code, which no allocator sees.
MIN_SHARED_CACHE_BYTES = GIB // 4


def start_runner(
    config: Config, platform: Platform, group: "Group | None" = None
) -> tuple[Runner, Capacity, int]:
    """The runner, its capacity, and the tokens that its cache holds."""
    seconds: dict[str, float] = {}
    free, total = platform.memory()
    # No rank goes on until all have measured, since some may share a device.
    everyones = group.everyones if group else lambda value: [value]
    everyones(None)
    sharers = group.sharers if group else 1
    budget = min(free, int(total * config.cache.gpu_memory_utilization)) // sharers
    offload = None
    if gibibytes := config.parallel.cpu_offload_gb:
        from fleetwing.runner.offloading import plan_offload, with_offload

        offload = plan_offload(gibibytes, platform)

    with _timed(seconds, "weights"), torch.inference_mode():
        quantization, mesh = config.quantization.quantization, group.mesh if group else ALONE
        model = load_model(config.model, platform.device, budget, quantization, mesh, offload)
        if model.offload:
            platform = with_offload(platform, model.offload)
            log.info(f"Offloaded {model.offload.nbytes / GIB:.2f} GiB of weights to the host.")
        residence = Residence(model, platform)
    _set_cache_dtype(model, config.quantization.kv_cache_dtype)
    limits = _limits(config, platform, model)
    if config.lora.enable_lora:
        from fleetwing.models.adapters.adapted import Adapted

        with _timed(seconds, "adapters"), torch.inference_mode():
            model = Adapted(model, config.lora, platform.device, limits.rows, budget)
    runner = _runner(platform, model, limits, group)
    runner.residence = residence
    layers = {spec: model.cache_specs.count(spec) for spec in runner.groups}
    planner = CachePlanner(layers, runner.limits)

    with _timed(seconds, "kernels"):
        runner.allocate_cache(planner.pools(0))
        if model.cache_specs and runner.buckets.shapes():
            platform.warm_up(lambda: runner.rehearse(runner.buckets.representatives()))
        working = _working_bytes(runner, free, sharers)

    room = budget - model.weight_bytes - working
    tokens = min(everyones(config.cache.kv_cache_tokens or _default_tokens(planner, runner, room)))
    capacity = planner.plan(room, tokens, length_is_fixed=config.model.max_model_len is not None)
    with _timed(seconds, "cache"):
        runner.allocate_cache(capacity.pools)
    if model.capturable and not config.device.enforce_eager:
        with _timed(seconds, "capture"):
            runner.capture()

    log.info(
        f"Memory on {platform.describe()}: weights {model.weight_bytes / GIB:.2f} GiB, "
        f"working {working / GIB:.2f} GiB, KV cache {planner.bytes(tokens) / GIB:.2f} GiB "
        f"({tokens:,} tokens), of {total / GIB:.1f} GiB"
    )
    if capacity.max_length < model.max_length:
        log.warning(
            f"The model's context is {model.max_length:,} tokens, but only "
            f"{capacity.max_length:,} fit in the KV cache: that is the longest request served."
        )
    log.info("Start-up: " + ", ".join(f"{stage} {s:.1f} s" for stage, s in seconds.items()))
    return runner, capacity, tokens


def _runner(platform: Platform, model: Model, limits: Capacity, group: "Group | None") -> Runner:
    if group is None:
        return Runner(platform, model, limits)
    from fleetwing.runner.rank import RankRunner  # A single device needs none of it.

    return RankRunner(platform, model, limits, group)


def _limits(config: Config, platform: Platform, model: Model) -> Capacity:
    tuning = platform.tuning
    return Capacity(
        rows=config.scheduler.max_num_seqs or tuning.max_num_seqs,
        step_tokens=config.scheduler.max_num_batched_tokens or tuning.step_tokens,
        max_length=model.max_length,
        page_size=max(config.cache.block_size, tuning.page_size),
        pools=(),
        depth=tuning.depth,
    )


def _set_cache_dtype(model: Model, dtype: str) -> None:
    if dtype == "auto":
        return
    if not model.cache_specs:
        raise ConfigError(
            "This model keeps a cache of its own, which cannot be quantized.",
            fix="Leave out --kv-cache-dtype.",
        )
    model.cache_specs = [replace(spec, dtype=dtype) for spec in model.cache_specs]


def _working_bytes(runner: Runner, free_at_start: int, sharers: int) -> int:
    """Memory for everything but weights and KV. Where it is the device's own, it is measured."""
    platform, model, limits = runner.platform, runner.model, runner.limits
    scratch = scratch_bytes(model.vocab_size, limits.max_length, limits.rows)
    if not platform.tuning.own_memory or not model.cache_specs:
        return scratch
    runner.rehearse_largest()
    held = max((free_at_start - platform.memory()[0]) // sharers - model.weight_bytes, 0)
    # Captured steps keep activations of their own, in proportion to the largest one's tokens.
    captured = max((shape.tokens for shape in runner.buckets.shapes()), default=0)
    return held + held * captured // limits.step_tokens + scratch + DRIVER_BYTES


def _default_tokens(planner: CachePlanner, runner: Runner, room: int) -> int:
    if not runner.platform.tuning.own_memory:
        # The host has other uses for its memory: take one whole context, or what the weights took.
        whole_context = planner.bytes(runner.limits.max_length)
        room = min(room, max(whole_context, runner.model.weight_bytes, MIN_SHARED_CACHE_BYTES))
    return planner.tokens_within(room)


@contextmanager
def _timed(seconds: dict[str, float], stage: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    seconds[stage] = time.perf_counter() - start
