"""Starts a runner in four stages: describe the model, load it, plan memory, and capture graphs."""

import logging
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, TypeVar

import torch

from fleetwing.core.cache import Capacity
from fleetwing.core.config import Config
from fleetwing.core.control import WAKE_TAGS
from fleetwing.core.errors import ConfigError
from fleetwing.hub.pooling import read_pooling
from fleetwing.layers.caches import layer_cache
from fleetwing.layers.mesh import SINGLE_RANK, Mesh
from fleetwing.models.description import ModelDescription, describe_model
from fleetwing.models.draft import load_draft
from fleetwing.models.loader import load_model
from fleetwing.models.model import Model
from fleetwing.models.pooling.description import describe_pooling
from fleetwing.models.remote_code import remote_code_difference
from fleetwing.ops.op import using
from fleetwing.platforms import Platform, Tuning, load_platform
from fleetwing.runner.determinism import check_deterministic, settle_deterministic
from fleetwing.runner.draft_runner import can_overlap_drafts
from fleetwing.runner.expert_parallel import check_expert_parallel
from fleetwing.runner.memory import (
    GIB,
    CachePlanner,
    MemoryPlan,
    MemoryUse,
    PoolCost,
    default_max_num_seqs,
    divide_memory,
)
from fleetwing.runner.model_runner import ModelRunner
from fleetwing.runner.pooling.runner import PoolingRunner, PoolingWorkspace, pooling_limits
from fleetwing.runner.sampler import scratch_bytes
from fleetwing.runner.swap.pinned import PinnedBudget
from fleetwing.runner.swap.swapper import Swapper
from fleetwing.runner.weights.manager import WeightManager, quant_support
from fleetwing.runner.workspace import Workspace

if TYPE_CHECKING:
    from fleetwing.runner.distributed.process_groups import ProcessGroups

log = logging.getLogger(__name__)
T = TypeVar("T")
DRIVER_BYTES = GIB // 2  # Captured graphs and late-loaded library code, which no allocator sees.
MIN_HOST_CACHE_BYTES = GIB // 4


