"""What a runner needs of a model, whichever path built it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from fleetwing.core.cache import CacheSpec, StateSpec
from fleetwing.core.request import Request
from fleetwing.layers.batch import Batch
from fleetwing.ops.attention import Layout

if TYPE_CHECKING:
    from fleetwing.layers.offload import Offload
    from fleetwing.models.source import Source


class Model(nn.Module, ABC):
    impl: str
    dtype: torch.dtype
    vocab_size: int
    hidden_size: int
    max_length: int  # The longest context that it supports.
    weight_bytes: int  # On the device.
    offload: "Offload | None" = None  # Has the weights that are not.
    source: "Source"  # Set by its loader.
    cache_specs: list[CacheSpec]  # One for each layer that keeps KV in our pools.
    state_specs: Sequence[StateSpec] = ()  # One for each recurrent layer.
    accepts_images = False
    capturable = True  # `forward` and `logits` can be captured and replayed.
    host_ops: frozenset[str] = frozenset()  # Ops that it can be captured with only as twins.
    image_bytes = 0  # Device memory that encoding its largest image takes.
    overrun = 0  # Tokens that a step may take beyond its budget, to finish an image.
    predictor: (
        "Model | None"  # The checkpoint's head for the token after next, if it was asked for.
    )

    def __init__(self) -> None:
        super().__init__()
        self.predictor = None

    @abstractmethod
    def forward(self, batch: Batch) -> Tensor:
        """The hidden states of the tokens that `batch.keep` names: [kept, hidden]."""

    @abstractmethod
    def logits(self, hidden: Tensor, out: Tensor) -> None:
        """[rows, hidden] -> `out`, which is [rows, vocabulary] in float32."""

    def hand_on(self, hidden: Tensor) -> Tensor:
        """What a predictor takes as `batch.previous`, from what `forward` returned."""
        return hidden

    def rehearse_images(self, tokens: int) -> None:
        """Use any kernels that admitting a prompt with images would, and that no step does."""

    def started(self) -> None:
        """Start-up is over, so slow work may begin in the background."""

    def prepare(self, layout: Layout) -> dict[int, str]:
        """Get ready for a step's entries. Returns the rows that cannot be computed, and why."""
        return {}

    def admit(self, row: int, request: Request) -> None:
        """A request has taken this row, for the first time or after a preemption."""

    def release(self, row: int) -> None:
        """The row's request has left it."""

    def weights_changed(self) -> None:
        """Weights were replaced in place, while no request ran."""

    def can_replay(self, layout: Layout) -> bool:
        """Whether a captured step would compute these entries correctly."""
        return True
