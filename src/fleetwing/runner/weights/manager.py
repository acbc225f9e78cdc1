"""Packs a model's weights for the platform, and updates them in place."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import torch
from torch import Tensor

from fleetwing.core.errors import ModelError
from fleetwing.layers.embedding import Vocabulary
from fleetwing.layers.experts import ExpertStack
from fleetwing.layers.layer_inputs import LayerInputs
from fleetwing.layers.linear import Linear
from fleetwing.layers.quant.at_load import QuantSupport
from fleetwing.layers.weights import WeightTarget
from fleetwing.models.loading.checkpoint import Tensors, differences, from_memory
from fleetwing.models.model import Model
from fleetwing.ops.quantized import Quantized, Rows
from fleetwing.platforms import Platform


@dataclass(frozen=True)
class Packing:
    """A matrix in the platform's layout. The plain original keeps its views, but no memory."""

    plain: Rows
    packed: Any
    pack: Callable[[Rows], Any]

    def fill_plain(self, byte: int) -> None:
        """Give the plain matrix memory again, with every byte set to `byte`."""
        for tensor in tensors_in(self.plain):
            tensor.untyped_storage().resize_(tensor.nbytes)
            tensor.view(torch.uint8).fill_(byte)

    def free_plain(self) -> None:
        for tensor in tensors_in(self.plain):
            tensor.untyped_storage().resize_(0)


class WeightManager:
    """Manages one model's weights. Constructing it packs them."""

    def __init__(self, model: Model, platform: Platform) -> None:
        self._model, self._source, self._platform = model, model.source, platform
        self._packings: dict[torch.UntypedStorage, Packing] = {}
        self._opaque = False
        for module in model.modules():
            if isinstance(module, Linear):
                module.weight = self._pack(module.weight)
            elif isinstance(module, ExpertStack):
                if module.op != "experts" and module.op not in platform.ops:
                    continue  # That op's reference could not read the platform's layout.
                module.gate_up, module.down = self._pack(module.gate_up), self._pack(module.down)
            elif isinstance(module, Vocabulary | LayerInputs) and isinstance(module.table, Rows):
                module.table = self._pack(module.table, platform.pack_embedding)
        if model.offload:
            self._source.weights.targets.clear()

    def check(self, given: dict[str, Tensor]) -> None:
        """Raise unless `update` can take every one of these tensors."""
        if self._opaque:
            raise ModelError(f"Weights cannot be updated on the {self._platform.name} platform.")
        weights, tensors = self._source.weights, self._source.arrange(from_memory(given))
        targets = {name: weights.targets[name] for name in tensors.keys() & weights.targets.keys()}
        exact = {name for name, target in targets.items() if _holds_integers(target)}
        if problems := differences(tensors, targets, exact):
            raise ModelError(f"The tensors do not match the model; {problems}.")
        for name, target in targets.items():
            if callable(weights.quantization) and isinstance(target.matrix, Quantized):
                raise ModelError(
                    f"{name} came quantized in the checkpoint, and cannot be replaced.",
                    fix="Load the unquantized model, with --quantization if need be.",
                )
            tensor = tensors[name].read()
            dtype = weights.dtype if target.matrix is None else target.matrix.dtype
            if tensor.numel() and not torch.stack(tensor.aminmax()).to(dtype).isfinite().all():
                raise ModelError(f"{name} holds NaN or infinity in {dtype}.")

    def update(self, given: dict[str, Tensor]) -> None:
        """Overwrite weights at their addresses, so that captured graphs stay valid."""
        tensors, targets = self._source.arrange(from_memory(given)), self._source.weights.targets
        by_storage: dict[torch.UntypedStorage, Tensors] = {}
        for name, stored in tensors.items():
            storage = _storage(targets[name].matrix)
            if storage is not None and storage in self._packings:
                by_storage.setdefault(storage, {})[name] = stored
            else:
                targets[name].put(stored.read())
        for storage, parts in by_storage.items():
            self._repack(self._packings[storage], parts)

    def _pack(self, plain: Rows, pack: Callable[[Rows], Any] | None = None) -> Any:
        pack = pack or self._platform.pack
        packed = pack(plain)
        storage = next(tensors_in(plain)).untyped_storage()
        storages = [tensor.untyped_storage() for tensor in tensors_in(packed)]
        if packed is plain or self._source.weights.offload:
            return packed
        if not storages or storage in storages:
            # An opaque layout may still use the plain matrix, so that is neither freed nor written.
            self._opaque = True
            self._source.weights.targets.clear()
        else:
            self._packings[storage] = packing = Packing(plain, packed, pack)
            packing.free_plain()
        return packed

    def _repack(self, packing: Packing, parts: Tensors) -> None:
        """Replace some parts of a packed matrix, such as Q in QKV, without unpacking the others.

        Packing only permutes bits. So the new parts are packed twice, with the rest all zeros and
        then all ones, and the bits on which the two results agree belong to the new parts.
        """
        versions = []
        try:
            for byte in (0, 255):
                packing.fill_plain(byte)
                for name, stored in parts.items():
                    self._source.weights.targets[name].put(stored.read())
                versions.append(tensors_in(packing.pack(packing.plain)))
        finally:
            packing.free_plain()
        for three in zip(tensors_in(packing.packed), *versions, strict=True):
            old, low, high = (tensor.view(torch.uint8) for tensor in three)
            others = low ^ high
            old.copy_(old & others | low & ~others)


def quant_support(platform: Platform) -> QuantSupport:
    packs = type(platform).pack is not Platform.pack
    return QuantSupport(platform.formats, platform.int8_group, packs)


def tensors_in(value: Any) -> Iterator[Tensor]:
    """The tensors of a matrix in any format, of a LoRA GEMM, or of a collection of those."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)
    elif is_dataclass(value) and hasattr(value, "shape") and hasattr(value, "device"):
        yield from tensors_in([getattr(value, field.name) for field in fields(value)])
    else:
        yield from getattr(value, "adapter_tensors", ())


def _storage(matrix: Rows | None) -> torch.UntypedStorage | None:
    return None if matrix is None else next(tensors_in(matrix)).untyped_storage()


def _holds_integers(target: WeightTarget) -> bool:
    return isinstance(target.matrix, Tensor) and not target.matrix.is_floating_point()
