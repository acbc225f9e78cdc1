"""Kinds of hardware, and the choice among them. A plugin builds on the names in `__all__`."""

import importlib

import torch

from fleetwing.ops.copier import Copier
from fleetwing.platforms.platform import Platform, Tuning

__all__ = ["Copier", "Platform", "Tuning", "device_name", "load_platform"]

PLATFORMS = {"cpu": "CpuPlatform", "cuda": "CudaPlatform"}


def device_name(device: str) -> str:
    if device != "auto":
        return device
    return "cuda" if torch.version.cuda and torch.cuda.is_available() else "cpu"


def load_platform(device: str) -> Platform:
    device = device_name(device)
    name = device.partition(":")[0]
    if name not in PLATFORMS:
        from fleetwing.platforms.plugins import load_plugin

        return load_plugin(device, ["auto", *PLATFORMS])
    return getattr(importlib.import_module(f"{__name__}.{name}"), PLATFORMS[name])(device)
