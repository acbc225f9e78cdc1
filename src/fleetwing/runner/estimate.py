"""Estimates, from a model's config alone, what start-up would find. `doctor MODEL` prints it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from fleetwing.core.cache import Capacity, TokenCacheSpec
from fleetwing.core.config import Config
from fleetwing.core.errors import ConfigError, ModelError
from fleetwing.layers.caches import layer_cache
from fleetwing.layers.mesh import SINGLE_RANK, Mesh
from fleetwing.models.loading.settings import check_fit
from fleetwing.models.sizing import ModelSizer, size_model
from fleetwing.platforms import Platform
from fleetwing.runner.memory import CachePlanner, MemoryPlan, MemoryUse, PoolCost, divide_memory
from fleetwing.runner.sampler import scratch_bytes
from fleetwing.runner.startup import DRIVER_BYTES, MIN_HOST_CACHE_BYTES, StartupContext, describe
from fleetwing.runner.weights.manager import quant_support
from fleetwing.runner.weights.offload import plan_offload

MAX_DEVICES = 64  # The search for the least number of devices ends here.
ACTIVATION_ROWS = 24  # A step's peak for each token, in rows of the hidden size. Start-up measures.


@dataclass(frozen=True)
class Estimate:
    """Its fields are the keys of `doctor MODEL --json`."""

    model_impl: str
    reason: str
    dtype: str
    quantization: str | None
    weight_bytes: int  # Of the whole model.
    kv_bytes_per_token: int  # In all layers, those with a window too.
    state_bytes_per_request: int
    model_max_len: int
    device: str
    device_bytes: int  # What each rank may use.
    fits: bool
    problem: str | None  # The error that start-up would give, if it does not fit.
    max_model_len: int  # The context that fits, or 0.
    kv_cache_tokens: int
    full_length_requests: int  # How many of `max_model_len` tokens can run at once.
    min_devices: int | None  # None if no split among MAX_DEVICES fits.
    min_devices_flags: str
    assumed: dict[str, str]  # For each key that the config cannot settle, why not.


class _Split(NamedTuple):
    tensor: int
    pipeline: int
    data: int  # The replicas that share experts.
    expert_parallel: bool

    @property
    def devices(self) -> int:
        return self.tensor * self.pipeline * self.data

    def meshes(self) -> Iterator[Mesh]:
        """Each stage's first rank. The ends come first, since they are usually the largest."""
        for stage in dict.fromkeys([self.pipeline - 1, *range(self.pipeline)]):
            yield Mesh(
                size=self.tensor,
                stage=stage,
                stages=self.pipeline,
                expert_parallel=self.expert_parallel,
                replicas=self.data,
            )

    @property
    def flags(self) -> str:
        sizes = {"tensor": self.tensor, "pipeline": self.pipeline, "data": self.data}
        flags = [f"--{kind}-parallel-size {size}" for kind, size in sizes.items() if size > 1]
        divides_experts = self.expert_parallel and self.tensor * self.data > 1
        return " ".join(flags + ["--enable-expert-parallel"] * divides_experts)


