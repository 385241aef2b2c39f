"""The ranking that spectral ranking has to beat, and the rows that are queries themselves."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from manifold_milvus.arrays import Array
from manifold_milvus.search.groups import best_of_groups
from manifold_milvus.search.neighbours import Neighbours
from manifold_milvus.search.pipeline import Geodesic
from manifold_milvus.search.queries import Queries
from manifold_milvus.search.request import Wanted
from manifold_milvus.search.source import RowSource
from manifold_milvus.spectral.judgements import Judgements
from manifold_milvus.spectral.ranking import DEEPENING

# A copy is this much nearer than the tenth hit, which leaves room for rounding to float16.
_COPY_SHARE = 1e-3


@dataclass
class Baseline(Geodesic):
    """The collection's own search, or given candidates as they stand."""

    needs_distances: bool = False

    def best(self, queries: Queries, wanted: Wanted, depth: int | None = None) -> Neighbours:
        if not queries.rows.has_own_ranking:
            return queries.nearest(wanted)
        depth = depth or wanted.limit
        hits = queries.as_indexed(depth)
        found = self.reorder(hits, queries.rows, None, wanted)
        if ((found.counts < wanted.limit) & (hits.counts == depth)).any():  # too few groups
            return self.best(queries, wanted, DEEPENING * depth)
        return queries.measured(found) if self.needs_distances else found

    def reorder(
        self, given: Neighbours, rows: RowSource, points: Array | None, wanted: Wanted
    ) -> Neighbours:
        return best_of_groups(given, rows, wanted.group_by).between(0, wanted.limit)


def lists_of(found: Neighbours, values: Array | None = None) -> list[Array]:
    """Each query's ids, or other ``values`` of its hits."""
    return np.split(found.ids if values is None else values, found.counts.cumsum()[:-1])


def own_rows(
    judgements: Judgements, found: Neighbours, is_answer: Callable[[int, str], bool]
) -> dict[int, str]:
    """By query, the id of the hit that is that query itself, unless it is the very answer.

    It is a copy of the query's point, or the nearest hit if that has the query's name.
    """
    own = {}
    for query, hits in enumerate(lists_of(found, np.arange(len(found.ids)))):
        hits = hits[np.argsort(found.distances[hits], kind="stable")][:10]
        ids, distances = list(map(str, found.ids[hits].tolist())), found.distances[hits]
        copies = ids[: np.count_nonzero(distances <= _COPY_SHARE * distances.max(initial=0))]
        name = str(judgements.names[query])
        if judgements.are_named and name in copies + ids[:1]:
            copies = [name]
        if copies := [id_ for id_ in copies if not is_answer(query, id_)]:
            own[query] = copies[0]
    return own
