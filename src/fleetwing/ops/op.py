"""Op dispatch. An op is defined by its reference, which a platform may replace with a kernel."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")
Kernels = Mapping[str, Callable[..., Any]]

REFERENCES: dict[str, Callable[..., Any]] = {}
_active_kernels: ContextVar[Kernels] = ContextVar("kernels", default=MappingProxyType({}))


def op(reference: Callable[P, R]) -> Callable[P, R]:
    """Register `reference` as an op. Calls go to the active kernel of its name, if there is one."""
    name = reference.__name__
    REFERENCES[name] = reference

    @functools.wraps(reference)
    def dispatch(*args: P.args, **kwargs: P.kwargs) -> R:
        return _active_kernels.get().get(name, reference)(*args, **kwargs)

    return dispatch


def package_of(function: Callable[..., Any]) -> str:
    """The package that defines a kernel or a method, which may be wrapped in a `partial`."""
    module = getattr(getattr(function, "func", function), "__module__", None) or ""
    return module.partition(".")[0]


def is_built_in(function: Callable[..., Any]) -> bool:
    """Whether a kernel or a method is Fleetwing's own, and not a plugin's."""
    return package_of(function) == "fleetwing"


@contextmanager
def using(kernels: Kernels) -> Iterator[None]:
    """Activate these kernels in this thread only, so that two platforms can coexist."""
    token = _active_kernels.set(kernels)
    try:
        yield
    finally:
        _active_kernels.reset(token)
