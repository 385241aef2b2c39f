"""The fields that a read returns."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from manifold_milvus.errors import InvalidInputError
from manifold_milvus.search.ids import POINT

COUNT = "count(*)"

# A row as users see it.
Record = dict[str, Any]


def as_names(argument: str, given: Any) -> tuple[str, ...]:
    """One name, any collection of names, or None, in a form that the caller cannot change."""
    if given is None or isinstance(given, str):
        return (given,) if given else ()
    names = tuple(given) if np.iterable(given) else (given,)
    if not all(isinstance(name, str) for name in names):
        raise InvalidInputError(f"{argument} is a list of names, not {given!r:.80}")
    return tuple(map(str, names))


@dataclass(frozen=True)
class Projection:
    """What ``output_fields`` asks for. ``keys`` is None for all metadata.

    ``keys`` may hold "id" and "point", since an attached collection can have fields so named.
    """

    point: bool = False
    keys: tuple[str, ...] | None = ()

    @classmethod
    def of(cls, output_fields: Sequence[str] | None, also: str | None = None) -> Self:
        fields = as_names("output_fields", output_fields)
        if COUNT in fields:
            raise InvalidInputError(f"{COUNT} is no field of a row; call count")
        fields += (also,) if also and also not in fields else ()
        if "*" in fields:
            return cls(point=True, keys=None)
        return cls(POINT in fields, fields)

    def __bool__(self) -> bool:
        return self.point or self.keys != ()

    def select(self, metadata: dict[str, Any]) -> dict[str, Any]:
        """The wanted keys, as a copy: one row may be a hit of several queries."""
        selected = {}
        for key in metadata if self.keys is None else self.keys:
            if key in metadata:
                value = metadata[key]
                selected[key] = deepcopy(value) if isinstance(value, (list, dict)) else value
        return selected


NO_FIELDS = Projection()
