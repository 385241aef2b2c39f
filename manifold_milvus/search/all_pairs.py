"""Every point's neighbours at once: as a graph, or as sets of near copies."""

from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from manifold_milvus.adapters import Adapter
from manifold_milvus.arrays import Array, Id, digests, ranges, sorted_positions, spans
from manifold_milvus.progress import progress
from manifold_milvus.search.memory import MemoryCorpus, MemoryRows
from manifold_milvus.search.queries import Queries
from manifold_milvus.search.request import UNLIMITED, Wanted

_QUERIES_A_BATCH = 2048
# A point's near copies are sought in lists of these lengths. Listing all would take their square.
_COPIES_LISTED = (16, 256)


class Edges(NamedTuple):
    starts: Array
    ends: Array
    distances: Array

    @classmethod
    def joined(cls, parts: list[Self]) -> Self:
        none = cls(np.empty(0, int), np.empty(0, int), np.empty(0))
        return cls(*map(np.concatenate, zip(none, *parts, strict=True)))


def neighbour_graph(
    adapter: Adapter, points: Array, wanted: Wanted, *, connected: bool
) -> sparse.csr_array:
    """Of canonical points. Each row's entries are in order of distance, as scikit-learn likes."""
    everyone = np.arange(len(points))
    # Ties go to the lower id, so the later copies of a point are nobody's neighbours.
    kept = np.flatnonzero(_copies(points)[1] <= wanted.limit)
    corpus = MemoryCorpus.of_points(adapter, points[kept])
    parts = [
        edges._replace(ends=kept[edges.ends])
        for edges in _nearest(
            MemoryRows(corpus), points, everyone, wanted, sorted_positions(kept, everyone)
        )
    ]
    if connected:
        sets = _merged(everyone, Edges.joined(parts))
        corpus = corpus if len(kept) == len(points) else MemoryCorpus.of_points(adapter, points)
        parts += _bridges(corpus, sets, np.ones(len(points), bool), np.inf)
    return _symmetric(Edges.joined(parts), len(points))


def duplicates(adapter: Adapter, points: Array, ids: Array, radius: float) -> list[list[Id]]:
    """The sets of two or more points that chains of steps within ``radius`` join."""
    firsts, ranks = _copies(points)
    distinct = np.flatnonzero(ranks == 0)
    corpus = MemoryCorpus.of_points(adapter, points[distinct])
    sets = asking = np.arange(len(distinct))
    for limit in _COPIES_LISTED:
        counts = np.zeros(len(distinct), int)
        wanted = Wanted(limit, radius)
        for edges in _nearest(MemoryRows(corpus), corpus.canonical, asking, wanted, asking):
            sets = _merged(sets, edges)
            counts += np.bincount(edges.starts, minlength=len(counts))
        asking = np.flatnonzero(counts == limit)
    bridges = _bridges(corpus, sets, np.isin(np.arange(len(sets)), asking), radius)
    sets = _merged(sets, Edges.joined(bridges))[sorted_positions(distinct, firsts)]

    order = np.argsort(sets, kind="stable")
    order = order[np.bincount(sets)[sets[order]] > 1]
    members = np.split(ids[order], np.flatnonzero(np.diff(sets[order])) + 1)
    return sorted(own.tolist() for own in members if len(own))


def _nearest(
    rows: MemoryRows, points: Array, asking: Array, wanted: Wanted, own_slots: Array | None = None
) -> Iterator[Edges]:
    """From each of the points ``asking`` to slots, a batch at a time."""
    if wanted.limit < UNLIMITED and rows.adapter.manifold.usual_candidates(wanted.limit):
        wanted = wanted._replace(candidates=rows.size)  # a shortlist would miss some
    with progress("comparing", len(asking)) as advance:
        for batch in spans(len(asking), _QUERIES_A_BATCH):
            left_out = None if own_slots is None else own_slots[batch]
            found = Queries(rows, points[asking[batch]], left_out).nearest(wanted)
            yield Edges(asking[batch][found.queries], found.ids, found.distances)
            advance(len(found.counts))


def _bridges(corpus: MemoryCorpus, sets: Array, may_ask: Array, radius: float) -> list[Edges]:
    """The shortest edge out of each set, until none within ``radius`` is left (Borůvka)."""
    bridges: list[Edges] = []
    while may_ask.any() and (sets != sets[0]).any():
        for number in np.unique(sets[may_ask]):
            asking = np.flatnonzero((sets == number) & may_ask)
            outside = MemoryRows(corpus, sets != number)
            edges = Edges.joined(
                list(_nearest(outside, corpus.canonical, asking, Wanted(1, radius)))
            )
            may_ask[np.setdiff1d(asking, edges.starts)] = False
            shortest = np.argsort(edges.distances, kind="stable")[:1]
            bridges.append(Edges(*(column[shortest] for column in edges)))
        sets = _merged(sets, Edges.joined(bridges))
    return bridges


def _copies(points: Array) -> tuple[Array, Array]:
    """For each point: the first that is equal to it, and how many such come before it."""
    _, firsts, kinds, counts = np.unique(digests(points), True, True, True)
    ranks = np.empty(len(points), int)
    ranks[np.argsort(kinds, kind="stable")] = ranges(np.zeros_like(counts), counts)
    return firsts[kinds], ranks


def _merged(sets: Array, edges: Edges) -> Array:
    """Each point's set, once these edges have joined some."""
    entries = np.ones(len(edges.starts), bool), (sets[edges.starts], sets[edges.ends])
    links = sparse.coo_array(entries, shape=(len(sets),) * 2)
    return np.asarray(connected_components(links, directed=False)[1][sets])


def _symmetric(edges: Edges, count: int) -> sparse.csr_array:
    """The distance 0 stays an entry, which sparse arithmetic would drop."""
    lower, higher = np.minimum(edges.starts, edges.ends), np.maximum(edges.starts, edges.ends)
    once = np.unique(lower * count + higher, return_index=True)[1]
    rows, columns = np.append(lower[once], higher[once]), np.append(higher[once], lower[once])
    distances = np.tile(edges.distances[once], 2)
    order = np.argsort(distances, kind="stable")
    order = order[np.argsort(rows[order], kind="stable")]
    starts = np.append(0, np.cumsum(np.bincount(rows, minlength=count)))
    index_type = np.int32 if len(rows) < 2**31 else np.int64  # scikit-learn wants the former
    structure = columns[order].astype(index_type), starts.astype(index_type)
    return sparse.csr_array((distances[order], *structure), shape=(count, count))
