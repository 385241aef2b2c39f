"""Progress bars that appear on a terminal once work has taken a second, and nowhere else."""

import time
from collections.abc import Callable
from typing import Any

from tqdm import tqdm

_PATIENCE_SECONDS = 1


class progress:
    """Yields a function that advances the bar by a number of units. Quick work makes no bar."""

    def __init__(self, label: str, total: int | None, unit: str = "rows") -> None:
        self._label, self._total, self._unit = label, total, unit
        self._done, self._started = 0, time.monotonic()
        self._bar: Any = None

    def __enter__(self) -> Callable[[int], None]:
        return self._advance

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def _advance(self, count: int) -> None:
        self._done += count
        if self._bar is not None:
            self._bar.update(count)
        elif time.monotonic() - self._started > _PATIENCE_SECONDS and self._done != self._total:
            options = {"unit": f" {self._unit}", "leave": False, "disable": None}
            self._bar = tqdm(desc=self._label, total=self._total, initial=self._done, **options)
