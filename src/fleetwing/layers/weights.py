"""Allocates layers' weights, and records which checkpoint tensor fills each."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fleetwing.layers.mesh import SINGLE_RANK, Mesh, Shard
from fleetwing.layers.quant.at_load import (
    Precision,
    Quantization,
    QuantSupport,
    choose_format,
    quantize_into,
)
from fleetwing.layers.quant.prequantized import QuantScheme, common_scheme, take_shard
from fleetwing.ops.quantized import Quantized, Rows

if TYPE_CHECKING:
    from fleetwing.layers.offload import Offload

META = torch.device("meta")
# A checkpoint's embedding or LM head is kept in these formats, and dequantized from others.
VOCABULARY_FORMATS = ("gguf", "nvfp4")
Make = Callable[[torch.device], Rows]


@dataclass(frozen=True)
class WeightTarget:
    """Where one checkpoint tensor goes. `put` takes it in any dtype, from any device."""

    shape: tuple[int, ...]  # In the checkpoint.
    put: Callable[[Any], object]  # Takes a Tensor, or a Quantized if `matrix` is one.
    shard: Shard | None = None  # The part of it that this rank holds.
    matrix: Rows | None = None  # The weight that `put` fills.
    stack: Rows | None = None  # All the experts, if `matrix` is part of one of them.


class Weights:
    """Allocates a model's weights, and lists the checkpoint tensors that fill them."""

    def __init__(
        self,
        dtype: torch.dtype,
        device: torch.device,
        quantization: Quantization = None,
        mesh: Mesh = SINGLE_RANK,
        offload: "Offload | None" = None,
        *,
        enable_lora: bool = False,
        original_vocab_size: int | None = None,
        kv_cache_dtype: str = "auto",
        support: QuantSupport = QuantSupport(),  # noqa: B008
    ) -> None:
        self.dtype = dtype
        self.device = device
        self.quantization = quantization
        self.mesh = mesh
        self.offload = offload
        self.enable_lora = enable_lora  # Adapters attach only to a Linear, which limits fusion.
        self.original_vocab_size = original_vocab_size  # Before --hf-overrides, if it is known.
        self.kv_cache_dtype = kv_cache_dtype
        self.support = support
        self.kv_scales: dict[str, Tensor] = {}  # Calibrated: [kv_heads, 2] by attention module.
        self.targets: dict[str, WeightTarget] = {}
        self.nbytes = 0  # Allocated on the device.
        self._skipped: set[str] = set()

    def blank(self, device: torch.device, mesh: Mesh | None = None) -> "Weights":
        """A new `Weights` with the same settings and nothing allocated."""
        offload = self.offload and self.offload.blank(device)
        return Weights(
            self.dtype,
            device,
            self.quantization,
            mesh or self.mesh,
            offload,
            enable_lora=self.enable_lora,
            original_vocab_size=self.original_vocab_size,
            kv_cache_dtype=self.kv_cache_dtype,
            support=self.support,
        )

    @property
    def cache_dtype(self) -> str:
        """The KV cache's dtype, as `CacheSpec.dtype` names it."""
        auto = self.kv_cache_dtype == "auto"
        return str(self.dtype).removeprefix("torch.") if auto else self.kv_cache_dtype

    @property
    def device_bytes(self) -> int:
        return self.nbytes + (self.offload.buffer_bytes if self.offload else 0)

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype or self.dtype, device=self.device)
        self.nbytes += tensor.nbytes
        return tensor

    def scheme(
        self, inputs: int, names: Sequence[str] = (), precision: Precision = "any"
    ) -> QuantScheme | None:
        """How a matrix that the tensors `names` fill is quantized, or None if it is plain."""
        if not callable(self.quantization):
            chosen = choose_format(self.quantization, precision, inputs, self.support.int8_group)
            return chosen and QuantScheme(*chosen)
        scheme = None if precision == "exact" else common_scheme(self.quantization, names, inputs)
        if scheme is None or scheme.format not in self.support.formats:
            return None
        return scheme if precision == "any" or scheme.format in VOCABULARY_FORMATS else None

    def matrix(
        self,
        *shape: int,
        precision: Precision = "any",
        names: Sequence[str] = (),
        row_alignment: int = 1,
    ) -> Rows:
        """Allocate [..., outputs, inputs], quantized as requested or as the tensors `names` are.

        Those tensors are cut and joined only at multiples of `row_alignment` rows.
        """
        scheme = self.scheme(shape[-1], names, precision)
        if scheme is None:
            make: Make = partial(_plain, shape, self.dtype)
        else:
            make = partial(
                Quantized.empty,
                shape,
                scheme.format,
                self.dtype,
                group=scheme.group,
                layout=scheme.layout,
                block_rows=scheme.block_rows and math.gcd(scheme.block_rows, row_alignment),
            )
        return self.place(make, offloadable=precision == "any")

    def place(self, make: Make, offloadable: bool) -> Rows:
        """Allocate a matrix, on the host if it is offloadable and the offload budget allows."""
        if (
            offloadable
            and self.offload
            and (offloaded := self.offload.allocate(make(META))) is not None
        ):
            return offloaded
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
            self.targets[name] = WeightTarget(tuple(shape), put, None, tensor, stack)
        else:
            shape[shard.dim] = shard.size
            self.targets[name] = WeightTarget(
                tuple(shape), lambda whole: put(take_shard(shard, whole)), shard, tensor, stack
            )

    def int8_copy(self, name: str) -> Quantized:
        """Allocate a matrix that the tensor `name` fills as well, at loading and in updates."""
        target = self.targets[name]
        copy = Quantized.empty(target.shape, "int8", self.dtype, self.device)
        self.nbytes += copy.nbytes

        def put(tensor: Tensor) -> None:
            target.put(tensor)
            assert target.matrix is not None
            quantize_into(copy, target.matrix)

        self.targets[name] = replace(target, put=put)
        return copy

    def skip(self, name: str) -> None:
        """Skip the checkpoint's tensor `name`, or all of the module `name`, on this rank."""
        self._skipped.add(name)

    def is_skipped(self, name: str) -> bool:
        """Whether the tensor is skipped. Whole parts match: `layers.1` is not `layers.11`."""
        owners = accumulate(name.split("."), lambda outer, inner: f"{outer}.{inner}")
        return name not in self.targets and not self._skipped.isdisjoint(owners)

    def tensor(self, name: str, *shape: int) -> Tensor:
        """Allocate a tensor that the checkpoint's `name` fills."""
        tensor = self.empty(*shape)
        self.fill_from(name, tensor)
        return tensor


def _plain(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=device)
