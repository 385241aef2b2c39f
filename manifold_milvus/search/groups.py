"""Rows that share the value of a key."""

import json
from collections.abc import Iterable
from typing import Any

import numpy as np

from manifold_milvus.arrays import Array, pair_keys
from manifold_milvus.search.neighbours import Neighbours
from manifold_milvus.search.source import RowSource


class Groups:
    """Numbers for the values of a key. Missing and None are one group, and 1 is 1.0."""

    def __init__(self) -> None:
        self._numbers: dict[Any, int] = {}

    def number(self, value: Any) -> int:
        if isinstance(value, list | dict | bool):
            value = (json.dumps(value, sort_keys=True, default=str),)
        return self._numbers.setdefault(value, len(self._numbers))

    def numbers(self, values: Iterable[Any]) -> Array:
        return np.fromiter(map(self.number, values), int)


def firsts_of_groups(queries: Array, groups: Array) -> Array:
    """Marks each query's first hit of each group. The group −1 has none."""
    marks = np.zeros(len(groups), bool)
    marks[np.unique(pair_keys(queries, groups), return_index=True)[1]] = True
    return np.asarray(marks & (groups >= 0))


def best_of_groups(found: Neighbours, rows: RowSource, key: str | None) -> Neighbours:
    return (
        found.keep(firsts_of_groups(found.queries, rows.groups(found.ids, key))) if key else found
    )
