"""Progress bars that appear on a terminal once work has taken a second, and nowhere else."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm


@contextmanager
def progress(label: str, total: int | None, unit: str = "rows") -> Iterator[Callable[[int], None]]:
    """Yield a function that advances the bar by a number of units."""
    with tqdm(desc=label, total=total, unit=f" {unit}", delay=1, leave=False, disable=None) as bar:
        yield bar.update
