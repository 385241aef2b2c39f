"""What a search returns."""

from collections import Counter
from collections.abc import Hashable, Sequence
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from manifold_milvus.arrays import Array
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.search.metadata import column_values, is_column
from manifold_milvus.search.neighbours import Neighbours

if TYPE_CHECKING:
    import pandas as pd

Hit = dict[str, Any]


class HitPage(list[Hit]):
    """The next hits of one query. ``certified`` says that no nearer row was passed over."""

    certified: bool = False


class SearchResults(list[list[Hit]]):
    """A list of hits for each query, best first, in ``MilvusClient``'s shape.

    A hit is ``{"id", "distance", "entity"}``. Those of a spectral ranking and of ``rerank`` also
    have a ``"score"``, which falls along the list. There is no distance without a query point.
    ``ids``, ``distances`` and ``scores`` hold one row a query: a 2-D array when all queries
    have as many hits, and otherwise an array of arrays. ``certified`` says for each query whether
    its answer is proved exact, and ``n_geodesics`` how many distances were computed for it.
    """

    def __init__(self, neighbours: Neighbours, *, has_distances: bool = True) -> None:
        self._neighbours, self._columns = neighbours, {}
        self.certified: Array = neighbours.certified
        self.n_geodesics: Array = neighbours.n_geodesics

        ids, given = neighbours.ids.tolist(), neighbours.entities
        entities = [{} for _ in ids] if given is None else given.tolist()
        if has_distances:
            self._columns["distance"] = neighbours.distances
            rows = zip(ids, neighbours.distances.tolist(), entities, strict=True)
            hits = [{"id": id_, "distance": distance, "entity": own} for id_, distance, own in rows]
        else:
            hits = [{"id": id_, "entity": own} for id_, own in zip(ids, entities, strict=True)]
        if neighbours.scores is not None:
            self._columns["score"] = neighbours.scores
            for hit, score in zip(hits, neighbours.scores.tolist(), strict=True):
                hit["score"] = score
        super().__init__([hits[start:stop] for start, stop in self._bounds()])

    @property
    def ids(self) -> Array:
        return self._rows(self._neighbours.ids)

    @property
    def distances(self) -> Array:
        return self._values("distance")

    @property
    def scores(self) -> Array:
        return self._values("score")

    def to_dataframe(self) -> "pd.DataFrame":
        """One line a hit, with its query, rank, id, distance, any score, certified and fields.

        An output field named like another column gets the prefix "entity.".
        """
        import pandas as pd

        queries = self._neighbours.queries
        columns = {
            "query": queries,
            "rank": self._neighbours.ranks,
            "id": self._neighbours.ids,
            **self._columns,
            "certified": self.certified[queries],
        }
        fields = pd.DataFrame([hit["entity"] for hits in self for hit in hits])
        fields = fields.rename(columns={name: f"entity.{name}" for name in columns})
        return pd.concat([pd.DataFrame(columns), fields], axis=1)

    def vote(self, field: str, groups: Sequence[Hashable] | Array | None = None) -> Any:
        """The commonest value of an output field among the hits (Turaga and Chellappa, 5.1).

        All queries vote together. With ``groups``, one label a query, each group votes apart and
        the result maps group to winner. A tie goes to the value with the best hit. A hit whose
        value is None or missing has no vote, and without any vote the winner is None.
        """
        winners = {
            label: next(iter(shares), None) for label, shares in self._shares(field, groups).items()
        }
        return winners[None] if groups is None else winners

    def vote_proportions(self, field: str, groups: Sequence[Hashable] | Array | None = None) -> Any:
        """As ``vote``, with ``{value: share}`` in falling order in the place of each winner."""
        shares = self._shares(field, groups)
        return shares[None] if groups is None else shares

    def __repr__(self) -> str:
        return f"{self._summary()}\n{self._preview().to_string(index=False, max_rows=20)}"

    def _repr_html_(self) -> str:
        return f"<p>{self._summary()}</p>{self._preview().to_html(index=False, max_rows=20)}"

    def _shares(self, field: str, groups: Any) -> dict[Hashable, dict[Hashable, float]]:
        labels = [None] * len(self) if groups is None else _group_labels(groups)
        if len(labels) != len(self):
            raise InvalidInputError(f"there are {len(labels)} groups for {len(self)} queries")
        if any(self) and not any(field in hit["entity"] for hits in self for hit in hits):
            raise InvalidInputError(f"no hit has {field!r}; search with output_fields=[{field!r}]")
        ballots: dict[Hashable, list[Hit]] = {} if groups is not None else {None: []}
        for label, hits in zip(labels, self, strict=True):
            ballots.setdefault(label, []).extend(hits)
        return {label: self._tally(field, hits) for label, hits in ballots.items()}

    def _tally(self, field: str, hits: list[Hit]) -> dict[Hashable, float]:
        best_first = sorted(
            hits, key=lambda hit: -hit["score"] if "score" in hit else hit["distance"]
        )
        votes = Counter[Hashable]()
        for hit in best_first:
            value = hit["entity"].get(field)
            if not _is_hashable(value):
                raise InvalidInputError(
                    f"the row with the id {hit['id']!r} has several values in {field!r}; "
                    "vote on a field that holds one value a row"
                )
            if value is not None:
                votes[value] += 1
        return {value: count / votes.total() for value, count in votes.most_common()}

    def _summary(self) -> str:
        return (
            f"SearchResults: {len(self)} queries, {len(self._neighbours.ids)} hits, "
            f"{self.certified.sum()} certified, {self.n_geodesics.sum()} geodesics"
        )

    def _preview(self) -> "pd.DataFrame":
        return self.to_dataframe().drop(columns="point", errors="ignore")

    def _values(self, measure: str) -> Array:
        if measure not in self._columns:
            (other,) = self._columns
            raise AttributeError(f"these hits have only {other}s: use .{other}s")
        return self._rows(self._columns[measure])

    def _bounds(self) -> "pairwise[tuple[int, int]]":
        return pairwise(accumulate(self._neighbours.counts.tolist(), initial=0))

    def _rows(self, values: Array) -> Array:
        counts = self._neighbours.counts
        if (counts == counts[:1]).all():
            return values.reshape(len(counts), counts.max(initial=0))
        return np.fromiter((values[start:stop] for start, stop in self._bounds()), object)


def _group_labels(groups: Any) -> list[Hashable]:
    if is_column(groups):
        labels = column_values(groups, "groups")
        if all(map(_is_hashable, labels)):
            return labels
    raise InvalidInputError("groups is a list with one label a query, such as a number or a text")


def _is_hashable(value: Any) -> bool:
    """``Hashable`` would pass a product's point, which is a tuple of arrays."""
    try:
        hash(value)
    except TypeError:
        return False
    return True
