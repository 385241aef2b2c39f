"""What the LangChain and LlamaIndex adapters share."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from manifold_milvus.arrays import Id
from manifold_milvus.client import ManifoldClient
from manifold_milvus.engine import MilvusClient
from manifold_milvus.errors import CollectionError, SpecError
from manifold_milvus.filters import all_of
from manifold_milvus.filters.spelling import Expression
from manifold_milvus.reports import SpectralReport
from manifold_milvus.search.request import RankingName
from manifold_milvus.store import builds
from manifold_milvus.store.collection import Collection

logger = logging.getLogger(__name__)


class StoreCollection:
    """A framework's collection, which its store may create late, drop or replace at any time."""

    def __init__(self, milvus: MilvusClient, name: str, vector_field: str | None) -> None:
        self._client, self._name, self._field = ManifoldClient(milvus), name, vector_field
        self._has_warned = False

    def build_spectral(self, **options: Any) -> SpectralReport:
        self._client.attach(self._name, vector_field=self._field)
        return self._client.build_spectral(self._name, **options)

    def can_rank(self, by: RankingName) -> bool:
        try:
            if by == "geodesic":
                self._attached()
            else:
                self._client.catalog.read(self._name, builds.require)
        except CollectionError as error:
            self._warn_once(error)
            return False
        self._has_warned = False
        return True

    def reordered(
        self,
        ids: Sequence[Id],
        by: RankingName,
        embed_query: Callable[[], Any],
        consistency_level: str | None = None,
    ) -> list[Id]:
        """Those of ``ids`` that are stored. If the collection has just gone, all as they came."""
        queries = None if by == "spectral" else [embed_query()]
        try:
            (hits,) = self._client.rerank(
                self._name, queries, [ids], by, consistency_level=consistency_level
            )
        except CollectionError as error:
            self._warn_once(error)
            return list(ids)
        return [hit["id"] for hit in hits]

    def expression(self, filters: Sequence[str], params: Mapping[str, Any]) -> str:
        """All the filters as one text for the store. None of them can reach past another."""
        collection = self._attached()
        joined = all_of(*(collection.parse(text, params) for text in filters))
        # A store's hybrid search takes no templates.
        dialect = replace(collection.engine.capabilities.dialect, templates=False)
        return Expression(joined, collection.description, dialect).text

    def _attached(self) -> Collection:
        try:
            return self._client.catalog.open(self._name, recent=True)
        except SpecError:
            self._client.attach(self._name, vector_field=self._field)
            return self._client.catalog.open(self._name)

    def _warn_once(self, error: CollectionError) -> None:
        if not self._has_warned:
            message = "%r is ranked as its store ranks it, until build_spectral is called: %s"
            logger.warning(message, self._name, error)
        self._has_warned = True
