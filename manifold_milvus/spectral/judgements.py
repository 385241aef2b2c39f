"""A user's own queries, each with the ids of the rows that answer it."""

from collections.abc import Set
from typing import Any, NamedTuple, Self

import numpy as np

from manifold_milvus.arrays import Array, positions
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.manifolds import Manifold
from manifold_milvus.search.ids import IdType, as_ids

_FEWEST_QUERIES = 2


class Judgements(NamedTuple):
    """Canonical ``points``, and for each the numbers of its relevant rows."""

    points: Array
    relevant: list[Array]

    @classmethod
    def of(cls, manifold: Manifold, data: Any, relevant: Any, ids: Array) -> Self:
        """``ids`` are those of all rows."""
        if data is None or isinstance(relevant, str | Set) or not np.iterable(relevant):
            raise InvalidInputError("give both data, the queries, and relevant, their lists of ids")
        points = manifold.prepare_queries(data)
        id_type: IdType = "str" if ids.dtype == object else "int"
        lists = [np.unique(as_ids(own, id_type)) for own in relevant]
        if len(lists) != len(points) or len(points) < _FEWEST_QUERIES:
            raise InvalidInputError(
                f"there are {len(lists)} lists of relevant ids for {len(points)} queries; give one "
                f"for each of {_FEWEST_QUERIES} or more"
            )
        ends = np.cumsum(list(map(len, lists)))
        rows = np.split(positions(ids, np.concatenate(lists)), ends[:-1])
        for query, (own, found) in enumerate(zip(lists, rows, strict=True)):
            if not len(own):
                raise InvalidInputError(f"query {query} has no relevant id; leave that query out")
            if (found < 0).any():
                raise InvalidInputError(
                    f"query {query} has the relevant id {own.tolist()[found.argmin()]!r}, which is "
                    "not stored; leave it out, or insert its row"
                )
        return cls(points, rows)
