"""Every op, whether or not anything has used it yet."""

import importlib
import pkgutil

import fleetwing.ops
from fleetwing.ops.op import REFERENCES, Twins


def references() -> Twins:
    for module in pkgutil.iter_modules(fleetwing.ops.__path__, "fleetwing.ops."):
        importlib.import_module(module.name)
    return REFERENCES
