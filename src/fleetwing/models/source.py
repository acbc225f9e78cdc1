"""What a loaded model remembers of its checkpoint, for adapters and for updates."""

from collections.abc import Callable
from dataclasses import dataclass

from fleetwing.core.errors import ModelError
from fleetwing.layers.weights import Weights
from fleetwing.models.checkpoint import Tensors, settle_tie


@dataclass(frozen=True)
class Source:
    weights: Weights
    rename: Callable[[Tensors], Tensors]  # From a checkpoint's names to the targets'.
    ties: dict[str, str]  # For a tensor that is another one, the other's name.

    def arrange(self, saved: Tensors) -> Tensors:
        """Those of `saved` that concern this rank, under its targets' names."""
        tensors = self.rename(saved)
        for other, kept in self.ties.items():
            if not settle_tie(tensors, kept, other):
                raise ModelError(f"{other} and {kept} differ, but the model has them as one.")
        return {name: t for name, t in tensors.items() if not self.weights.is_elsewhere(name)}
