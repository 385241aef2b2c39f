"""Which rows in memory a query may have: by its filter, its partitions and its mask."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import numpy as np

from manifold_milvus.arrays import Array, positions
from manifold_milvus.errors import AccessDeniedError, InvalidInputError
from manifold_milvus.filters import evaluation, parsing
from manifold_milvus.filters.tree import Filter, Key
from manifold_milvus.manifolds.validation import as_numbers
from manifold_milvus.schema import DEFAULT_PARTITION
from manifold_milvus.search.batch import Batch
from manifold_milvus.search.ids import ID
from manifold_milvus.search.request import Request

_MOST_COLUMNS = 32


class DeclaredField(Protocol):
    def bound(self, key: Key, value: Any) -> Any:
        """A filter's value, as it compares with what is stored."""

    def stored(self, values: list[Any]) -> list[Any]:
        """Users' values, as they are stored."""


@dataclass(frozen=True)
class Schema:
    """What a collection says of its rows.

    ``partitions`` has the ids in each, or is None if they may not be listed. Any other id lies in
    the default one.
    """

    key: str = ID
    fields: Mapping[str, DeclaredField] = field(default_factory=dict)
    partitions: Mapping[str, Array] | None = field(default_factory=dict)
    partition_key: str | None = None
    ranks_by_inner_product: bool = False


class Selection:
    def __init__(self, batch: Batch, schema: Schema) -> None:
        self._batch, self.schema = batch, schema
        self._columns: dict[Key, evaluation.Column] = {}

    def distinct(
        self, request: Request, count: int
    ) -> Iterator[tuple[Array, Filter, Array | None]]:
        """The queries that share a filter and a mask, with those two."""
        marks = None if request.mask is None else self._checked_mask(request.mask, count)
        if request.partitions:
            inside = self._in_partitions(request.partitions)
            marks = inside if marks is None else marks & inside

        for condition, queries in request.conditions(self.parse, count):
            if marks is None or marks.ndim == 1:
                yield queries, condition, marks
                continue
            users = defaultdict(list)
            for query in queries.tolist():
                users[np.packbits(marks[query]).tobytes()].append(query)
            for some in users.values():
                yield np.array(some), condition, marks[some[0]]

    def passing(self, condition: Filter) -> Array:
        evaluate = partial(evaluation.mask_by_columns, self._column)
        return evaluation.combined(condition, len(self._batch), evaluate)

    def _column(self, key: Key) -> evaluation.Column:
        if (column := self._columns.get(key)) is None:
            if len(self._columns) > _MOST_COLUMNS:
                self._columns = {}
            column = self._columns[key] = evaluation.Column(self._values(key))
        return column

    def _values(self, key: Key) -> list[Any]:
        if key.name == self.schema.key:
            values = self._batch.ids.tolist()
        else:
            values = [row.get(key.name) for row in self._batch.metadata]
            if declared := self.schema.fields.get(key.name):
                values = declared.stored(values)
        return list(map(key.within, values)) if key.path else values

    def parse(self, text: str | None, params: Mapping[str, Any] | None) -> Filter:
        condition = parsing.parse(text, params, self._bound)
        if text:
            parsing.refuse_native_tests(condition)
        return condition

    def _bound(self, key: Key, value: Any) -> Any:
        declared = self.schema.fields.get(key.name)
        return declared.bound(key, value) if declared else parsing.undeclared(key, value)

    def _in_partitions(self, names: Sequence[str]) -> Array:
        if self.schema.partitions is None:
            raise AccessDeniedError("ShowPartitions")
        homes = np.full(len(self._batch), DEFAULT_PARTITION, object)
        is_placed = np.zeros(len(self._batch), bool)
        for name, ids in self.schema.partitions.items():
            is_inside = positions(ids, self._batch.ids) >= 0
            if (is_inside & is_placed).any():
                raise InvalidInputError(
                    f"the partition {name!r} shares ids with another, and a snapshot holds one row "
                    "for an id; take it with partition_names="
                )
            homes[is_inside], is_placed = name, is_placed | is_inside
        if unknown := set(names) - {DEFAULT_PARTITION, *self.schema.partitions}:
            raise InvalidInputError(f"the snapshot has no partition {min(unknown)!r}")
        return np.isin(homes, names)

    def _checked_mask(self, mask: Any, queries: int) -> Array:
        rows = len(self._batch)
        marks = as_numbers(mask, (rows,))
        if marks.dtype != bool or marks.shape not in ((rows,), (queries, rows)):
            raise InvalidInputError(
                f"mask must be booleans of shape ({rows},) or ({queries}, {rows}), in the order of "
                f"the snapshot's ids, not {marks.dtype} of shape {marks.shape}"
            )
        return marks
