"""What layers keep between steps. Layers with equal specs form a group, and share one pool."""

from dataclasses import dataclass


@dataclass(frozen=True)
class CacheSpec:
    heads: int  # Query heads. They take no room, but they shape the attention plan.
    kv_heads: int
    head_dim: int
    dtype: str  # A float type's name in torch, or "int8" or "fp8".
    window: int | None = None  # A token sees this many positions, its own included.


@dataclass(frozen=True)
class StateSpec:
    """A recurrent layer keeps one state for a whole prefix, however long that is."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int  # Of its convolution, which remembers one input fewer.
    dtype: str  # Of those inputs. The rest is float32.


@dataclass(frozen=True)
class PoolSpec:
    """A group's pool, as the scheduler sees it."""

    pages: int  # Usable ones, numbered from 1: padding tokens write to page 0.
    window: int | None = None


@dataclass(frozen=True)
class Capacity:
    """The sizes that settings, model and memory resolve to."""

    rows: int
    step_tokens: int
    max_length: int
    page_size: int
    pools: tuple[PoolSpec, ...]
    depth: int = 1  # Steps in flight.
    states: int = 0  # Slots for recurrent states, numbered from 1. Each spans all such layers.
    draft_entries: int = 0  # Drafts may fill a step up to this many entries.
    draft_length: int = 0  # The longest context in which tokens can be drafted.
    overrun: int = 0  # Of `step_tokens`, those set aside to finish an image that must stay whole.
    paced_tokens: int | None = None  # While requests decode, a step needs a backlog to be larger.

    @property
    def budget(self) -> int:
        return self.step_tokens - self.overrun

    @property
    def entries(self) -> int:
        """The most that a step can have."""
        return max(self.rows, self.draft_entries)
