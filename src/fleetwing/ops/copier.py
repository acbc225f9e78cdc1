"""Copies from the host that may run beside a device's other work."""

from collections.abc import Callable

import torch
from torch import Tensor


class Copier:
    """The reference, which has finished each copy by the time it returns."""

    def empty_like(self, pattern: Tensor) -> Tensor:
        """Host memory that the device reads quickly."""
        return torch.empty(pattern.shape, dtype=pattern.dtype, device="cpu")

    def start(self, copies: list[tuple[Tensor, Tensor]]) -> Callable[[], None]:
        """Make each (destination, source) copy, after all earlier copies and all queued work.

        Work that is queued after the returned function has been called sees the results.
        """
        for destination, source in copies:
            destination.copy_(source)
        return lambda: None
