"""What a collection should hold, and whether an answer agrees with that.

A key that was inserted twice has two copies. Either may be returned, but only whole.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from manifold_milvus.admin.checking.conditions import Condition, Fields
from manifold_milvus.admin.checking.spaces import SPHERE, Space
from manifold_milvus.arrays import Array, Id
from manifold_milvus.search.results import Hit

# Of the model's distances and of ours, relatively and absolutely.
_RELATIVE_ERROR, _ABSOLUTE_ERROR = 1e-8, 1e-12
# What the manual allows a score: in radians, or else relatively.
_SCORE_ERROR = 1e-5


class WrongAnswerError(Exception):
    pass


def expect(what: str, expected: Any, found: Any) -> None:
    if expected != found:
        raise WrongAnswerError(f"{what}: expected {expected!r:.80}, found {found!r:.80}")


class Row(NamedTuple):
    point: Array
    fields: Fields

    def agrees_with(self, entity: Fields, names: Sequence[str]) -> bool:
        """Whether ``entity`` has this row's values for ``output_fields=names``."""
        whole = {"point": self.point, **self.fields}
        wanted = {"point", "tag", *whole} if "*" in names else set(names) - {"id"}
        return all(np.array_equal(entity.get(name), whole.get(name)) for name in wanted)  # type: ignore[arg-type]


class Search(NamedTuple):
    """One query with its options."""

    point: Array
    condition: Condition
    names: Sequence[str]
    limit: int
    offset: int = 0
    radius: float = np.inf
    group_by: str | None = None
    left_out: Id | None = None


class Model:
    """``has_scores`` says that a hit's distance may be Milvus's own, and so less precise."""

    def __init__(self, space: Space, *, has_scores: bool = False) -> None:
        self.rows: dict[Id, list[Row]] = {}
        self._space, self._tolerances = space, (_RELATIVE_ERROR, _ABSOLUTE_ERROR)
        if has_scores:
            self._tolerances = (0, _SCORE_ERROR) if space is SPHERE else (_SCORE_ERROR, 0)

    def sure_ids(self, condition: Condition) -> list[Id]:
        """Those that pass whichever copy is read, in ascending order."""
        return sorted(
            id_
            for id_, copies in self.rows.items()
            if all(condition.passes(copy.fields) for copy in copies)
        )

    def judge_rows(
        self, found: list[Fields], sure: Sequence[Id], condition: Condition, names: Sequence[str]
    ) -> None:
        """``found`` must hold the ``sure`` ids in their order, and only whole rows that pass."""
        ids, wanted = [row["id"] for row in found], set(sure)
        expect("rows that are missing", [], sorted(wanted - set(ids)))
        expect("the order of rows", list(sure), [id_ for id_ in ids if id_ in wanted])
        for row in found:
            copies = self._passing(row["id"], condition)
            if not any(copy.agrees_with(row, names) for copy in copies):
                raise WrongAnswerError(f"no such row passes {condition.text!r}: {row!r:.200}")

    def judge_hits(self, hits: list[Hit], search: Search, *, is_exact: bool) -> None:
        distances = np.array([self._true_distance(hit, search) for hit in hits])
        units = [hit["entity"][search.group_by] if search.group_by else hit["id"] for hit in hits]
        expect("repeated hits", 0, len(units) - len(set(units)))
        expect("hits beyond the radius", 0, int(np.sum(distances > _above(search.radius))))
        if not is_exact:
            return

        nearest, furthest = self._bounds(search)
        ranks = slice(search.offset, search.offset + search.limit)
        lows, highs = np.sort(nearest)[ranks], np.sort(furthest)[ranks]
        fewest, most = np.sum(_above(highs) < search.radius), np.sum(lows <= _above(search.radius))
        if not fewest <= len(hits) <= most:
            raise WrongAnswerError(f"expected {fewest} to {most} hits, found {len(hits)}")
        for rank, (distance, low, high) in enumerate(zip(distances, lows, highs, strict=False)):
            if low > _above(distance) or distance > _above(high):
                raise WrongAnswerError(f"hit {rank} lies at {distance:.9g}, not at {high:.9g}")

    def _passing(self, id_: Id, condition: Condition) -> list[Row]:
        return [copy for copy in self.rows.get(id_, []) if condition.passes(copy.fields)]

    def _true_distance(self, hit: Hit, search: Search) -> float:
        """That of the copy whose distance and fields the hit has."""
        copies = [] if hit["id"] == search.left_out else self._passing(hit["id"], search.condition)
        distances = [
            float(self._space.distances(search.point, copy.point[None])[0])
            for copy in copies
            if copy.agrees_with(hit["entity"], search.names)
        ]
        distance = min(distances, key=lambda own: abs(own - hit["distance"]), default=np.nan)
        if not np.isclose(distance, hit["distance"], *self._tolerances):
            raise WrongAnswerError(
                f"of the rows that pass {search.condition.text!r}, those with this hit's id and "
                f"fields lie at {distances}: {hit!r:.200}"
            )
        return distance

    def _bounds(self, search: Search) -> tuple[list[float], list[float]]:
        """The least and the greatest distance that each row, or each group, can be given."""
        rows = {id_: copies for id_, copies in self.rows.items() if id_ != search.left_out}
        points = np.array([copy.point for copies in rows.values() for copy in copies])
        measured = iter(self._space.distances(search.point, points).tolist())
        nearest: dict[Any, float] = defaultdict(lambda: np.inf)
        furthest: dict[Any, float] = defaultdict(lambda: np.inf)
        for id_, copies in rows.items():
            distances = [next(measured) for _ in copies]
            units = [copy.fields[search.group_by] if search.group_by else id_ for copy in copies]
            passing = [search.condition.passes(copy.fields) for copy in copies]
            for unit, distance, passes in zip(units, distances, passing, strict=True):
                if passes:
                    nearest[unit] = min(nearest[unit], distance)
            if all(passing) and len(set(units)) == 1:
                furthest[units[0]] = min(furthest[units[0]], max(distances))
        return list(nearest.values()), [furthest[unit] for unit in nearest]


def _above(distance: Any) -> Any:
    return distance * (1 + _RELATIVE_ERROR) + _ABSOLUTE_ERROR