@dataclass(frozen=True)
class StartupContext:
    """What every stage is given: the options, the ranks, and the memory before anything loads."""

    config: Config
    groups: "ProcessGroups | None"
    free_bytes: int
    total_bytes: int
    seconds: dict[str, float] = field(default_factory=dict)  # For the log.
    share: int | None = None  # The budget, if other models have some of the device.

    @property
    def mesh(self) -> Mesh:
        return self.groups.mesh if self.groups else SINGLE_RANK

    @property
    def ranks_on_device(self) -> int:
        return self.groups.ranks_on_device if self.groups else 1

    @property
    def budget(self) -> int:
        """The bytes that this rank may use."""
        if self.share is not None:
            return self.share
        cache = self.config.cache
        share = 1.0 if cache.kv_cache_memory_bytes else cache.gpu_memory_utilization
        allowed = int(self.total_bytes * share)
        return min(self.free_bytes, allowed) // self.ranks_on_device

    def all_gather_object(self, value: T) -> list[T]:
        return self.groups.all_gather_object(value) if self.groups else [value]

    def gather_in_replica(self, value: T) -> list[T]:
        """`all_gather_object`, without the values of other replicas that share the experts."""
        values, each = self.all_gather_object(value), self.mesh.size * self.mesh.stages
        return values[self.mesh.replica * each :][:each]

    @contextmanager
    def timed(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[name] = self.seconds.get(name, 0) + time.perf_counter() - start


@dataclass(frozen=True)
class LoadedModel:
    """The weights on the device, and the tables and buffers that steps need. No cache yet."""

    workspace: Workspace
    weights: list[WeightManager]  # The target's, then any draft model's.
    weight_bytes: int  # Of both, and of the room for adapters.
    swapper: Swapper


def start_runner(
    config: Config, platform: Platform, groups: "ProcessGroups | None" = None
) -> ModelRunner:
    """A runner that is ready to serve: the whole model's, or with `groups` one rank's."""
    context = StartupContext(config, groups, *platform.memory())
    _check_host_tier(context)
    context.all_gather_object(None)  # Ranks may share a device: none loads until all have measured.
    with context.timed("weights"):
        description = describe(config, context.mesh, platform)
    loaded = load(context, description, platform, PinnedBudget(config))
    return finish(context, loaded, plan_memory(context, loaded))


def finish(context: StartupContext, loaded: LoadedModel, memory: MemoryPlan) -> ModelRunner:
    """The last stage, and what follows it."""
    runner = capture(context, loaded, memory)
    _log_summary(context, runner, memory)
    if not context.config.text.skip_tokenizer_init:  # Without a tokenizer, no image can come.
        runner.model.started()
    return runner


def describe(
    config: Config, mesh: Mesh = SINGLE_RANK, platform: Platform | None = None
) -> ModelDescription:
    """Stage 1: choose the model's path, dtype and context. It needs no weights and no device."""
    if pooling := read_pooling(config.model):
        return describe_pooling(config, pooling, (platform or Platform).encoder_dtype)
    drafting = config.speculation.drafting
    description = describe_model(
        config.model,
        quantization=config.quantization.quantization,
        kv_cache_dtype=config.quantization.kv_cache_dtype,
        mesh=mesh,
        enable_lora=config.lora.enable_lora,
        mtp_head=bool(drafting and drafting.method == "mtp"),
        compare_code=remote_code_difference,
    )
    check_expert_parallel(config, description)
    return description


def load(
    context: StartupContext, description: ModelDescription, platform: Platform, pinned: PinnedBudget
) -> LoadedModel:
    """Stage 2: load the model, any draft model and any adapters, and allocate the fixed buffers."""
    config, budget, offload = context.config, context.budget, None
    if config.device.deterministic:
        platform.use_invariant_kernels()
        check_deterministic(platform, context.mesh, description.impl)
    if gibibytes := config.parallel.cpu_offload_gb:
        from fleetwing.runner.weights.offload import plan_offload, with_offload

        offload = plan_offload(gibibytes, platform)

    with context.timed("weights"), torch.inference_mode():
        support = quant_support(platform)
        model = load_model(replace(description, support=support), platform.device, budget, offload)
        if model.offload:
            platform = with_offload(platform, model.offload)
            log.info(f"Offloaded {model.offload.nbytes / GIB:.2f} GiB of weights to the host.")
        weights, models, draft_bytes = [WeightManager(model, platform)], [model], 0
        draft = load_draft(config, model, platform.device, budget - model.weight_bytes)
        if draft and draft is not model.mtp_head:
            weights.append(WeightManager(draft, platform))
            models.append(draft)
            draft_bytes = draft.weight_bytes
    limits = _limits(context, platform, model, draft)
    if config.lora.enable_lora:
        from fleetwing.models.adapters.lora_model import LoraModel

        with context.timed("adapters"), torch.inference_mode():
            model = LoraModel(model, config.lora, platform.device, limits.rows, budget)
    specs = [spec for specs in context.all_gather_object(model.cache_specs) for spec in specs]
    if model.pooler:
        limits = pooling_limits(limits, model, config.scheduler, platform.tuning)
        workspace: Workspace = PoolingWorkspace(platform, model, limits)
    elif context.groups and context.mesh.replicas > 1:
        from fleetwing.runner.distributed.lockstep import LockstepWorkspace

        workspace = LockstepWorkspace(context.groups, platform, model, draft, limits, specs, True)
    else:
        workspace = Workspace(platform, model, draft, limits, specs, has_logits=context.mesh.last)
    swapper = Swapper(workspace, models, pinned)
    return LoadedModel(workspace, weights, model.weight_bytes + draft_bytes, swapper)


def plan_memory(context: StartupContext, loaded: LoadedModel) -> MemoryPlan:
    """Stage 3: compile the kernels on a minimal cache, measure a step, and size the real cache."""
    return measure_memory(context, loaded)[1](context.budget)


def measure_memory(
    context: StartupContext, loaded: LoadedModel
) -> tuple[MemoryUse, Callable[[int], MemoryPlan]]:
    """What the model takes before any cache, and a function from a budget to its plan."""
    workspace, budget, weights = loaded.workspace, context.budget, loaded.weight_bytes
    platform, model = workspace.platform, workspace.model
    costs = tuple(
        PoolCost(pool.slot_bytes, spec.window)
        for pool, spec in zip(workspace.pools, workspace.pool_specs, strict=True)
    )
    planner = CachePlanner(costs, workspace.limits, workspace.caches.states.slot_bytes)
    has_states = any(context.all_gather_object(bool(model.state_specs)))
    with context.timed("kernels"):
        workspace.allocate_cache(planner.capacity(0, 0))
        if not model.owns_cache and workspace.graphs.buckets.shapes():
            platform.warm_up(workspace.warm_up)
        working = _working_bytes(context, loaded)
    asked = context.config.device.deterministic
    settle_deterministic(asked, platform, context.mesh, model, context.all_gather_object)
    host_state_bytes = None
    if platform.tuning.own_memory:
        working += min(model.image_bytes, max(budget - weights - working, 0) // 2)
    else:
        host_state_bytes = max(model.weight_bytes, MIN_HOST_CACHE_BYTES)
        working += _host_tier_bytes(context.config)
    use = MemoryUse(budget, weights, working)
    return use, lambda nbytes: divide_memory(
        context.config,
        planner,
        use._replace(budget=nbytes),
        has_states,
        host_state_bytes,
        context.gather_in_replica,
    )


def capture(context: StartupContext, loaded: LoadedModel, memory: MemoryPlan) -> ModelRunner:
    """Stage 4: allocate the planned cache, and capture the graphs that read it."""
    workspace, eager = loaded.workspace, context.config.device.enforce_eager
    swapper = loaded.swapper
    swapper.pinned.claim(_host_tier_bytes(context.config), "the KV cache's host tier")
    if swapper.asleep:  # It has made way for another model.
        with context.timed("capture"), torch.inference_mode(), using(workspace.platform.ops):
            swapper.wake_up(WAKE_TAGS, memory.capacity, eager)
    else:
        with context.timed("cache"):
            workspace.allocate_cache(memory.capacity)
        if not eager:
            with context.timed("capture"):
                workspace.capture()
    if context.groups is None:
        runner = PoolingRunner if workspace.model.pooler else ModelRunner
        return runner(workspace, loaded.weights, swapper, memory, eager)
    from fleetwing.runner.distributed.lockstep import LockstepRunner
    from fleetwing.runner.distributed.rank_runner import RankRunner  # One device needs none of it.

    rank_runner = LockstepRunner if context.mesh.replicas > 1 else RankRunner
    return rank_runner(workspace, loaded.weights, swapper, memory, eager, context.mesh)


def _host_tier_bytes(config: Config) -> int:
    """One rank's part of the host tier."""
    return int(config.cache.kv_offloading_size * GIB) // config.parallel.world_size


def _check_host_tier(context: StartupContext) -> None:
    """Refuse a host tier that this machine lacks the memory for, before anything loads."""
    if not (own := _host_tier_bytes(context.config)):
        return
    hostname = socket.gethostname()
    wanted = own * context.all_gather_object(hostname).count(hostname)
    free = load_platform("cpu").memory()[0]
    if wanted > free:
        raise ConfigError(
            f"--kv-offloading-size needs {wanted / GIB:,.1f} GiB of this machine's memory, "
            f"but {free / GIB:,.1f} GiB are free.",
            fix="Lower it.",
        )


def _default_rows(context: StartupContext, tuning: Tuning, model: Model) -> int:
    """The platform's default max_num_seqs, or more where the KV cache will be large."""
    if not tuning.largest_max_num_seqs:
        return tuning.max_num_seqs
    # A recurrent state is as large as thousands of tokens, so such models get no more.
    specs = [] if model.state_specs else model.cache_specs
    token_bytes = sum(layer_cache(spec, model.dtype).slot_bytes for spec in specs)
    room = context.config.cache.kv_cache_memory_bytes or context.budget - model.weight_bytes
    rows = tuning.max_num_seqs
    if token_bytes:
        tokens = min(room // token_bytes, context.config.cache.kv_cache_tokens or room)
        # Its logits and their copy for logprobs, its tokens, and its slots in each pool.
        row_bytes = 4 * (2 * model.num_logits + (1 + len(set(specs))) * model.max_length)
        most = tuning.largest_max_num_seqs
        rows = default_max_num_seqs(rows, most, tokens, row_bytes / token_bytes)
    return min(context.all_gather_object(rows))


def _limits(
    context: StartupContext, platform: Platform, model: Model, draft: Model | None
) -> Capacity:
    """The sizes that do not depend on free memory: a `Capacity` with no pools and no states."""
    config, tuning, draft_entries = context.config, platform.tuning, 0
    rows = config.scheduler.max_num_seqs or _default_rows(context, tuning, model)
    asked = config.scheduler.max_num_batched_tokens
    budget = asked or tuning.step_tokens
    if drafting := config.speculation.drafting:
        each, batch = 1 + drafting.num_speculative_tokens, drafting.disable_by_batch_size
        # A recurrent draft model sets states aside for every request that may get drafts.
        usual = tuning.draft_entries // (2 if draft and draft.state_specs else 1)
        wanted = each * batch if batch else max(usual, each)
        draft_entries = min(wanted, each * rows, budget)
    return Capacity(
        rows=rows,
        step_tokens=budget + model.overrun,
        max_length=model.max_length,
        page_size=max(config.cache.block_size, tuning.page_size),
        pools=(),
        depth=tuning.depth,
        draft_entries=draft_entries,
        overlaps_drafts=can_overlap_drafts(platform, model, draft),
        draft_length=(draft or model).max_length,
        overrun=model.overrun,
        paced_tokens=None if asked else tuning.paced_tokens(model.hidden_size),
        step_multiple=tuning.step_multiple,
    )


def _working_bytes(context: StartupContext, loaded: LoadedModel) -> int:
    """Memory for all but weights and caches: measured on an accelerator, estimated on the host."""
    workspace, ranks = loaded.workspace, context.ranks_on_device
    platform, model, limits = workspace.platform, workspace.model, workspace.limits
    scratch = scratch_bytes(model.num_logits, limits.max_length, limits.entries)
    if not platform.tuning.own_memory or model.owns_cache:
        return scratch + (workspace.drafter.state_bytes if workspace.drafter else 0)
    before = platform.memory()[0]
    workspace.warm_up(largest=True)
    after = platform.memory()[0]
    held = max((context.free_bytes - loaded.weight_bytes * ranks - after) // ranks, 0)
    step = max(before - after, 0)
    # Captured graphs keep activations of their own, in proportion to the largest one's tokens.
    captured = max((shape.tokens for shape in workspace.graphs.buckets.shapes()), default=0)
    return held + step * captured // limits.step_tokens + scratch + DRIVER_BYTES


def _log_summary(context: StartupContext, runner: ModelRunner, memory: MemoryPlan) -> None:
    capacity, use, model = memory.capacity, memory.use, runner.model
    caches = f"KV cache {memory.kv_cache_bytes / GIB:.2f} GiB ({memory.kv_cache_tokens:,} tokens)"
    if model.pooler and not capacity.pools:
        caches = "no KV cache"
    if capacity.states:
        caches += f", recurrent states {memory.state_bytes / GIB:.2f} GiB ({capacity.states:,})"
    if capacity.host_pools:
        tokens = max(pool.pages for pool in capacity.host_pools) * capacity.page_size
        log.info(f"The host tier holds {tokens:,} tokens.")
    log.info(
        f"Memory on {runner.platform.describe()}: weights {use.weights / GIB:.2f} GiB, "
        f"working {use.working / GIB:.2f} GiB, {caches}, of {context.total_bytes / GIB:.1f} GiB"
    )
    if capacity.max_length < model.max_length:
        log.warning(
            f"The model's context is {model.max_length:,} tokens, but only "
            f"{capacity.max_length:,} fit in the KV cache: that is the longest request served."
        )
    if runner.platform.slowdown:
        log.warning(runner.platform.slowdown)
    log.info("Start-up: " + ", ".join(f"{name} {s:.1f} s" for name, s in context.seconds.items()))
