"""Reads an image as a person would see it: upright, in RGB, and on white where it is clear."""

import hashlib
import io
from typing import Any

import numpy as np
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from fleetwing.core.config import TextConfig
from fleetwing.core.errors import RequestError
from fleetwing.text.media import read_url

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")


def load_image(source: Any, config: TextConfig) -> Image.Image:
    """`source` is a URL or a PIL image. An animation gives its first frame."""
    if not isinstance(source, str | Image.Image):
        raise RequestError(
            f"An image must be a URL or a PIL image; got {type(source).__name__}.", field="image"
        )
    image = source
    try:
        if isinstance(image, str):
            image = Image.open(io.BytesIO(read_url(image, config)), formats=_FORMATS)
        if not 0 < image.width * image.height <= config.max_image_pixels:  # Before any decoding.
            raise _too_large(f"{image.width:,} x {image.height:,}", config)
        return _as_seen(image)
    except RequestError:
        raise
    except Image.DecompressionBombError:
        raise _too_large("too many", config) from None
    except UnidentifiedImageError:
        raise RequestError("An image is not PNG, JPEG, WebP or GIF.", field="image") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise RequestError(f"An image is corrupt: {str(error)[:200]}.", field="image") from None


def digest(image: Image.Image) -> bytes:
    return hashlib.sha256(b"%d,%d," % image.size + image.tobytes()).digest()


def _too_large(size: str, config: TextConfig) -> RequestError:
    return RequestError(
        f"An image has {size} pixels; the limit is 1 to {config.max_image_pixels:,}.",
        field="image",
        fix="Scale it down, or raise --max-image-pixels.",
    )


def _as_seen(image: Image.Image) -> Image.Image:
    image.load()
    try:
        image = ImageOps.exif_transpose(image)
    except (SyntaxError, TypeError, ValueError):  # Viewers show a photo whose EXIF is damaged.
        image = image.copy()
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey to white, not scale it.
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        try:
            srgb = ImageCms.createProfile("sRGB")
            return (
                ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB")
                or image
            )
        except ImageCms.PyCMSError:
            return image.convert("RGB")
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")
