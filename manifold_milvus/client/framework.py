"""What the LangChain and LlamaIndex adapters share."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from manifold_milvus.arrays import Id
from manifold_milvus.client import ManifoldClient
from manifold_milvus.engine import MilvusClient
from manifold_milvus.errors import CollectionNotFoundError, InvalidInputError
from manifold_milvus.filters.spelling import Expression
from manifold_milvus.filters.tree import all_of
from manifold_milvus.manifolds import Manifold
from manifold_milvus.reports import SpectralReport
from manifold_milvus.search.request import RankingName

QUERY_IS_OPTIONAL = ("spectral", "local")


class StoreCollection:
    """A framework's collection, which its store may create late, drop or replace at any time."""

    def __init__(self, milvus: MilvusClient, name: str, vector_field: str | None) -> None:
        self._client, self._name = ManifoldClient(milvus), name
        self._client.catalog.vector_field = vector_field

    def build_spectral(self, **options: Any) -> SpectralReport:
        return self._client.build_spectral(self._name, **options)

    def reordered(
        self,
        ids: Sequence[Id],
        by: RankingName,
        query_for: Callable[[str], Any],
        consistency_level: str | None = None,
    ) -> list[Id]:
        """Those of ``ids`` that are stored. If there is no collection, all as they came.

        ``query_for`` gives the query's embedding for a vector field, or None if it has none.
        """
        try:
            collection = self._client.catalog.open(self._name, recent=True)
            query = query_for(collection.vector_index.field)
            if by in QUERY_IS_OPTIONAL and not _is_point(query, collection.manifold):
                query = None
            (hits,) = self._client.rerank(
                self._name, query, [ids], by, consistency_level=consistency_level
            )
        except CollectionNotFoundError:
            return list(ids)
        return [hit["id"] for hit in hits]

    def expression(self, filters: Sequence[str], params: Mapping[str, Any]) -> str:
        """All the filters as one text for the store. None of them can reach past another."""
        collection = self._client.catalog.open(self._name, recent=True)
        joined = all_of(*(collection.parse(text, params) for text in filters))
        return Expression(
            joined, collection.description, collection.engine.capabilities.dialect
        ).text


def _is_point(query: Any, manifold: Manifold) -> bool:
    """A store also answers a query of zeros, and a fused retriever may use another model."""
    try:
        manifold.validate(query)
    except InvalidInputError:
        return False
    return True
