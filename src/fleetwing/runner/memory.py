"""Divides the memory that the weights leave among the cache groups."""

import bisect
from dataclasses import dataclass, field, replace

from fleetwing.core.cache import CacheSpec, Capacity, PoolSpec
from fleetwing.core.errors import ConfigError
from fleetwing.core.step import RUN
from fleetwing.ops.cache import slot_bytes

MIN_CONTEXT = 16
MIN_STATES = 2  # A request's own, and the snapshot that it starts from.


@dataclass(frozen=True)
class CachePlanner:
    layers: dict[CacheSpec, int]  # How many each group has.
    limits: Capacity  # Without pools, and with the longest context that is wanted.
    state_bytes: int = 0  # Of one slot, in all recurrent layers.
    draft_bytes: dict[CacheSpec, int] = field(default_factory=dict)  # More for a group's slots.
    window_tokens: int | None = None  # Beside a full pool, the most that a windowed one holds.

    def capacity(self, tokens: int, states: int) -> Capacity:
        return replace(self.limits, pools=self.pools(tokens), states=states)

    def states_within(self, budget: int) -> int:
        """Up to one for each request, as many snapshots again, and one for each draft."""
        most = 2 * self.limits.rows + max(self.limits.draft_entries, 16)
        return max(min(budget // max(self.state_bytes, 1) - 1, most), MIN_STATES)

    def pools(self, tokens: int) -> tuple[PoolSpec, ...]:
        """Pools for this many tokens. Beside a full pool, windowed ones need not keep up."""
        limits, pools = self.limits, []
        mixed = any(spec.window is None for spec in self.layers)
        for spec in self.layers:
            size = tokens
            if spec.window and mixed:
                # What running requests can hold, and as much again for the prefix cache.
                each = spec.window + RUN + 2 * limits.page_size
                size = min(size, 2 * (limits.rows * each + limits.depth * limits.step_tokens))
                size = min(size, max(self.window_tokens or size, each + limits.step_tokens))
            pools.append(PoolSpec(-(-size // limits.page_size), spec.window))
        return tuple(pools)

    def bytes(self, tokens: int) -> int:
        return sum(
            (pool.pages + 1)
            * self.limits.page_size
            * (slot_bytes(spec) * layers + self.draft_bytes.get(spec, 0))
            for (spec, layers), pool in zip(self.layers.items(), self.pools(tokens), strict=True)
        )

    def tokens_within(self, budget: int) -> int:
        """The most tokens that fit, up to twice what running requests could ever hold."""
        most = 2 * self.limits.rows * self.limits.max_length
        return bisect.bisect_right(range(1, most + 1), budget, key=self.bytes)

    def shrunk_windows(self, budget: int, length_is_fixed: bool) -> int | None:
        """If one whole context does not fit, windowed pools give way to full ones: as far as a
        length that was asked for needs, and otherwise by up to half."""
        length, tokens = self.limits.max_length, self.tokens_within(budget)
        if tokens >= length:
            return None

        def needed(size: int) -> int:
            return replace(self, window_tokens=size).bytes(length)

        fitting = bisect.bisect_right(range(1, tokens + 1), budget, key=needed)
        return max(fitting, 0 if length_is_fixed else tokens // 2, 1)

    def plan(self, budget: int, tokens: int, states: int, length_is_fixed: bool) -> Capacity:
        """Pools for `tokens`, and the longest context that any one request can then be promised."""
        if self.bytes(max(tokens, MIN_CONTEXT)) > budget:
            fitting = self.tokens_within(budget)
            raise ConfigError(
                f"A KV cache of {max(tokens, MIN_CONTEXT):,} tokens does not fit: the weights and "
                f"a step's activations leave {max(budget, 0) / 2**30:,.2f} GiB, for {fitting:,}.",
                fix="Raise --gpu-memory-utilization, or lower --kv-cache-tokens, "
                "--max-num-batched-tokens or --max-num-seqs. If another process took memory on "
                "the device meanwhile, start again.",
            )
        length = self.limits.max_length
        if tokens < length and (length_is_fixed or tokens < 2):
            raise ConfigError(
                f"The KV cache holds {tokens:,} tokens, but one request may need {length:,}.",
                fix=f"Set --max-model-len {tokens}, or give the cache more with "
                "--gpu-memory-utilization or --kv-cache-tokens.",
            )
        return replace(self.capacity(tokens, states), max_length=min(length, tokens))
