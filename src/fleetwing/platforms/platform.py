"""What the runner needs of a kind of hardware. The defaults suit a synchronous device."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fleetwing.ops.copier import Copier
from fleetwing.ops.op import Twins


@dataclass(frozen=True)
class Tuning:
    max_num_seqs: int
    step_tokens: int
    depth: int = 1  # Steps in flight.
    page_size: int = 1
    # Memory that is the device's own is filled with KV. Memory shared with the host is not.
    own_memory: bool = False
    # Token counts at which steps are captured: plain ones (see Layout), and the others.
    plain_buckets: tuple[int, ...] = ()
    mixed_buckets: tuple[int, ...] = ()
    # A step of up to this many tokens costs little more than a smaller one, so drafts may fill it.
    draft_entries: int = 24
    # Given a model's hidden size, the largest of the mixed buckets that is worth capturing.
    largest_bucket: Callable[[int], int] = lambda hidden: sys.maxsize
    # Given the same, the size beyond which a step gains too little to keep decodes waiting for it.
    paced_tokens: Callable[[int], int] = lambda hidden: sys.maxsize


class Platform(ABC):
    """Built from the text of --device: its name, which `:N` may follow."""

    name: str
    device: torch.device
    tuning: Tuning
    ops: Twins  # By name. An op that is left out runs its reference.
    collective_backend = "gloo"  # As torch.distributed names it.

    @abstractmethod
    def describe(self) -> str:
        """The device, for people."""

    @abstractmethod
    def memory(self) -> tuple[int, int]:
        """Free and total bytes."""

    def pack(self, weight: Any) -> Any:
        """Lay out a loaded linear's weight, or a stack of experts, for this platform's ops."""
        return weight

    def pack_embedding(self, table: Any) -> Any:
        """The same, for a table that only `embed` reads. A tied one goes through `pack`."""
        return table

    def copier(self) -> Copier:
        """What brings offloaded weights to the device."""
        return Copier()

    def trim(self) -> None:  # noqa: B027
        """Give memory that nothing uses back to the device."""

    def upload(self, array: np.ndarray, out: Tensor | None = None) -> Tensor:
        """Copy to the device, after the work queued so far. The caller leaves `array` alone."""
        tensor = torch.from_numpy(array)
        return tensor.to(self.device) if out is None else out.copy_(tensor)

    def download(self, tensor: Tensor) -> Callable[[], np.ndarray]:
        """Start a copy to the host. The function that comes back waits for it."""
        array = tensor.to("cpu", copy=True).numpy()
        return lambda: array

    def warm_up(self, steps: Callable[[], None]) -> None:
        """Run `steps`, which use every variant of every kernel. It may be run more than once."""
        steps()

    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        """A function that does what `step` does, on the same tensors, faster."""
        return step
