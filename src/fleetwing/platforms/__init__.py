"""Kinds of hardware, and the choice among them."""

import importlib

import torch

from fleetwing.core.errors import ConfigError
from fleetwing.platforms.platform import Platform

PLATFORMS = {"cpu": "CpuPlatform", "cuda": "CudaPlatform"}


def load_platform(device: str) -> Platform:
    if device == "auto":
        device = "cuda" if torch.version.cuda and torch.cuda.is_available() else "cpu"
    name = device.partition(":")[0]
    if name not in PLATFORMS:
        raise ConfigError(
            f"There is no device {device!r}.", fix=f"Use auto, {' or '.join(PLATFORMS)}."
        )
    return getattr(importlib.import_module(f"{__name__}.{name}"), PLATFORMS[name])(device)
