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
from fleetwing.models.draft import load_draft
from fleetwing.models.loader import load_model
from fleetwing.models.model import Model
from fleetwing.ops.recurrent import state_bytes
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
    offload, drafting = None, config.speculation.drafting
    if gibibytes := config.parallel.cpu_offload_gb:
        from fleetwing.runner.offloading import plan_offload, with_offload

        offload = plan_offload(gibibytes, platform)

    with _timed(seconds, "weights"), torch.inference_mode():
        quantization, mesh = config.quantization.quantization, group.mesh if group else ALONE
        model = load_model(
            *(config.model, platform.device, budget, quantization, mesh, offload),
            adapted=config.lora.enable_lora,
            predictor=bool(drafting and drafting.method == "mtp"),
        )
        if model.offload:
            platform = with_offload(platform, model.offload)
            log.info(f"Offloaded {model.offload.nbytes / GIB:.2f} GiB of weights to the host.")
        residence = Residence(model, platform)
        residents = [(residence, model)]
        draft = load_draft(config, model, platform.device, budget - model.weight_bytes)
        if draft and draft is not model.predictor:
            residents.append((Residence(draft, platform), draft))
    for each in filter(None, (model, draft)):
        _set_cache_dtype(each, config.quantization.kv_cache_dtype)
    limits = _limits(config, platform, model, draft)
    if config.lora.enable_lora:
        from fleetwing.models.adapters.adapted import Adapted

        with _timed(seconds, "adapters"), torch.inference_mode():
            model = Adapted(model, config.lora, platform.device, limits.rows, budget)
    runner = _runner(platform, model, limits, draft, group)
    runner.residence, runner.residents = residence, residents
    planner = _planner(runner)
    recurrent = any(everyones(bool(model.state_specs)))

    with _timed(seconds, "kernels"):
        runner.allocate_cache(planner.capacity(0, 0))
        if _is_batched(model) and runner.steps.buckets.shapes():
            platform.warm_up(runner.rehearse)
        weights = model.weight_bytes + sum(other.weight_bytes for _, other in residents[1:])
        working = _working_bytes(runner, free - weights * sharers, sharers)
    if platform.tuning.own_memory:
        working += min(model.image_bytes, max(budget - weights - working, 0) // 2)

    room = budget - weights - working
    states = min(everyones(_default_states(config, planner, runner, room))) if recurrent else 0
    room -= (states + 1) * planner.state_bytes
    length_is_fixed = config.model.max_model_len is not None
    if not config.cache.kv_cache_tokens:
        sizes = everyones(planner.shrunk_windows(room, length_is_fixed))
        planner = replace(planner, window_tokens=min(filter(None, sizes), default=None))
    tokens = min(everyones(config.cache.kv_cache_tokens or _default_tokens(planner, runner, room)))
    capacity = planner.plan(room, tokens, states, length_is_fixed)
    with _timed(seconds, "cache"):
        runner.allocate_cache(capacity)
    if not config.device.enforce_eager:
        with _timed(seconds, "capture"):
            runner.capture()

    held = f"KV cache {planner.bytes(tokens) / GIB:.2f} GiB ({tokens:,} tokens)"
    if states:
        held += f", recurrent states {states * planner.state_bytes / GIB:.2f} GiB ({states:,})"
    log.info(
        f"Memory on {platform.describe()}: weights {weights / GIB:.2f} GiB, "
        f"working {working / GIB:.2f} GiB, {held}, of {total / GIB:.1f} GiB"
    )
    if capacity.max_length < model.max_length:
        log.warning(
            f"The model's context is {model.max_length:,} tokens, but only "
            f"{capacity.max_length:,} fit in the KV cache: that is the longest request served."
        )
    log.info("Start-up: " + ", ".join(f"{stage} {s:.1f} s" for stage, s in seconds.items()))
    if not config.text.skip_tokenizer_init:  # Without one, no image can come.
        model.started()
    return runner, capacity, tokens


def _runner(
    platform: Platform, model: Model, limits: Capacity, draft: Model | None, group: "Group | None"
) -> Runner:
    if group is None:
        return Runner(platform, model, limits, draft)
    from fleetwing.runner.rank import RankRunner  # A single device needs none of it.

    return RankRunner(platform, model, limits, draft, group)


def _limits(config: Config, platform: Platform, model: Model, draft: Model | None) -> Capacity:
    tuning, draft_entries = platform.tuning, 0
    rows = config.scheduler.max_num_seqs or tuning.max_num_seqs
    asked = config.scheduler.max_num_batched_tokens
    budget = asked or tuning.step_tokens
    if drafting := config.speculation.drafting:
        each, batch = 1 + drafting.num_speculative_tokens, drafting.disable_by_batch_size
        wanted = each * batch if batch else max(tuning.draft_entries, each)
        draft_entries = min(wanted, each * rows, budget)
    return Capacity(
        rows=rows,
        step_tokens=budget + model.overrun,
        max_length=model.max_length,
        page_size=max(config.cache.block_size, tuning.page_size),
        pools=(),
        depth=tuning.depth,
        draft_entries=draft_entries,
        draft_length=(draft or model).max_length,
        overrun=model.overrun,
        paced_tokens=None if asked else tuning.paced_tokens(model.hidden_size),
    )


def _planner(runner: Runner) -> CachePlanner:
    model, drafter = runner.model, runner.drafter
    return CachePlanner(
        {spec: model.cache_specs.count(spec) for spec in runner.groups},
        runner.limits,
        sum(map(state_bytes, model.state_specs)),
        {runner.groups[drafter.pool]: drafter.slot_bytes} if drafter else {},
    )


def _is_batched(model: Model) -> bool:
    """Whether it keeps its past in our pools."""
    return bool(model.cache_specs or model.state_specs)


def _set_cache_dtype(model: Model, dtype: str) -> None:
    if dtype == "auto":
        return
    if not _is_batched(model):
        raise ConfigError(
            "This model keeps a cache of its own, which cannot be quantized.",
            fix="Leave out --kv-cache-dtype.",
        )
    model.cache_specs = [replace(spec, dtype=dtype) for spec in model.cache_specs]


def _working_bytes(runner: Runner, free_beside_weights: int, sharers: int) -> int:
    """Memory for everything but weights and KV. Where it is the device's own, it is measured."""
    platform, model, limits = runner.platform, runner.model, runner.limits
    scratch = scratch_bytes(model.vocab_size, limits.max_length, limits.entries)
    if not platform.tuning.own_memory or not _is_batched(model):
        return scratch + (runner.drafter.state_bytes if runner.drafter else 0)
    before = platform.memory()[0]
    runner.rehearse(largest=True)
    after = platform.memory()[0]
    held, step = max((free_beside_weights - after) // sharers, 0), max(before - after, 0)
    # Captured steps keep activations of their own, in proportion to the largest one's tokens.
    captured = max((shape.tokens for shape in runner.steps.buckets.shapes()), default=0)
    return held + step * captured // limits.step_tokens + scratch + DRIVER_BYTES


def _default_states(config: Config, planner: CachePlanner, runner: Runner, room: int) -> int:
    """States get up to half of the room, and none that the KV was promised."""
    promised = config.cache.kv_cache_tokens or config.model.max_model_len or 0
    room = min(room // 2, room - planner.bytes(promised))
    if not runner.platform.tuning.own_memory:
        room = min(room, max(runner.model.weight_bytes, MIN_SHARED_CACHE_BYTES))
    return planner.states_within(room)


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
