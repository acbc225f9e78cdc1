"""Progress bars on a terminal, and nothing elsewhere."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm


@contextmanager
def progress(label: str, total: int) -> Iterator[Callable[[int], object]]:
    """Yields a function that advances the bar."""
    with tqdm(desc=label, total=total, unit="", unit_scale=True, leave=False, disable=None) as bar:
        yield bar.update
