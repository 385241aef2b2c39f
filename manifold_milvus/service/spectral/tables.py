"""Ranking the entries of an embedding table, which row and item search share."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from manifold_milvus.arrays import Array, Id
from manifold_milvus.errors import CollectionError
from manifold_milvus.records.ids import id_array
from manifold_milvus.search.neighbours import Neighbours
from manifold_milvus.spectral import ranking
from manifold_milvus.spectral.embeddings import Embeddings
from manifold_milvus.spectral.ranking import Scores
from manifold_milvus.store.collection import Collection
from manifold_milvus.store.spectral import EmbeddingTable, SpectralBuild

_SHORT_LIST = 256


def rank_table(
    embeddings: EmbeddingTable,
    queries: Embeddings,
    limit: int,
    admit: Callable[[Array], Array],
    admitted: Callable[[], Array],
    *,
    index: ranking.EmbeddingIndex | None = None,
    by_index: bool = True,
) -> Scores:
    """Let Milvus rank, widening while a filter leaves too few. Past its top-k, score every row."""
    none = Scores(np.empty(0, int), id_array([], embeddings.id_type), np.empty(0))
    parts, waiting, count = [], np.arange(len(queries.vectors)), limit + limit // 2 + 32
    while by_index and len(waiting) and _index_pays(count, len(waiting), embeddings):
        scores, enough = ranking.rank_by_index(
            index or embeddings, queries.take(waiting), limit, count, admit
        )
        scores = scores.take(enough[scores.owners])
        parts.append(scores._replace(owners=waiting[scores.owners]))
        waiting, count = waiting[~enough], 8 * count
    if len(waiting):
        rest = queries.take(waiting)
        pages = embeddings.pages(admitted())
        scored = ((entries.ids, ranking.score_all(rest, entries.embeddings)) for entries in pages)
        scores = ranking.rank_pages(scored, limit, none)
        parts.append(scores._replace(owners=waiting[scores.owners]))
    joined = none.plus(*parts)
    return joined.take(np.argsort(joined.owners, kind="stable"))


def _index_pays(count: int, queries: int, table: EmbeddingTable) -> bool:
    """Long shortlists for many queries would return each row over and over."""
    return count <= table.most_hits and (
        count <= _SHORT_LIST or count * queries <= 4 * table.built_rows
    )


def admission(passing: Callable[[Sequence[Id]], Any]) -> Callable[[Array], Array]:
    """A test of ids that asks about each only once. The collection has the last word on rows."""
    verdicts: dict[Id, bool] = {}

    def admit(ids: Array) -> Array:
        unknown = list(set(ids.tolist()) - verdicts.keys())
        verdicts.update(dict.fromkeys(unknown, False) | dict.fromkeys(passing(unknown), True))
        return np.fromiter(map(verdicts.__getitem__, ids.tolist()), bool, len(ids))

    return admit


def as_neighbours(scores: Scores, n_geodesics: Array) -> Neighbours:
    counts = np.bincount(scores.owners, minlength=len(n_geodesics))
    return Neighbours(scores.ids, scores.values, counts, np.zeros(len(counts), bool), n_geodesics)


def require_build(collection: Collection) -> SpectralBuild:
    if build := SpectralBuild.in_service(collection.properties):
        return build
    raise CollectionError(
        f"{collection.name!r} has no spectral embeddings; first call build_spectral, or run "
        f"`manifold-milvus build-spectral {collection.name}`"
    )
