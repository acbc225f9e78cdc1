"""Sees each torch operation that a model's own code runs, outside our ops."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fleetwing.ops.op import REFERENCES, Twins, using

INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
SHAPED_BY_DATA = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


class Watch(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.names: list[str] = []
        self.syncs: set[str] = set()  # Those that wait for the device, or copy from the host.
        self.paused = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.paused:
            return func(*args, **kwargs)
        with self:  # In inference mode, composite operations arrive whole.
            result = func.decompose(*args, **kwargs)
        if result is NotImplemented:
            result = func(*args, **kwargs)
            name = func.overloadpacket.__name__
            self.names.append(name)
            if _syncs(name, func, args, result):
                self.syncs.add(name)
        return result

    def unwatched(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            before, self.paused = self.paused, True
            try:
                return function(*args, **kwargs)
            finally:
                self.paused = before

        return call


class _Reads(TorchFunctionMode):
    """Of a tensor on the host, these run no operation for `Watch` to see."""

    def __init__(self, watch: Watch) -> None:
        super().__init__()
        self.watch = watch

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.tolist, Tensor.numpy, Tensor.cpu) and not self.watch.paused:
            self.watch.syncs.add(func.__name__)
        return func(*args, **kwargs or {})


@contextmanager
def watching(twins: Twins = REFERENCES) -> Iterator[Watch]:
    watch = Watch()
    ops = {name: watch.unwatched(op) for name, op in twins.items()}
    with using(ops), watch, _Reads(watch):
        yield watch


def _syncs(name: str, func: Any, args: Any, result: Any) -> bool:
    if name == "lift_fresh":  # A tensor made from Python's values.
        return True
    tensors = [x for x in tree_leaves((args, result)) if isinstance(x, Tensor)]
    copies = name in ("_to_copy", "copy_")  # Elsewhere a scalar on the host is just a number.
    if len({x.device for x in tensors if not x.is_meta and (x.ndim or copies)}) > 1:
        return True
    if name in INDEXING:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return not SHAPED_BY_DATA.isdisjoint(func.tags)
