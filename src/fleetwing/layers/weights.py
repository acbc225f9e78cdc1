"""How layers say which checkpoint tensors they need."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from fleetwing.layers.quant.at_load import Precision, choose_format, quantize_into
from fleetwing.ops.quantized import Quantized, Rows


@dataclass(frozen=True)
class Target:
    """Where one checkpoint tensor goes. `put` takes it in any dtype, from any device."""

    shape: tuple[int, ...]
    put: Callable[[Tensor], object]


class Weights:
    """Allocates a model's weights, and lists the checkpoint tensors that fill them."""

    def __init__(
        self, dtype: torch.dtype, device: torch.device, quantization: str | None = None
    ) -> None:
        self.dtype = dtype
        self.device = device
        self.quantization = quantization
        self.targets: dict[str, Target] = {}
        self.nbytes = 0

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype or self.dtype, device=self.device)
        self.nbytes += tensor.nbytes
        return tensor

    def matrix(self, *shape: int, precision: Precision = "any") -> Rows:
        """[..., outputs, inputs], in the format that was asked for."""
        chosen = choose_format(self.quantization, precision, shape[-1])
        if chosen is None:
            return self.empty(*shape)
        format, group = chosen
        matrix = Quantized.empty(shape, format, self.dtype, self.device, group)
        self.nbytes += matrix.nbytes
        return matrix

    def fill_from(self, name: str, tensor: Rows) -> None:
        """Have `tensor`, which may be a view, filled from the checkpoint's `name`."""
        put = tensor.copy_ if isinstance(tensor, Tensor) else partial(quantize_into, tensor)
        self.targets[name] = Target(tuple(tensor.shape), put)

    def tensor(self, name: str, *shape: int) -> Tensor:
        tensor = self.empty(*shape)
        self.fill_from(name, tensor)
        return tensor
