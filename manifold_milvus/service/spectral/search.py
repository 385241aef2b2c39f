"""Ranking a collection along its own graph."""

from functools import cached_property

import numpy as np
from scipy import sparse

from manifold_milvus.arrays import Array, spans
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.search.neighbours import Neighbours, ranks_within
from manifold_milvus.search.source import Request
from manifold_milvus.service import geodesic
from manifold_milvus.service.spectral.seeds import Seeds, find_seeds
from manifold_milvus.service.spectral.tables import (
    admission,
    as_neighbours,
    rank_table,
    require_build,
)
from manifold_milvus.spectral import ranking
from manifold_milvus.spectral.diffusion import diffuse
from manifold_milvus.spectral.embeddings import Embeddings
from manifold_milvus.spectral.ranking import Scores
from manifold_milvus.store.candidates import StoredRows
from manifold_milvus.store.collection import Collection
from manifold_milvus.store.spectral import EmbeddingTable, State

METHODS = ("spectral", "fsr", "diffusion")
_BATCH_QUERIES = 256


class RowRanker:
    """Ranks rows by one of ``METHODS``, for the length of one search call."""

    def __init__(self, collection: Collection, method: str, goal: Request) -> None:
        if np.isfinite(goal.radius):
            raise InvalidInputError(f"radius is a geodesic distance, and {method} ranking has none")
        self._collection, self._method, self._goal = collection, method, goal
        self._build = require_build(collection)
        self._embeddings = EmbeddingTable(collection, self._build)

    def __call__(self, rows: StoredRows, points: Array, own: Array | None) -> Neighbours:
        return Neighbours.join(
            [
                self._rank(rows, points[part], None if own is None else own[part])
                for part in spans(len(points), _BATCH_QUERIES)
            ]
        )

    def _rank(self, rows: StoredRows, points: Array, own: Array | None) -> Neighbours:
        limit = self._goal.limit
        seeds = find_seeds(self._collection, self._build, points, own)
        scores = self._scores(rows, points, seeds, spare=own is not None)
        if own is not None:
            scores = scores.take(scores.ids != own[scores.owners]).best(limit)
        n_geodesics = seeds.n_geodesics
        if seeds.uncharted.any() or self._has_novel_rows:
            plain = geodesic.nearest(rows, points, self._goal, own)
            scores = ranking.hold_places(scores, self._places(plain, seeds), limit)
            n_geodesics = n_geodesics + plain.n_geodesics
        return as_neighbours(scores, n_geodesics)

    def _scores(self, rows: StoredRows, points: Array, seeds: Seeds, spare: bool) -> Scores:
        """``spare`` makes room for a query's own row, which is taken out afterwards."""
        limit = self._goal.limit + spare
        queries = self._build.spectrum.queries(seeds.observed, exact_hops=self._method != "fsr")
        if self._method == "diffusion":
            if self._goal.candidates is not None:
                raise InvalidInputError("diffusion scores every row; drop candidates=")
            # Diffusion is the query whose every hop is exact, and which leaves φ nothing to add.
            exact = diffuse(self._adjacency, seeds.observed.anchors, self._build.spectrum.alpha)
            queries = Embeddings(0 * queries.vectors, queries.anchors, sparse.csr_array(exact))

        admit = admission(
            lambda ids: self._collection.existing(self._collection.as_ids(ids), rows.scope).tolist()
        )
        late = seeds.late_scores(queries, self._build.spectrum.alpha)
        if self._goal.candidates is not None:
            scores = self._score_candidates(rows, points, queries, spare)
            listed = set(zip(scores.owners.tolist(), scores.ids.tolist(), strict=True))
            pairs = zip(late.owners.tolist(), late.ids.tolist(), strict=True)
            shortlisted = np.array([pair in listed for pair in pairs], bool)
            return scores.plus(late.take(shortlisted)).best(limit)
        scores = rank_table(
            self._embeddings,
            queries,
            limit,
            admit,
            lambda: self._collection.ids(rows.scope),
            by_index=self._method != "diffusion",
        )
        return scores.plus(late.take(admit(late.ids))).best(limit)

    def _score_candidates(
        self, rows: StoredRows, points: Array, queries: Embeddings, spare: bool
    ) -> Scores:
        adapter = self._collection.adapter
        count = min(self._goal.candidates + spare, rows.longest_shortlist)
        slots, _ = rows.nearest(adapter.index_vectors(points), count)
        owners, ids = np.nonzero(slots >= 0)[0], rows.ids(slots[slots >= 0])
        entries = self._embeddings.get(list(set(ids.tolist())), whole=False)
        members = entries.positions(ids)
        owners, ids, members = (column[members >= 0] for column in (owners, ids, members))
        return Scores(
            owners, ids, ranking.score_pairs(queries, owners, entries.embeddings, members)
        )

    def _places(self, plain: Neighbours, seeds: Seeds) -> dict[int, dict[int, object]]:
        """Plain ranks to hold: those of novel rows, or all where the graph knows too little."""
        states = self._embeddings.column(list(set(plain.ids.tolist())), "state")
        novel = np.array(
            [states.get(id_, State.NOVEL) == State.NOVEL for id_ in plain.ids.tolist()], bool
        )
        held = novel | seeds.uncharted[plain.queries]
        places: dict[int, dict[int, object]] = {}
        columns = plain.queries, ranks_within(plain.queries), plain.ids
        for owner, place, id_ in zip(*(column[held].tolist() for column in columns), strict=True):
            places.setdefault(owner, {})[place] = id_
        return places

    @cached_property
    def _has_novel_rows(self) -> bool:
        return self._embeddings.count(State.NOVEL) > 0

    @cached_property
    def _adjacency(self) -> sparse.csr_array:
        """𝒲 from the stored links. One end of an edge is enough, so deleted rows still conduct."""
        nodes, links = [], []
        for entries in self._embeddings.pages(self._embeddings.ids(), whole=True):
            in_graph = np.flatnonzero(entries.state == State.IN_GRAPH)
            nodes.append(entries.nodes[in_graph])
            links.append(entries.links[in_graph])
        shape = self._build.nodes, self._build.nodes
        if not nodes:
            return sparse.csr_array(shape)
        distinct, first = np.unique(np.concatenate(nodes), return_index=True)
        edges = sparse.vstack(links, format="csr")[first].tocoo()
        adjacency = sparse.csr_array(
            (edges.data.astype(float), (distinct[edges.row], edges.col)), shape
        )
        return adjacency.maximum(adjacency.T)
