"""Where a loaded model's weights live: packed for the platform, replaced in place, or asleep."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import torch
from torch import Tensor

from fleetwing.core.errors import ModelError
from fleetwing.layers.embedding import Vocabulary
from fleetwing.layers.experts import ExpertStack
from fleetwing.layers.linear import Linear
from fleetwing.layers.weights import Target
from fleetwing.models.checkpoint import Tensors, differences, from_memory
from fleetwing.models.model import Model
from fleetwing.ops.quantized import Quantized, Rows
from fleetwing.platforms import Platform

SMALL = 2**16  # Bytes of a tensor that is not worth moving.


@dataclass(frozen=True)
class Packing:
    """A matrix that the platform laid out anew. The plain one keeps its views, but no memory."""

    plain: Rows
    packed: Any
    pack: Callable[[Rows], Any]

    def give_memory(self, byte: int | None) -> None:
        """Fill the plain matrix with `byte`, or take its memory away."""
        for tensor in tensors_in(self.plain):
            tensor.untyped_storage().resize_(0 if byte is None else tensor.nbytes)
            if byte is not None:
                tensor.view(torch.uint8).fill_(byte)


class Residence:
    def __init__(self, model: Model, platform: Platform) -> None:
        """Packs the model's weights."""
        self._source, self._platform = model.source, platform
        self._packings: dict[torch.UntypedStorage, Packing] = {}
        self._asleep: list[tuple[torch.UntypedStorage, torch.UntypedStorage]] = []
        self._opaque = False
        for module in model.modules():
            if isinstance(module, Linear):
                module.weight = self._pack(module.weight)
            elif isinstance(module, ExpertStack):
                if getattr(module.spec, "clamped", None) and "clamped_experts" not in platform.ops:
                    continue  # That op's reference could not read the platform's layout.
                module.gate_up, module.down = self._pack(module.gate_up), self._pack(module.down)
            elif isinstance(module, Vocabulary) and module.table is not None:
                module.table = self._pack(module.table, platform.pack_embedding)
        if model.offload:
            self._source.weights.targets.clear()

    def check(self, given: dict[str, Tensor]) -> None:
        """Raise if `update` could not take every one of these."""
        if self._opaque:
            raise ModelError(f"Weights cannot be updated on the {self._platform.name} platform.")
        weights, tensors = self._source.weights, self._source.arrange(from_memory(given))
        targets = {name: weights.targets[name] for name in tensors.keys() & weights.targets.keys()}
        exact = {name for name, target in targets.items() if _counts(target)}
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
        tensors, targets = self._source.arrange(from_memory(given)), self._source.weights.targets
        by_storage: dict[torch.UntypedStorage, Tensors] = {}
        for name, stored in tensors.items():
            storage = _storage(targets[name].matrix)
            if storage in self._packings:
                by_storage.setdefault(storage, {})[name] = stored
            else:
                targets[name].put(stored.read())
        for storage, parts in by_storage.items():
            self._repack(self._packings[storage], parts)

    def sleep(self, model: Model) -> None:
        """Move the model's tensors to the host. They keep their identity, but not their address."""
        if self._platform.device.type == "cpu":
            return
        owned = tensors_in([vars(module) for module in model.modules()])
        storages = {t.untyped_storage() for t in owned if t.device == self._platform.device}
        for storage in storages:
            if storage.nbytes() > SMALL and storage.resizable():
                self._asleep.append((storage, storage.cpu()))
                storage.resize_(0)

    def wake(self) -> None:
        """If memory runs out, this may be called again."""
        while self._asleep:
            storage, copy = self._asleep[-1]
            storage.resize_(copy.nbytes())
            storage.copy_(copy)
            self._asleep.pop()

    def _pack(self, plain: Rows, pack: Callable[[Rows], Any] | None = None) -> Any:
        pack = pack or self._platform.pack
        packed = pack(plain)
        storage = _storage(plain)
        storages = [tensor.untyped_storage() for tensor in tensors_in(packed)]
        if packed is plain or self._source.weights.offload:
            return packed
        if not storages or storage in storages:
            # A layout that we cannot see into. It may still use the plain matrix, or may not.
            self._opaque = True
            self._source.weights.targets.clear()
        else:
            self._packings[storage] = packing = Packing(plain, packed, pack)
            packing.give_memory(None)
        return packed

    def _repack(self, packing: Packing, parts: Tensors) -> None:
        """Packing only moves bits about. So the new parts are packed between zeros and between
        ones, and the bits on which the two agree are theirs: the other parts need no unpacking."""
        versions = []
        try:
            for byte in (0, 255):
                packing.give_memory(byte)
                for name, stored in parts.items():
                    self._source.weights.targets[name].put(stored.read())
                versions.append(tensors_in(packing.pack(packing.plain)))
        finally:
            packing.give_memory(None)
        for three in zip(tensors_in(packing.packed), *versions, strict=True):
            old, low, high = (tensor.view(torch.uint8) for tensor in three)
            others = low ^ high
            old.copy_(old & others | low & ~others)


def tensors_in(value: Any) -> Iterator[Tensor]:
    """Those of a matrix in any format, of an adapter's product, or of a collection of such."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)
    elif is_dataclass(value) and hasattr(value, "shape") and hasattr(value, "device"):
        yield from tensors_in([getattr(value, field.name) for field in fields(value)])
    else:
        yield from getattr(value, "adapter_tensors", ())


def _storage(matrix: Rows | None) -> Any:
    return None if matrix is None else next(tensors_in(matrix)).untyped_storage()


def _counts(target: Target) -> bool:
    return isinstance(target.matrix, Tensor) and not target.matrix.is_floating_point()
