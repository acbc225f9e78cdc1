"""An op is defined by its reference. A platform may supply a twin with the same signature."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")
Twins = Mapping[str, Callable[..., Any]]

REFERENCES: dict[str, Callable[..., Any]] = {}
_twins: ContextVar[Twins] = ContextVar("twins", default=MappingProxyType({}))


def op(reference: Callable[P, R]) -> Callable[P, R]:
    name = reference.__name__
    REFERENCES[name] = reference

    @functools.wraps(reference)
    def dispatch(*args: P.args, **kwargs: P.kwargs) -> R:
        return _twins.get().get(name, reference)(*args, **kwargs)

    return dispatch


@contextmanager
def using(twins: Twins) -> Iterator[None]:
    """Run ops through `twins`, in this thread only, so that two platforms can coexist."""
    token = _twins.set(twins)
    try:
        yield
    finally:
        _twins.reset(token)
