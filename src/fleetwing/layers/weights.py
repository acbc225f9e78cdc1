"""How layers say which checkpoint tensors they need."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fleetwing.layers.mesh import ALONE, Mesh, Shard
from fleetwing.layers.quant.at_load import Precision, Quantization, choose_format, quantize_into
from fleetwing.layers.quant.kept import share_of
from fleetwing.ops.quantized import Quantized, Rows

if TYPE_CHECKING:
    from fleetwing.layers.offload import Offload

META = torch.device("meta")
Make = Callable[[torch.device], Rows]


@dataclass(frozen=True)
class Target:
    """Where one checkpoint tensor goes. `put` takes it in any dtype, from any device."""

    shape: tuple[int, ...]  # In the checkpoint.
    put: Callable[[Any], object]
    shard: Shard | None = None  # The part of it that `put` keeps.
    matrix: Rows | None = None  # What it fills. If that is quantized, `put` also takes codes.
    stack: Rows | None = None  # All the experts, if `matrix` is part of one of them.


class Weights:
    """Allocates a model's weights, and lists the checkpoint tensors that fill them."""

    def __init__(
        self,
        dtype: torch.dtype,
        device: torch.device,
        quantization: Quantization = None,
        mesh: Mesh = ALONE,
        offload: "Offload | None" = None,
        adapted: bool = False,
        original_tokens: int | None = None,
    ) -> None:
        self.dtype = dtype
        self.device = device
        self.quantization = quantization
        self.mesh = mesh
        self.offload = offload
        self.adapted = adapted  # Adapters may come, and they can change nothing but a Linear.
        self.original_tokens = original_tokens  # The vocabulary before any was added, if known.
        self.targets: dict[str, Target] = {}
        self.nbytes = 0  # Of those that are on the device.
        self._left: set[str] = set()

    def blank(self, device: torch.device, mesh: Mesh | None = None) -> "Weights":
        """The same settings, with nothing allocated."""
        offload = self.offload and self.offload.blank(device)
        kept = self.adapted, self.original_tokens
        return Weights(self.dtype, device, self.quantization, mesh or self.mesh, offload, *kept)

    @property
    def device_bytes(self) -> int:
        return self.nbytes + (self.offload.buffer_bytes if self.offload else 0)

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype or self.dtype, device=self.device)
        self.nbytes += tensor.nbytes
        return tensor

    def matrix(self, *shape: int, precision: Precision = "any", names: Sequence[str] = ()) -> Rows:
        """[..., outputs, inputs], in the format that was asked for, or that `names` are in."""
        chosen = choose_format(self.quantization, precision, shape[-1], names)
        if chosen is None:
            make: Make = partial(_plain, shape, self.dtype)
        else:
            make = partial(Quantized.empty, shape, chosen[0], self.dtype, group=chosen[1])
        return self.place(make, movable=precision == "any")

    def place(self, make: Make, movable: bool) -> Rows:
        """Allocate a matrix: in the host's memory if it may move, while the budget lasts."""
        if movable and self.offload and (kept := self.offload.keep(make(META))) is not None:
            return kept
        matrix = make(self.device)
        self.nbytes += matrix.nbytes
        return matrix

    def fill_from(
        self, name: str, tensor: Rows, shard: Shard | None = None, stack: Rows | None = None
    ) -> None:
        """Have `tensor`, which may be a view, filled from the checkpoint's `name`."""
        put: Any = tensor.copy_ if isinstance(tensor, Tensor) else partial(quantize_into, tensor)
        shape = list(tensor.shape)
        if shard is None:
            self.targets[name] = Target(tuple(shape), put, None, tensor, stack)
        else:
            shape[shard.dim] = shard.size
            self.targets[name] = Target(
                tuple(shape), lambda whole: put(share_of(shard, whole)), shard, tensor, stack
            )

    def leave(self, name: str) -> None:
        """This tensor, or all of this module's, belong to other ranks."""
        self._left.add(name)

    def is_elsewhere(self, name: str) -> bool:
        """Names match by whole parts, so that `layers.1` does not claim `layers.11`."""
        owners = accumulate(name.split("."), lambda outer, inner: f"{outer}.{inner}")
        return name not in self.targets and not self._left.isdisjoint(owners)

    def tensor(self, name: str, *shape: int) -> Tensor:
        tensor = self.empty(*shape)
        self.fill_from(name, tensor)
        return tensor


def _plain(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=device)
