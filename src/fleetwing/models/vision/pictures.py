"""Follows each row through its images, however its prompt is cut, cached or begun again.

An image is encoded when a step first reaches it, so one that the prefix cache holds never is.
"""

import logging
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fleetwing.core.errors import RequestError
from fleetwing.core.request import Request
from fleetwing.models.vision.encodings import check_count, refusal
from fleetwing.models.vision.spec import Pixels, VisionSpec
from fleetwing.models.vision.tower import Tower
from fleetwing.ops.attention import Layout

log = logging.getLogger(__name__)
MAX_ROWS = 2**16


@dataclass
class Image:
    key: Hashable
    pixels: Pixels
    first: int  # Its placeholders are those from here to `end`.
    end: int
    shift: int  # Of the positions before it.
    embeddings: Tensor | None = None  # None on a stage without the tower, or if that failed.
    reached: bool = False

    @property
    def shrink(self) -> int:
        """An image on a grid takes fewer positions than it has tokens, so what follows moves."""
        return self.pixels.tokens - max(self.pixels.grid[1:]) if self.pixels.grid else 0


class Part(NamedTuple):
    """What one entry of a step holds of an image."""

    image: Image
    row: int
    own: slice  # Among the image's tokens.
    step: slice  # Among the step's.


@dataclass
class Reach:
    """What images have to do with one step."""

    parts: list[Part] = field(default_factory=list)
    moves: list[tuple[slice, int]] = field(default_factory=list)  # Beyond their row's shift.


class Pictures(nn.Module):
    def __init__(self, spec: VisionSpec, tower: Tower | None, device: torch.device) -> None:
        super().__init__()
        self.spec, self.tower = spec, tower
        # By row, for the images that its steps have left behind. Captured steps read it.
        self.shifts = torch.zeros(MAX_ROWS * bool(spec.sections), dtype=torch.int32, device=device)
        self._shifted: set[int] = set()
        self._ahead: dict[int, deque[Image]] = {}

    def admit(self, row: int, request: Request) -> None:
        try:
            self._ahead[row] = self._read(request)
        except (RequestError, LookupError, ValueError) as error:
            raise refusal(error) from error

    def release(self, row: int) -> None:
        self._ahead.pop(row, None)
        if row in self._shifted:
            self._shifted.remove(row)
            self.shifts[row].zero_()

    def reach(self, layout: Layout) -> tuple[Reach, dict[int, str]]:
        """Also the rows whose images could not be encoded, and why."""
        reach, refused, seen = Reach(), {}, set()
        if not self._ahead:
            return reach, {}
        columns = (layout.rows, layout.starts, layout.counts, layout.offsets)
        for row, start, count, offset in zip(*(c.tolist() for c in columns), strict=True):
            if row in self._ahead and row not in seen:  # With drafts a row has several entries.
                seen.add(row)
                self._pass(row, start)
            for image in self._ahead.get(row, ()):
                first, end = max(image.first, start), min(image.end, start + count)
                if first < end:
                    own = slice(first - image.first, end - image.first)
                    step = slice(first - start + offset, end - start + offset)
                    reach.parts.append(Part(image, row, own, step))
                    if why := self._encode(image):
                        refused[row] = why
                if image.shrink and image.end < start + count:
                    after = slice(max(image.end - start, 0) + offset, count + offset)
                    reach.moves.append((after, -image.shrink))
        return reach, refused

    def _pass(self, row: int, start: int) -> None:
        ahead = self._ahead[row]
        while ahead and ahead[0].end <= start:
            image = ahead.popleft()
            if image.shrink:
                self._shifted.add(row)
                self.shifts[row].fill_(image.shift - image.shrink)
        if not ahead:
            del self._ahead[row]

    def _encode(self, image: Image) -> str | None:
        if self.tower is None or image.reached:
            return None
        image.reached = True
        try:
            image.embeddings = self.tower(image.key, image.pixels)
        except Exception as error:  # Most likely, memory ran out.
            log.exception("The vision tower failed.")
            return str(refusal(error))
        return None

    def _read(self, request: Request) -> deque[Image]:
        assert request.images
        given, images, shift = request.images, deque[Image](), 0
        split = self.spec.split({name: array.numpy() for name, array in given.inputs.items()})
        for pixels, digest, places in zip(split, given.digests, given.positions, strict=True):
            check_count(pixels.tokens, len(places))
            first, end = places[0], places[-1] + 1
            if end - first != len(places) or (images and first <= images[-1].end):
                raise RequestError(
                    "Each image's placeholders must be one run, apart from the next image's.",
                    field="image",
                )
            if self.spec.both_ways and pixels.tokens > self.spec.most_tokens:
                raise RequestError(
                    f"An image has {pixels.tokens:,} tokens, but the model's processor is set to "
                    f"{self.spec.most_tokens:,}, and a step has room for no more.",
                    field="image",
                )
            images.append(Image((request.cache_salt, digest), pixels, first, end, shift))
            shift -= images[-1].shrink
        return images
