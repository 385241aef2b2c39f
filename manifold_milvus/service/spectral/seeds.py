"""A query's nearest rows, which give it its observation vector y and so its embedding."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from manifold_milvus.arrays import Array
from manifold_milvus.search.neighbours import Neighbours, ranks_within
from manifold_milvus.search.source import Request
from manifold_milvus.service import geodesic
from manifold_milvus.spectral.embeddings import Embeddings, closeness
from manifold_milvus.spectral.ranking import Scores, score_pairs
from manifold_milvus.store.candidates import StoredRows
from manifold_milvus.store.collection import Collection
from manifold_milvus.store.spectral import EmbeddingTable, Entries, SpectralBuild, State

# How far past a crowd of copies the search for different neighbours goes.
_MOST_NEIGHBOURS = 1024
# Late rows that merely fill in the graph mix with older ones. A crowd of them is a new region.
_MOSTLY_LATE = 0.7


@dataclass(frozen=True)
class Seeds:
    """``weights`` is (queries, entries). ``uncharted`` queries lie where the graph has no nodes."""

    entries: Entries
    weights: sparse.csr_array
    uncharted: Array
    n_geodesics: Array

    @property
    def observed(self) -> Embeddings:
        return self.entries.embeddings.combine(self.weights)

    def late_scores(self, queries: Embeddings, alpha: float) -> Scores:
        """Scores of the seeds that are no nodes, with the (1 − α)y that a node would get."""
        weights = self.weights.tocoo()
        late = self.entries.state[weights.col] != State.IN_GRAPH
        owners, members = weights.row[late].astype(int), weights.col[late]
        scores = score_pairs(queries, owners, self.entries.embeddings, members)
        return Scores(owners, self.entries.ids[members], scores + (1 - alpha) * weights.data[late])


def find_seeds(
    collection: Collection, build: SpectralBuild, points: Array, own: Array | None
) -> Seeds:
    """Filters do not apply here: they restrict the hits, not the paths that lead to them."""
    wanted, rows = build.query_neighbours, StoredRows(collection, collection.scope())
    embeddings = EmbeddingTable(collection, build)
    waiting, limit, parts, order = np.arange(len(points)), wanted, [], []
    while len(waiting):
        left_out = None if own is None else own[waiting]
        found = geodesic.nearest(rows, points[waiting], Request(limit), left_out)
        different = _without_copies(found, build.tolerance, embeddings)
        done = (different.counts >= wanted) | (found.counts < limit) | (limit >= _MOST_NEIGHBOURS)
        different = different.keep(ranks_within(different.queries) < wanted)
        parts.append(different.take(np.flatnonzero(done)))
        order.append(waiting[done])
        waiting, limit = waiting[~done], 4 * limit
    found = Neighbours.join(parts).take(np.argsort(np.concatenate(order)))

    entries = embeddings.get(list(set(found.ids.tolist())))
    positions = entries.positions(found.ids)
    states = np.append(entries.state, State.NOVEL)[positions]
    late, novel = (
        np.bincount(found.queries, states >= state, len(points))
        for state in (State.LATE, State.NOVEL)
    )
    uncharted = (late >= _MOSTLY_LATE * found.counts) | (2 * novel > found.counts)
    weights = closeness(found.with_ids(positions).keep(positions >= 0), len(entries.ids))
    return Seeds(entries, weights, uncharted, found.n_geodesics)


def _without_copies(found: Neighbours, tolerance: float, embeddings: EmbeddingTable) -> Neighbours:
    """Drop each hit that ties with an earlier one and stands on the same node."""
    tied = (np.diff(found.values) <= 2 * tolerance) & (np.diff(found.queries) == 0)
    if not tied.any():
        return found
    suspects = np.flatnonzero(np.append(tied, False) | np.append(False, tied))
    ids, runs = found.ids[suspects].tolist(), np.append(0, np.cumsum(~tied))[suspects]
    nodes = embeddings.column(list(set(ids)), "node")
    keys = np.column_stack([runs, [nodes.get(id_, -1) for id_ in ids]])
    kept = np.ones(len(found.ids), bool)
    kept[suspects] = False
    kept[suspects[np.unique(keys, axis=0, return_index=True)[1]]] = True
    return found.keep(kept)
