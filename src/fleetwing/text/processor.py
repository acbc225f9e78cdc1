"""Runs a vision model's own processor, and finds where each image stands in the prompt."""

import importlib.util
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fleetwing.core.config import Config
from fleetwing.core.errors import ModelError, RequestError
from fleetwing.core.hub import fetch, read_config, read_json
from fleetwing.core.request import Array, Images
from fleetwing.text.images import digest, load_image
from fleetwing.text.tokenizer import check_unicode

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


def load_processor(folder: Path, trust_remote_code: bool = False) -> Any:
    """Transformers' processor for the model, with or without torchvision."""
    from transformers import AutoProcessor

    try:
        return AutoProcessor.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except (ImportError, ValueError) as error:
        if "torchvision" not in f"{error} {error.__cause__}".lower():
            raise
    return _load_without_torchvision(folder)


def _load_without_torchvision(folder: Path) -> Any:
    """Some releases hide a usable Pillow image processor, and all video processors need it."""
    import transformers
    from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

    settings: dict[str, Any] = {}
    for name in PROCESSOR_FILES:
        settings |= read_json(folder / name) if (folder / name).exists() else {}
    model_type = read_config(folder, None)["model_type"]
    try:
        pictures = transformers.AutoImageProcessor.from_pretrained(folder)
    except (ImportError, ValueError):
        pictures = _pillow_processor(model_type).from_pretrained(folder)
    kind = _processor_class(
        settings.get("processor_class") or PROCESSOR_MAPPING_NAMES[model_type], type(pictures)
    )
    parts = {
        "image_processor": pictures,
        "tokenizer": transformers.AutoTokenizer.from_pretrained(folder),
    }

    def check_part(self: Any, name: str, part: Any) -> None:
        """Both parts came from Transformers, and the video processor is left out."""

    still: Any = type(kind.__name__, (kind,), {"check_argument_for_proper_class": check_part})
    values, _ = kind.get_processor_dict(folder)
    return still.from_args_and_dict([parts.get(name) for name in kind.get_attributes()], values)


def _processor_class(name: str, pillow: type) -> Any:
    """Gemma 4's takes helpers from torchvision's image processor. Pillow's has the same ones."""
    import transformers

    try:
        return getattr(transformers, name)
    except ImportError:
        absent = pillow.__module__.replace("_pil_", "_")
        if absent in sys.modules:
            raise
    sys.modules[absent] = sys.modules[pillow.__module__]
    try:
        return getattr(transformers, name)
    finally:
        del sys.modules[absent]


def _pillow_processor(model_type: str) -> Any:
    """Its class, which may live with another model: Qwen3.5 has Qwen2-VL's."""
    from transformers.models.auto.configuration_auto import model_type_to_module_name
    from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES

    names = {kind: own.get("pil") for kind, own in IMAGE_PROCESSOR_MAPPING_NAMES.items()}
    name = names.get(model_type)
    for kind in (kind for kind in names if name and names[kind] == name):
        package = model_type_to_module_name(kind)
        path = f"transformers.models.{package}.image_processing_pil_{package}"
        if importlib.util.find_spec(path):
            return getattr(importlib.import_module(path), str(name))
    raise ImportError(f"for {model_type} models it needs torchvision. Install that.")


class ImageProcessor:
    """Safe to share between threads."""

    def __init__(self, config: Config) -> None:
        self._limits = config.text
        self._lock = threading.Lock()  # The processor reconfigures its tokenizer on each call.
        folder = fetch(config.model.model, config.model.revision)
        try:
            self._processor = load_processor(folder, config.model.trust_remote_code)
        except Exception as error:
            cause = " ".join(str(error).split())[:300]
            raise ModelError(f"The model's image processor cannot be loaded: {cause}") from None
        hub = read_config(folder, config.model.hf_overrides)
        ids = [hub.get("image_token_id"), hub.get("image_token_index")]
        ids.append(getattr(self._processor, "image_token_id", None))
        self.placeholder: int | None = next((i for i in ids if i is not None), None)
        if self.placeholder is None or not hasattr(self._processor, "image_processor"):
            raise ModelError("The model's processor has no placeholder token for images.")
        self._placeholder_text = self._processor.tokenizer.convert_ids_to_tokens(self.placeholder)
        self.mark: str = str(getattr(self._processor, "image_token", self._placeholder_text))

    def encode(
        self, text: str, sources: Sequence[Any], *, special: bool
    ) -> tuple[list[int], Images]:
        """`text` holds one mark for each image, which the processor expands into placeholders."""
        check_unicode(text)
        if len(sources) > self._limits.max_images:
            raise RequestError(
                f"The request has {len(sources):,} images; the limit is {self._limits.max_images}.",
                field="image",
                fix="Send fewer, or raise --max-images.",
            )
        if (marks := text.count(self.mark)) != len(sources):
            raise RequestError(
                f"The prompt has {marks} image marks, {self.mark}, for {len(sources)} images.",
                field="image",
            )
        pictures, pixels = [], 0
        for source in sources:
            pictures.append(load_image(source, self._limits))
            pixels += pictures[-1].width * pictures[-1].height
            if pixels > (most := 4 * self._limits.max_image_pixels):
                raise RequestError(f"The images together exceed {most:,} pixels.", field="image")
        outputs = self._run(text, pictures, special)
        ids = outputs.pop("input_ids")[0]
        outputs.pop("attention_mask", None)
        spans = outputs.pop("text_replacement_offsets", [[]])[0]
        counts = [span["replacement"].count(self._placeholder_text) for span in spans]
        if len(counts) != len(pictures):  # This processor does not say, so ask of each alone.
            alone = (self._run(self.mark, [picture], False)["input_ids"] for picture in pictures)
            counts = [int((row == self.placeholder).sum()) for row in alone]
        positions = np.flatnonzero(ids == self.placeholder)
        if len(positions) != sum(counts):
            raise RequestError(
                f"The prompt has {len(positions):,} image placeholders, "
                f"but its images fill {sum(counts):,}.",
                field="image",
            )
        return ids.tolist(), Images(
            inputs={name: Array.of(np.asarray(value)) for name, value in outputs.items()},
            digests=[digest(picture) for picture in pictures],
            positions=[part.tolist() for part in np.split(positions, np.cumsum(counts)[:-1])],
        )

    def _run(self, text: str, pictures: list[Any], special: bool) -> dict[str, Any]:
        try:
            with self._lock:
                outputs = self._processor(
                    text=[text],
                    images=[pictures],
                    add_special_tokens=special,
                    return_tensors="np",
                    return_text_replacement_offsets=True,
                )
        except (ValueError, IndexError, ZeroDivisionError) as error:
            raise RequestError(
                f"The model's processor refused the images: {str(error)[:200]}", field="image"
            ) from None
        return dict(outputs)
