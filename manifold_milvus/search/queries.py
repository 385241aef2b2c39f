"""A batch of queries, and the two things that can be asked of the geometry."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from manifold_milvus.adapters.base import Probes
from manifold_milvus.arrays import Array, spans
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.search.candidates import Candidates
from manifold_milvus.search.neighbours import Neighbours
from manifold_milvus.search.proof import Proof
from manifold_milvus.search.request import UNLIMITED, Wanted
from manifold_milvus.search.source import RowSource
from manifold_milvus.search.top_k import TopK

# Buckets can hold much of the collection, and every member is paired with its query.
_HASHED_QUERIES = 256


@dataclass
class Queries:
    """Canonical ``points`` that search ``rows``. ``left_out`` is a slot for each to ignore.

    What they find has slots for ids.
    """

    rows: RowSource
    points: Array
    left_out: Array | None = None

    def __len__(self) -> int:
        return len(self.points)

    def take(self, queries: Array | slice) -> "Queries":
        left_out = None if self.left_out is None else self.left_out[queries]
        return replace(self, points=self.points[queries], left_out=left_out)

    def nearest(self, wanted: Wanted) -> Neighbours:
        if self.rows.buckets:
            parts = map(self.take, spans(len(self), _HASHED_QUERIES))
            return Neighbours.join([part._in_buckets(wanted) for part in parts])

        is_top_k = wanted.radius == np.inf and not (wanted.group_by or wanted.candidates)
        if self.rows.trusts_costs and not self.rows.exact and is_top_k:
            return self._by_scores(wanted)
        return self._by_proof(wanted)

    def _by_scores(self, wanted: Wanted) -> Neighbours:
        """Nothing can be proved, so hits that nearly tie may as well stay in the index's order."""
        found = self.as_indexed(wanted.limit)
        if not np.count_nonzero(np.isnan(found.distances)):
            return found
        # Where even the last score is too coarse to tell a distance, the order means little.
        is_vague = np.isnan(found.table(found.distances, 0)[:, -1])
        found = self.measured(found).by_distance()
        return self.redone(found, is_vague, lambda some: some._by_proof(wanted))

    def _by_proof(self, wanted: Wanted) -> Neighbours:
        length = wanted.candidates or self._usual_candidates(wanted)
        probes = self._probes("candidates=") if length else self.rows.adapter.probes(self.points)
        proof = Proof(self.rows, self.points, probes, self.left_out, wanted)
        return proof.among_first(length) if length else proof.widened()

    def roughly_nearest(self, wanted: Wanted) -> Neighbours:
        """The rows with the nearest vectors, in order of distance, where an index gives enough."""
        rows = self.rows
        has_order = not (rows.buckets or rows.adapter.manifold.query_gap(self.points))
        if (
            not has_order
            or self._usual_candidates(wanted)
            or wanted.limit >= rows.longest_shortlist
        ):
            return self.nearest(wanted)
        found = self.nearest(wanted._replace(candidates=wanted.candidates or wanted.limit))
        return self.redone(found, found.counts < wanted.limit, lambda some: some.nearest(wanted))

    def redone(
        self, found: Neighbours, marks: Array, find: Callable[["Queries"], Neighbours]
    ) -> Neighbours:
        """With what ``find`` gives for the marked queries in the place of their hits."""
        if not np.count_nonzero(marks):
            return found
        kept, again = np.flatnonzero(~marks), np.flatnonzero(marks)
        return Neighbours.in_order([(kept, found.take(kept)), (again, find(self.take(again)))])

    def among(self, slots: Array, wanted: Wanted) -> Neighbours:
        """The nearest of a table of given candidates, which −1 pads. Nothing is proved."""
        slots = Candidates(self.rows, self.left_out).eligible(np.arange(len(self)), slots)
        best = TopK(self.rows, self.points, wanted)
        if (given := slots >= 0).any():
            best.measure(np.nonzero(given)[0], slots[given])
        return best.neighbours(settled=False)

    def as_indexed(self, count: int, asked: int = 0) -> Neighbours:
        """The first rows of the collection's own ranking. A distance is NaN if it is not known."""
        rows, candidates = self.rows, Candidates(self.rows, self.left_out)
        if (asked := asked or count + candidates.spare) > rows.longest_shortlist:
            return self._by_proof(Wanted(count))
        slots, distances = rows.own_ranking(self.points, asked)
        is_hit = candidates.eligible(np.arange(len(self)), slots) >= 0
        found = Neighbours.unmeasured(slots[is_hit], is_hit.sum(axis=1), distances[is_hit])
        found = found.between(0, count)

        # Under a filter, an approximate index may give too few rows.
        if not np.count_nonzero(is_short := found.counts < count):
            return found
        has_missed = is_short & ((slots >= 0).sum(axis=1) < rows.size)
        return self.redone(found, has_missed, lambda some: some.as_indexed(count, 4 * asked))

    def measured(self, found: Neighbours) -> Neighbours:
        """With a distance for each that is NaN, and without those of them that are gone."""
        if not np.count_nonzero(is_unknown := np.isnan(found.distances)):
            return found
        best, distances = TopK(self.rows, self.points, Wanted(UNLIMITED)), found.distances.copy()
        distances[is_unknown] = best.geodesics(found.queries[is_unknown], found.ids[is_unknown])
        n_geodesics = found.n_geodesics + best.n_geodesics
        return found._replace(distances=distances, n_geodesics=n_geodesics).keep(distances < np.inf)

    def _usual_candidates(self, wanted: Wanted) -> int | None:
        """A manifold whose distance has no useful bound names a shortlist that serves."""
        if wanted.limit == UNLIMITED or wanted.group_by:
            return None
        usual = self.rows.adapter.manifold.usual_candidates(wanted.limit)
        return usual if usual and usual <= self.rows.longest_shortlist else None

    def _in_buckets(self, wanted: Wanted) -> Neighbours:
        assert self.rows.buckets
        if wanted.candidates is not None:
            raise InvalidInputError(
                "an LSH index takes its candidates from buckets; drop candidates="
            )
        return self.among(self.rows.buckets(self._probes("an LSH index").vectors), wanted)

    def _probes(self, needed_by: str) -> Probes:
        probes = self.rows.adapter.probes(self.points)
        if probes.gap == np.inf:
            raise InvalidInputError(
                f"these queries have no {self.rows.adapter.name} vector, which {needed_by} needs; "
                'reindex with vector="projector"'
            )
        return probes
