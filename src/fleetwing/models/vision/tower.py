"""A vision tower: our tensors from the start, and Transformers' code from the first image on."""

import importlib
import sys
import threading
from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor, nn

from fleetwing.layers.weights import Weights
from fleetwing.models.vision.encodings import Encodings, any_length, check_count, on_device
from fleetwing.models.vision.spec import Pixels, VisionSpec

# Each call into torch gives up the interpreter, and would wait the usual 5 ms to have it back.
SWITCH_SECONDS = 5e-5


class Tower(nn.Module):
    def __init__(self, weights: Weights, spec: VisionSpec) -> None:
        super().__init__()
        self.spec, self.dtype, self.device = spec, weights.dtype, weights.device
        self.tensors = {name: weights.tensor(name, *shape) for name, shape in spec.shapes.items()}
        self.encoded = 0  # How many times it has run.
        self.recent = Encodings()
        self._importing: threading.Thread | None = None
        self._features: Callable[..., Any] | None = None

    def import_code(self) -> None:
        """In the background, since it takes seconds. Nothing else is safe to do there: building
        a model changes torch's default dtype for a while."""
        if "transformers" not in sys.modules:  # Or little is left, and others may be importing.
            self._importing = threading.Thread(target=self._import, name="tower", daemon=True)
            self._importing.start()

    def forward(self, key: Hashable, pixels: Pixels) -> Tensor:
        """The image's embeddings: [tokens, hidden]."""
        if (embeddings := self.recent.get(key)) is not None:
            return embeddings
        if self._features is None:
            if self._importing:
                self._importing.join()
            from fleetwing.models.hf.towers import image_features

            self._features = image_features(self.spec.config, self.tensors, self.dtype, self.device)
        with any_length():
            output = self._features(**on_device(pixels.inputs, self.dtype, self.device))
        self.encoded += 1
        (embeddings,) = output.pooler_output
        check_count(len(embeddings), pixels.tokens)
        self.recent.put(key, embeddings, embeddings.nbytes)
        return embeddings

    def _import(self) -> None:
        usual, name = sys.getswitchinterval(), self.spec.config["model_type"]
        sys.setswitchinterval(min(usual, SWITCH_SECONDS))
        try:
            importlib.import_module("fleetwing.models.hf.towers")
            importlib.import_module(f"transformers.models.{name}.modeling_{name}")
        finally:
            sys.setswitchinterval(usual)
