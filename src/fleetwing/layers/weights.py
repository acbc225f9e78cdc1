"""How layers say which checkpoint tensors they need."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Target:
    """Where one checkpoint tensor goes. `put` takes it in any dtype, from any device."""

    shape: tuple[int, ...]
    put: Callable[[Tensor], object]


class Weights:
    """Allocates a model's weights, and lists the checkpoint tensors that fill them."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype = dtype
        self.device = device
        self.targets: dict[str, Target] = {}
        self.nbytes = 0

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype or self.dtype, device=self.device)
        self.nbytes += tensor.nbytes
        return tensor

    def fill_from(self, name: str, tensor: Tensor) -> None:
        """Have `tensor`, which may be a view, filled from the checkpoint's `name`."""
        self.targets[name] = Target(tuple(tensor.shape), tensor.copy_)

    def tensor(self, name: str, *shape: int) -> Tensor:
        tensor = self.empty(*shape)
        self.fill_from(name, tensor)
        return tensor
