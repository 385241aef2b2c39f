"""A user's own queries, each with the ids that answer it."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from manifold_milvus.arrays import Array, Id
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.formats.names import listed
from manifold_milvus.manifolds import Manifold
from manifold_milvus.search.ids import ID, LOWEST_INT_ID, IdType, id_array, is_whole
from manifold_milvus.spectral.pairs import Argument, Scored, as_text, read_pairs

_FEWEST_QUERIES = 2


@dataclass(frozen=True)
class Judgements:
    """The queries that have judgements. Ids are text here, whatever the collection's are.

    ``numbers`` are their places among the ``given`` queries, and ``points`` are canonical.
    ``grades`` holds only the relevant ids. ``runs`` has the user's own hits, best first.
    """

    given: int
    numbers: Array
    names: list[Id]
    are_named: bool
    points: Array
    grades: list[Scored]
    runs: list[list[str]] | None

    @classmethod
    def of(
        cls, manifold: Manifold, data: Any, relevant: Any, ranking: Any = None, key: str = ID
    ) -> Self:
        if data is None or relevant is None:
            raise InvalidInputError("give both data, the queries, and relevant, their judgements")
        if isinstance(data, str | os.PathLike):
            raise InvalidInputError("data holds the queries; read a file with admin.read_points")
        are_named = isinstance(data, Mapping)
        points = manifold.prepare_queries(list(data.values()) if are_named else data)
        names = list(data if are_named else range(len(points)))
        texts = list(map(as_text, names))

        judged = _for_each(texts, are_named, relevant, "relevant", key)
        numbers = np.flatnonzero([bool(own) for own in judged])
        if len(numbers) < _FEWEST_QUERIES:
            raise InvalidInputError(
                f"{len(numbers)} of the {len(points)} queries have judgements; judge "
                f"{_FEWEST_QUERIES} or more"
            )
        grades = [{id_: grade for id_, grade in judged[n].items() if grade > 0} for n in numbers]
        if not any(grades):
            raise InvalidInputError("no id is relevant; give the relevant ones a grade above 0")
        runs = None
        if ranking is not None:
            scored = _for_each(texts, are_named, ranking, "ranking", key)
            runs = [sorted(scored[n], key=scored[n].__getitem__, reverse=True) for n in numbers]
        names = np.array(names, object)[numbers].tolist()
        names = [name.item() if isinstance(name, np.generic) else name for name in names]
        return cls(len(points), numbers, names, are_named, points[numbers], grades, runs)

    def __len__(self) -> int:
        return len(self.numbers)


def _for_each(
    queries: list[str], are_named: bool, given: Any, argument: Argument, key: str
) -> list[Scored]:
    pairs = read_pairs(given, argument, key)
    if isinstance(pairs, list):
        if len(pairs) != len(queries):
            raise InvalidInputError(
                f"{argument} has {len(pairs)} lists of ids for {len(queries)} queries; give one "
                "for each, or a dict by query"
            )
        return pairs
    # Named queries may be a sample of those that were judged. Mere numbers may be out of step.
    unknown = sorted(pairs.keys() - set(queries))
    if unknown and (not are_named or len(unknown) == len(pairs)):
        raise InvalidInputError(
            f"{argument} names the query {unknown[0]!r}, and the queries are {listed(queries, 4)}; "
            "name them alike, as in data={name: point} or with a column query_id in their file"
        )
    return [pairs.get(query, {}) for query in queries]


def typed(texts: Any, id_type: IdType) -> Array:
    """As ids of this type, without those that cannot be one."""
    if id_type == "str":
        return id_array(texts, "str")
    numbers = (int(text) for text in texts if is_whole(text))
    return id_array((number for number in numbers if number >= LOWEST_INT_ID), "int")
