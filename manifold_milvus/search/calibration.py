"""Finding out by trial whether an approximate search may stop early."""

from typing import TypeVar

import numpy as np

from manifold_milvus.adapters import Adapter
from manifold_milvus.arrays import Array, draw
from manifold_milvus.search.memory import MemoryCorpus, MemoryRows
from manifold_milvus.search.queries import Queries
from manifold_milvus.search.request import DEFAULT_LIMIT, Wanted

A = TypeVar("A", bound=Adapter)

_TRIAL_QUERIES = 50
_FEWEST_POINTS = 100
_GOOD_RECALL = 0.995


def calibrated(adapter: A, points: Array) -> A:
    """With ``stops_early`` set, if leave-one-out on these canonical points loses nothing by it."""
    # A cost must be a squared distance, to have a ratio to the geodesic.
    has_ratios = type(adapter).cutoffs is Adapter.cutoffs
    if len(points) < _FEWEST_POINTS or not has_ratios or adapter.manifold.usual_candidates(1):
        return adapter
    rows = MemoryRows(MemoryCorpus.of_points(adapter, points))
    own = draw(len(points), _TRIAL_QUERIES)
    queries = Queries(rows, points[own], left_out=own)
    truth = queries.nearest(Wanted(DEFAULT_LIMIT))
    rows.adapter, rows.exact = adapter.replaced(stops_early=True), False
    found = queries.nearest(Wanted(DEFAULT_LIMIT))
    last = truth.distances[np.cumsum(truth.counts) - 1]
    is_safe = np.mean(found.distances <= last[found.queries]) >= _GOOD_RECALL
    return adapter.replaced(stops_early=bool(is_safe))
