"""One step's inputs, as a model gets them."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from fleetwing.ops.attention import CacheView, Layout
from fleetwing.ops.images import Span
from fleetwing.ops.quantized import Rows
from fleetwing.ops.recurrent import State, StateView


@dataclass(frozen=True)
class Batch:
    """The step's tokens, laid end to end. Index tensors are int32."""

    ids: Tensor
    positions: Tensor
    rows: Tensor  # Padding has a row of its own, after the last real one.
    caches: Sequence[tuple[Rows, CacheView]]  # In the order of the model's `cache_specs`.
    keep: Tensor | None  # The tokens whose hidden states are wanted; None is all.
    layout: Layout | None  # None while a step is being captured, since its replays will differ.
    states: Sequence[tuple[State, StateView]] = ()  # In the order of the model's `state_specs`.
    # For a prediction head: what was handed on for the token before each of `ids`.
    previous: Tensor | None = None
    rope: Tensor | None = None  # In place of the layers' own tables. `positions` then index it.
    images: Sequence[Span] = ()  # Runs of tokens that see each other both ways.
