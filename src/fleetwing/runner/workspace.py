"""All that a runner keeps on the device beside the weights: tables, buffers, caches and graphs."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch

from fleetwing.core.cache import CacheSpec, Capacity, TokenCacheSpec
from fleetwing.core.step import STATE_POOL, Masks
from fleetwing.layers.caches import CachePool, layer_cache
from fleetwing.models.draft_heads.dflash import DFlashHead
from fleetwing.models.draft_heads.eagle3 import Eagle3Head
from fleetwing.models.model import Model
from fleetwing.ops.logits import log_softmax
from fleetwing.ops.op import using
from fleetwing.platforms import Platform
from fleetwing.runner.block_draft_runner import BlockDraftRunner
from fleetwing.runner.draft_runner import DraftRunner
from fleetwing.runner.graph_runner import GraphRunner
from fleetwing.runner.host_cache import HostCache
from fleetwing.runner.model_caches import ModelCaches
from fleetwing.runner.mtp_state import MTPState
from fleetwing.runner.request_table import RequestTable
from fleetwing.runner.sampler import CHUNK_ROWS

IMAGE_WARM_UP_TOKENS = (2, 256)  # RoPE has one kernel variant for few tokens, and one for many.
# For a draft model without attention, whose runner still follows a pool's pages. It holds nothing.
UNUSED_POOL = CacheSpec(1, 1, 64, "bfloat16")


class Workspace:
    """Tables and buffers last as long as it does. Caches and graphs can be freed and made anew."""

    graph_runner = GraphRunner

    def __init__(
        self,
        platform: Platform,
        model: Model,
        draft: Model | None,
        limits: Capacity,
        cache_specs: Sequence[TokenCacheSpec],
        has_logits: bool,
    ) -> None:
        """`cache_specs` are those of all pipeline stages, since one scheduler serves them all."""
        self.platform, self.model, self.limits = platform, model, limits
        self.pool_specs = list(dict.fromkeys(cache_specs))
        # A draft's KV lies in the same slots as the target's, in a pool that keeps every position.
        if draft and all(spec.window for spec in self.pool_specs):
            spec = draft.cache_specs[0] if draft.cache_specs else UNUSED_POOL
            full = replace(spec, window=None) if isinstance(spec, CacheSpec) else spec
            self.pool_specs.append(full)
        pools = {spec: pool for pool, spec in enumerate(self.pool_specs)}
        draft_pool = next((pool for spec, pool in pools.items() if not spec.window), 0)
        kinds = [
            layer_cache(s, model.dtype) for s in (*pools, *(draft.cache_specs if draft else ()))
        ]

        with self._on_platform():
            self.table = table = RequestTable(
                platform,
                limits.rows,
                limits.max_length,
                len(pools),
                limits.page_size,
                model.vocab_size,
                math.lcm(*(kind.table_multiple(limits.max_length) for kind in kinds)),
            )
            mtp_state = None
            if draft and (draft is model.mtp_head or isinstance(draft, Eagle3Head)):
                mtp_state = MTPState(draft, table.slots[draft_pool])
            self.caches = ModelCaches(model, pools)
            self.graphs = self.graph_runner(
                platform, model, limits, table, self.caches, mtp_state, has_logits=has_logits
            )
            self.drafter: DraftRunner | None = None
            if isinstance(draft, DFlashHead):
                self.drafter = BlockDraftRunner(platform, draft, limits, table, draft_pool, None)
                self.graphs.save_for_head = self.drafter.store_context
            elif draft:
                self.drafter = DraftRunner(platform, draft, limits, table, draft_pool, mtp_state)
        if self.drafter:
            self.graphs.inputs.accepted = self.drafter.accepted
        self._mtp_state = mtp_state
        self.host_cache: HostCache | None = None
        self._all_graphs = [self.graphs, self.drafter.graphs] if self.drafter else [self.graphs]

        # Each of the scheduler's pools, with all that its slots hold: the drafter's caches too.
        self.pools = [
            CachePool(
                [cache for graphs in self._all_graphs for cache in graphs.caches.in_pool(pool)]
                + ([mtp_state.cache] if mtp_state and pool == draft_pool else [])
            )
            for pool in pools.values()
        ]

    def allocate_cache(self, capacity: Capacity) -> None:
        """Replace any caches with empty ones of this size. Captured graphs are dropped."""
        pool_slots = [(pool.pages + 1) * capacity.page_size for pool in capacity.pools]
        with self._on_platform():
            self.free_cache()
            self.caches.allocate(pool_slots, capacity.states, self.platform.device)
            if self.drafter:
                self.drafter.allocate_cache(pool_slots)
            if capacity.host_pools or capacity.host_states:
                pools = dict(enumerate(self.pools)) | {STATE_POOL: self.caches.states}
                self.host_cache = HostCache(self.platform, pools, capacity)

    def free_cache(self) -> None:
        """Free the caches, and the graphs that read them."""
        if self.host_cache:
            self.host_cache.drain()
            self.host_cache = None
        for graphs in self._all_graphs:
            graphs.caches.free()
            graphs.drop_graphs()
        if self._mtp_state:
            self._mtp_state.cache.free()

    def warm_up(self, largest: bool = False) -> None:
        """Use every variant of every kernel; or, if `largest`, as much memory as any step will."""
        model, table = self.model, self.table
        with self._on_platform():
            for graphs in self._all_graphs:
                graphs.warm_up(
                    graphs.largest_shapes if largest else graphs.buckets.representatives()
                )
            if self.graphs.has_logits:
                self._warm_up_prompt_logprobs()
            if self.drafter and self.limits.overlaps_drafts:
                self.drafter.accepted.warm_up()
            longest = min(max(self.graphs.buckets.mixed, default=1), self.limits.max_length)
            for tokens in () if largest else IMAGE_WARM_UP_TOKENS:
                model.warm_up_images(min(tokens, longest))
            words = -(-model.vocab_size // 32)
            self.graphs.sampler.mask(Masks([0], np.full((1, words), -1, np.int32)))
            log_softmax(self.graphs.sampler.logits[:1])
            for tensor in (table.tokens, table.settings):
                table.write(tensor, [(table.padding_row, 0, np.zeros(1, np.int32))])

    def capture(self) -> None:
        """Capture the graphs of each model that allows it."""
        # The references of `host_ops` read on the host, which a real graph cannot replay.
        replays_by_calling = type(self.platform).capture is Platform.capture
        offload = self.model.offload
        kernels = self.platform.ops.keys() - (offload.wrapped_references if offload else ())
        with self._on_platform():
            for graphs in self._all_graphs:
                has_kernels = graphs.model.host_ops <= kernels
                if graphs.model.capturable and (replays_by_calling or has_kernels):
                    graphs.capture()

    def _warm_up_prompt_logprobs(self) -> None:
        """A chunk of prompt logprobs may have more rows of logits than any step samples."""
        model, rows = self.model, CHUNK_ROWS
        hidden = torch.zeros(
            rows, model.hidden_size, dtype=model.dtype, device=self.platform.device
        )
        while rows > self.limits.entries:
            model.logits(hidden[:rows], self.graphs.sampler.logits[:rows])
            rows //= 2

    @contextmanager
    def _on_platform(self) -> Iterator[None]:
        with torch.inference_mode(), using(self.platform.ops):
            yield
