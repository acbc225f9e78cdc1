"""What every path does around an image encoder: feed it, count its output and remember that."""

from collections import OrderedDict
from collections.abc import Hashable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from fleetwing.core.errors import RequestError

CACHE_BYTES = 128 * 2**20


class Encodings(nn.Module):
    """The encoder's latest outputs. As a module, they leave the device when its owner sleeps."""

    def __init__(self) -> None:
        super().__init__()
        self._recent: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()

    def get(self, key: Hashable) -> Any:
        if key not in self._recent:
            return None
        self._recent.move_to_end(key)
        return self._recent[key][0]

    def put(self, key: Hashable, output: Any, size: int) -> None:
        self._recent[key] = output, size
        while sum(size for _, size in self._recent.values()) > CACHE_BYTES:
            self._recent.popitem(last=False)

    def clear(self) -> None:
        self._recent.clear()


def on_device(
    arrays: Mapping[str, np.ndarray], dtype: torch.dtype, device: torch.device
) -> dict[str, Tensor]:
    tensors = {name: torch.tensor(array, device=device) for name, array in arrays.items()}
    return {name: t.to(dtype) if t.is_floating_point() else t for name, t in tensors.items()}


def any_length() -> AbstractContextManager[None]:
    """SDPA without cuDNN, which spends a third of a second planning for each new length."""
    return sdpa_kernel(
        [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    )


def check_count(made: int, places: int) -> None:
    if made != places:
        raise RequestError(
            f"The images give {made:,} embeddings, but the prompt has {places:,} "
            "placeholders for them.",
            field="image",
        )


def refusal(error: Exception) -> RequestError:
    if isinstance(error, RequestError):
        return error
    cause = " ".join(str(error).split())[:300]
    return RequestError(f"The model could not read the images: {cause}", field="image")
