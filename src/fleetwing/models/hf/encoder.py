"""Stands between a vision model and its own image encoder, to count and to remember."""

from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from fleetwing.core.errors import RequestError
from fleetwing.core.request import Request
from fleetwing.models.hf.skeleton import HfModel
from fleetwing.models.vision.encodings import Encodings, check_count, on_device

UNUSED = ("hidden_states", "attentions")  # Of each layer of the tower, and many times the size.


class ImageEncoder:
    def __init__(self, model: HfModel, dtype: torch.dtype, device: torch.device) -> None:
        self.model, self.dtype, self.device = model, dtype, device
        self.encoded = 0  # How many times the encoder has run.
        self._encode = model.base_model.get_image_features
        model.base_model.get_image_features = self._features
        self.recent = Encodings()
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
        arrays = {name: array.numpy() for name, array in request.images.inputs.items()}
        return on_device(arrays, self.dtype, self.device)

    def confirm(self) -> None:
        if self._request is not None:
            self._request = None
            raise RequestError("The model made no use of the images.", field="image")

    def _features(self, *args: Any, **kwargs: Any) -> Any:
        request, self._request = self._request, None
        assert request and request.images
        key = (request.cache_salt, *request.images.digests)
        known = self.recent.get(key)
        output, size = self._run(args, kwargs) if known is None else (known, 0)
        parts = tree_leaves(getattr(output, "pooler_output", output))
        made = sum(part.shape[:-1].numel() for part in parts)
        check_count(made, sum(map(len, request.images.positions)))
        if known is None:
            self.recent.put(key, output, size)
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