def estimate(config: Config, platform: Platform) -> Estimate:
    """Raises what start-up would for an unsupported config, but not for a lack of memory."""
    parallel = config.parallel
    asked = _Split(
        parallel.tensor_parallel_size,
        parallel.pipeline_parallel_size,
        parallel.data_parallel_size if parallel.shares_experts else 1,
        parallel.enable_expert_parallel,
    )
    support = quant_support(platform)
    description = replace(describe(config, next(asked.meshes()), platform), support=support)
    sizer = size_model(description)
    whole, dtype = sizer.sizes(SINGLE_RANK), description.dtype
    sizer.sizes(description.mesh)  # A split that the model cannot take is an error.
    budget = StartupContext(config, None, *platform.memory()).budget
    share = budget if platform.tuning.own_memory else budget // config.parallel.world_size
    planner = _Planner(config, platform, sizer)
    try:
        plan, problem = planner.plan(asked, share), None
    except ConfigError as error:
        plan, problem = None, error.message
    least = planner.least_split(asked, whole.weight_bytes, budget)
    length, tokens = (plan.capacity.max_length, plan.kv_cache_tokens) if plan else (0, 0)
    requests = min(tokens // length, plan.capacity.rows) if plan else 0
    if plan and whole.state_specs:
        requests = min(requests, plan.capacity.states)
    return Estimate(
        model_impl=sizer.impl,
        reason=sizer.reason,
        dtype=str(dtype).removeprefix("torch."),
        quantization=", ".join(whole.formats) or None,
        weight_bytes=whole.weight_bytes,
        kv_bytes_per_token=sum(layer_cache(s, dtype).slot_bytes for s in whole.cache_specs),
        state_bytes_per_request=sum(layer_cache(s, dtype).slot_bytes for s in whole.state_specs),
        model_max_len=sizer.max_length,
        device=platform.describe(),
        device_bytes=share,
        fits=plan is not None,
        problem=problem,
        max_model_len=length,
        kv_cache_tokens=tokens,
        full_length_requests=requests,
        min_devices=least.devices if least else None,
        min_devices_flags=least.flags if least else "",
        assumed=_assumptions(config, platform, sizer),
    )


def _assumptions(config: Config, platform: Platform, sizer: ModelSizer) -> dict[str, str]:
    assumed, description = dict(sizer.assumed), sizer.description
    if config.model.load_format != "dummy":
        if description.dtype_assumed:
            assumed["dtype"] = "The config names no dtype, so the tensors will decide."
        if callable(description.quantization):
            assumed["quantization"] = "The tensors decide which layers are quantized, and how."
    drafting = config.speculation.drafting
    left_out = {
        "A step's working memory is measured only at start-up.": platform.tuning.own_memory,
        "The room for adapters is not counted.": config.lora.enable_lora,
        "A draft model and its cache are not counted.": drafting and drafting.method != "ngram",
    }
    if reasons := [reason for reason, applies in left_out.items() if applies]:
        assumed["kv_cache_tokens"] = " ".join(reasons)
    return assumed


class _Planner:
    """Runs start-up's memory planner on estimated sizes."""

    def __init__(self, config: Config, platform: Platform, sizer: ModelSizer) -> None:
        self.config, self.platform, self.sizer = config, platform, sizer
        tuning, scheduler = platform.tuning, config.scheduler
        self.limits = Capacity(
            rows=scheduler.max_num_seqs or tuning.max_num_seqs,
            step_tokens=scheduler.max_num_batched_tokens or tuning.step_tokens,
            max_length=sizer.max_length,
            page_size=max(config.cache.block_size, tuning.page_size),
            pools=(),
            depth=tuning.depth,
        )
        self.working = scratch_bytes(sizer.vocab_size, sizer.max_length, self.limits.entries)
        if tuning.own_memory:
            row = sizer.hidden_size * sizer.description.dtype.itemsize
            # A rank's experts take the tokens of every replica that shares them.
            replicas = sizer.description.mesh.replicas
            self.working += (
                DRIVER_BYTES + ACTIVATION_ROWS * row * self.limits.step_tokens * replicas
            )
        gibibytes = config.parallel.cpu_offload_gb
        self.offload = plan_offload(gibibytes, platform) if gibibytes else None

    def plan(self, split: _Split, budget: int) -> MemoryPlan:
        """The plan of the stage with the least room. Raises ConfigError if one does not fit."""
        plans = (self._plan_rank(mesh, budget) for mesh in split.meshes())
        return min(plans, key=lambda plan: plan.kv_cache_tokens)

    def least_split(self, asked: _Split, weight_bytes: int, budget: int) -> _Split | None:
        """The split among the fewest devices with `budget` bytes each that would start.

        It keeps the expert parallelism of `asked`, and any replicas that share experts.
        """
        room = budget - self.working + self.config.parallel.cpu_offload_gb * 2**30
        fewest = max(int(-(-weight_bytes // max(room * asked.data, 1))), 1)
        for devices in range(fewest, MAX_DEVICES // asked.data + 1):
            for tensor in (size for size in range(devices, 0, -1) if devices % size == 0):
                split = asked._replace(tensor=tensor, pipeline=devices // tensor)
                if split.pipeline > 1 and (self.config.lora.enable_lora or split.data > 1):
                    continue
                try:
                    if all(self.sizer.can_split(mesh) for mesh in split.meshes()):
                        self.plan(split, budget)
                        return split
                except (ConfigError, ModelError):
                    continue
        return None

    def _plan_rank(self, mesh: Mesh, budget: int) -> MemoryPlan:
        sizes, dtype = self.sizer.sizes(mesh, self.offload), self.sizer.description.dtype
        check_fit(sizes.weight_bytes, budget, self.platform.device)
        pools: dict[TokenCacheSpec, int] = {}
        for spec in sizes.cache_specs:
            pools[spec] = pools.get(spec, 0) + layer_cache(spec, dtype).slot_bytes
        costs = tuple(PoolCost(nbytes, spec.window) for spec, nbytes in pools.items())
        state_bytes = sum(layer_cache(spec, dtype).slot_bytes for spec in sizes.state_specs)
        own_memory = self.platform.tuning.own_memory
        return divide_memory(
            self.config,
            CachePlanner(costs, self.limits, state_bytes),
            MemoryUse(budget, sizes.weight_bytes, self.working),
            bool(state_bytes),
            None if own_memory else max(sizes.weight_bytes, MIN_HOST_CACHE_BYTES),
        )
