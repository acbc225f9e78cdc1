"""The sizes at which steps are captured. A step is padded to the next one."""

import bisect
from collections.abc import Sequence

from fleetwing.core.cache import Capacity
from fleetwing.platforms.platform import Tuning
from fleetwing.runner.inputs import Shape


class Buckets:
    def __init__(self, tuning: Tuning, limits: Capacity, hidden_size: int) -> None:
        # Also the counts of sampled rows.
        self.plain = _up_to(tuning.plain_buckets, min(limits.entries, limits.step_tokens))
        largest = min(limits.step_tokens, tuning.largest_bucket(hidden_size))
        self.mixed = _up_to(tuning.mixed_buckets, largest)

    def shapes(self) -> list[Shape]:
        """Largest first, so that the others can reuse its memory."""
        shapes = [Shape(n, True) for n in self.plain] + [Shape(n, False) for n in self.mixed]
        return sorted(shapes, reverse=True)

    def representatives(self) -> list[Shape]:
        """One shape for each power of two. Kernels choose their variant by nothing finer."""
        chosen = {((s.tokens - 1).bit_length(), s.plain): s for s in self.shapes()}
        return list(chosen.values())

    def pad(self, shape: Shape) -> Shape:
        """The bucket for `shape`, or itself if it is too large for any."""
        sizes = self.plain if shape.plain else self.mixed
        index = bisect.bisect_left(sizes, shape.tokens)
        return Shape(sizes[index], shape.plain) if index < len(sizes) else shape


def _up_to(sizes: Sequence[int], limit: int) -> list[int]:
    return sorted({min(size, limit) for size in sizes})
