"""The fields that a read returns."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, Self

from manifold_milvus.errors import InvalidInputError
from manifold_milvus.records.ids import ID, POINT


@dataclass(frozen=True)
class Projection:
    """What ``output_fields`` asks for. ``keys`` is None for all metadata."""

    point: bool = False
    keys: tuple[str, ...] | None = ()

    @classmethod
    def of(cls, output_fields: Sequence[str] | None, also: str | None = None) -> Self:
        fields = [output_fields] if isinstance(output_fields, str) else list(output_fields or ())
        fields += [also] if also and also not in fields else []
        if not all(isinstance(name, str) for name in fields):
            raise InvalidInputError(f"output_fields is a list of names, not {output_fields!r:.80}")
        if "*" in fields:
            return cls(point=True, keys=None)
        return cls(POINT in fields, tuple(name for name in fields if name not in (ID, POINT)))

    def __bool__(self) -> bool:
        return self.point or self.metadata

    @property
    def metadata(self) -> bool:
        return self.keys != ()

    def select(self, metadata: dict[str, Any]) -> dict[str, Any]:
        """The wanted keys, as a copy: one row may be a hit of several queries."""
        keys = metadata if self.keys is None else [key for key in self.keys if key in metadata]
        return {key: _copied(metadata[key]) for key in keys}


def _copied(value: Any) -> Any:
    return deepcopy(value) if isinstance(value, list | dict) else value
