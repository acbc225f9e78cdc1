"""Stands between a vision model and its own image encoder, to count and to remember."""

from collections import OrderedDict
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from fleetwing.core.errors import RequestError
from fleetwing.core.request import Request
from fleetwing.models.hf.skeleton import HfModel

CACHE_BYTES = 128 * 2**20
UNUSED = ("hidden_states", "attentions")  # Of each layer of the tower, and many times the size.


class ImageEncoder:
    def __init__(self, model: HfModel, dtype: torch.dtype, device: torch.device) -> None:
        self.model, self.dtype, self.device = model, dtype, device
        self.encoded = 0  # How many times the encoder has run.
        self._encode = model.base_model.get_image_features
        model.base_model.get_image_features = self._features
        self._recent: OrderedDict[Any, tuple[Any, int]] = OrderedDict()
        self._request: Request | None = None

    @classmethod
    def of(cls, model: HfModel, dtype: torch.dtype, device: torch.device) -> Self | None:
        sees = hasattr(model.base_model, "get_image_features") and model.base_model is not model
        has_tower = getattr(model.config, "vision_config", True) is not None
        return cls(model, dtype, device) if sees and has_tower else None

    def inputs(self, request: Request) -> dict[str, Tensor]:
        """The keywords for the forward pass that shows the model this request's images."""
        assert request.images
        self._request = request
        if hasattr(self.model.base_model, "rope_deltas"):  # Left there by the last request.
            self.model.base_model.rope_deltas = None
        arrays = request.images.inputs.items()
        tensors = {name: torch.tensor(array.numpy(), device=self.device) for name, array in arrays}
        return {n: t.to(self.dtype) if t.is_floating_point() else t for n, t in tensors.items()}

    def confirm(self) -> None:
        if self._request is not None:
            self._request = None
            raise RequestError("The model made no use of the images.", field="image")

    def _features(self, *args: Any, **kwargs: Any) -> Any:
        request, self._request = self._request, None
        assert request and request.images
        key = (request.cache_salt, *request.images.digests)
        output, size = self._recent.pop(key) if key in self._recent else self._run(args, kwargs)
        parts = tree_leaves(getattr(output, "pooler_output", output))
        made = sum(part.shape[:-1].numel() for part in parts)
        if made != (places := sum(map(len, request.images.positions))):
            raise RequestError(
                f"The images give {made:,} embeddings, but the prompt has {places:,} "
                "placeholders for them.",
                field="image",
            )
        self._recent[key] = output, size
        while sum(size for _, size in self._recent.values()) > CACHE_BYTES:
            self._recent.popitem(last=False)
        return output

    def _run(self, args: Any, kwargs: Any) -> tuple[Any, int]:
        output = self._encode(*args, **kwargs)
        self.encoded += 1
        held = output
        if hasattr(output, "pooler_output"):
            # The model may call any method of its output class, so the output itself is kept.
            for name in UNUSED:
                if isinstance(output, dict) and name in output:
                    output[name] = None
            held = vars(output)
        return output, sum(x.nbytes for x in tree_leaves(held) if isinstance(x, Tensor))


def refusal(error: Exception) -> RequestError:
    if isinstance(error, RequestError):
        return error
    cause = " ".join(str(error).split())[:300]
    return RequestError(f"The model could not read the images: {cause}", field="image")
