"""The rows of one write."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from manifold_milvus.arrays import Array
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.manifolds import Manifold
from manifold_milvus.search.ids import (
    ID,
    POINT,
    IdType,
    as_ids,
    distinct,
    listed,
    new_ids,
    require_order,
)
from manifold_milvus.search.metadata import Checks, Metadata, as_metadata


def reusable(values: Any) -> Any:
    """A call may be repeated, and must not find its generator spent."""
    return listed(values) if isinstance(values, Iterator) else values


@dataclass(frozen=True)
class Batch:
    """Rows that are valid throughout, ready to be written."""

    points: Array
    ids: Array
    metadata: Sequence[dict[str, Any]]

    @classmethod
    def of(
        cls,
        manifold: Manifold,
        id_type: IdType | None,
        data: Any,
        ids: Any,
        metadata: Metadata,
        declared: Checks,
    ) -> tuple[Self, bool]:
        """The batch, and whether its ids were given. ``data`` is points or Milvus-style rows."""
        rows = [data] if isinstance(data, Mapping) else data
        if isinstance(rows, list | tuple) and rows and isinstance(rows[0], Mapping):
            if metadata is not None or (ids is not None and ID in rows[0]):
                raise InvalidInputError(
                    "rows carry their own ids and metadata; pass them only once"
                )
            data, row_ids, metadata = _split_rows(rows)
            if all(getattr(point, "shape", None) == manifold.point_shape for point in data):
                data = np.stack(data)  # as a list, they might pass for a product's factors
            ids = ids if row_ids is None else row_ids
        points = manifold.validate(data)
        count = len(points)
        if ids is None:
            keys = new_ids(count, id_type or "int")
        else:
            require_order(ids)
            keys = distinct(as_ids(ids, id_type), count)
        return cls(points, keys, as_metadata(metadata, count, declared)), ids is not None

    def __len__(self) -> int:
        return len(self.ids)

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        return cls(
            np.concatenate([part.points for part in parts]),
            np.concatenate([part.ids for part in parts]),
            [row for part in parts for row in part.metadata],
        )

    def take(self, rows: Array) -> Self:
        return type(self)(
            self.points[rows], self.ids[rows], [self.metadata[row] for row in rows.tolist()]
        )


def _split_rows(rows: Sequence[Any]) -> tuple[list[Any], list[Any] | None, list[dict[str, Any]]]:
    for index, row in enumerate(rows):
        if not isinstance(row, Mapping) or POINT not in row:
            raise InvalidInputError(
                f'row {index} has no "{POINT}"; each row is a dict with that key'
            )
        if (ID in row) != (ID in rows[0]):
            raise InvalidInputError(
                f'only one of rows 0 and {index} has an "{ID}"; give all or none'
            )
    rest = [{key: value for key, value in row.items() if key not in (ID, POINT)} for row in rows]
    return [row[POINT] for row in rows], [row[ID] for row in rows] if ID in rows[0] else None, rest
