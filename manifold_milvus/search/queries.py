"""A batch of queries, and the two things that can be asked of the geometry."""

from dataclasses import dataclass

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
        return Queries(self.rows, self.points[queries], left_out)

    def nearest(self, wanted: Wanted) -> Neighbours:
        if self.rows.buckets:
            parts = map(self.take, spans(len(self), _HASHED_QUERIES))
            return Neighbours.join([part._in_buckets(wanted) for part in parts])

        length = wanted.candidates or self._usual_candidates(wanted)
        probes = self._probes("candidates=") if length else self.rows.adapter.probes(self.points)
        proof = Proof(self.rows, self.points, probes, self.left_out, wanted)
        return proof.among_first(length) if length else proof.widened()

    def among(self, slots: Array, wanted: Wanted) -> Neighbours:
        """The nearest of a table of given candidates, which −1 pads. Nothing is proved."""
        slots = Candidates(self.rows, self.left_out).eligible(np.arange(len(self)), slots)
        best = TopK(self.rows, self.points, wanted)
        if (given := slots >= 0).any():
            best.measure(np.nonzero(given)[0], slots[given])
        return best.neighbours(settled=False)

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
