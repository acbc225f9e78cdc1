"""The ranks of one engine, joined by torch.distributed."""

import os
import socket
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from fleetwing.core.config import ParallelConfig
from fleetwing.core.errors import ConfigError
from fleetwing.layers.mesh import Mesh
from fleetwing.platforms import Platform

T = TypeVar("T")


class Group:
    """Ranks are numbered stage by stage. A process can belong to one group only."""

    def __init__(
        self, config: ParallelConfig, platform: Platform, rank: int, store: dist.Store
    ) -> None:
        size, world = config.tensor_parallel_size, config.world_size
        backend = config.collective_backend or platform.collective_backend
        if not dist.is_backend_available(backend):
            raise ConfigError(
                f"torch {torch.__version__} has no collective backend {backend!r}.",
                fix="Leave out --collective-backend, or use gloo.",
            )
        dist.init_process_group("gloo", store=store, rank=rank, world_size=world)
        self._rank, self._size, self._world = rank, size, world
        visible = os.environ.get("CUDA_VISIBLE_DEVICES") if platform.name == "cuda" else None
        device = socket.gethostname(), visible, str(platform.device)
        self.sharers = self.everyones(device).count(device)  # Ranks on this device.
        if backend == "nccl" and (self.sharers > 1 or platform.device.type != "cuda"):
            raise ConfigError(
                f"NCCL needs a GPU for each rank, but {self.sharers} are on {platform.device}.",
                fix="Use --device cuda, or --collective-backend gloo.",
            )
        stage, place = divmod(rank, size)
        stages = [list(range(first, first + size)) for first in range(0, world, size)]
        self._stage: Any = [dist.new_group(ranks, backend=backend) for ranks in stages][stage]
        self._all: Any = dist.new_group(backend=backend)
        # Gloo reads the host's memory only.
        self._wire = torch.device("cpu") if backend == "gloo" else platform.device
        self.capturable = backend != "gloo"
        self.mesh = Mesh(place, size, stage, len(stages), self)

    def everyones(self, value: T) -> list[T]:
        """Each rank's value, once all have come this far."""
        values: list[Any] = [None] * self._world
        dist.all_gather_object(values, value)
        return values

    def sum(self, x: Tensor) -> Tensor:
        total = self._outgoing(x)
        dist.all_reduce(total, group=self._stage)
        return total.to(x.device)

    def gather(self, x: Tensor) -> list[Tensor]:
        own = self._outgoing(x)
        parts = [torch.empty_like(own) for _ in range(self._size)]
        dist.all_gather(parts, own, group=self._stage)
        return [part.to(x.device) for part in parts]

    def broadcast(self, x: Tensor) -> None:
        value = self._outgoing(x)
        dist.broadcast(value, self._rank - self.mesh.rank, group=self._stage)
        x.copy_(value)

    def send(self, x: Tensor) -> None:
        dist.send(self._outgoing(x), self._rank + self._size, group=self._all)

    def receive(self, like: Tensor) -> Tensor:
        x = torch.empty(like.shape, dtype=like.dtype, device=self._wire)
        dist.recv(x, self._rank - self._size, group=self._all)
        return x.to(like.device)

    def _outgoing(self, x: Tensor) -> Tensor:
        return x.to(self._wire).contiguous()
