"""A LangChain retriever over langchain-milvus's collection. It needs the extra ``langchain``."""

# mypy: allow-subclassing-any

import asyncio
from functools import cached_property
from typing import Any

from pydantic import ConfigDict, PositiveInt

from manifold_milvus.client.framework import Ranking, StoreCollection
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.extras import needs_extra
from manifold_milvus.reports import SpectralReport

with needs_extra("langchain"):
    from langchain_core.documents import Document
    from langchain_core.retrievers import BaseRetriever

__all__ = ["ManifoldRetriever"]


class ManifoldRetriever(BaseRetriever):
    """Retrieves the store's own documents, by spectral ranking once that is built.

    ``invoke`` takes ``k``, ``filter`` and ``filter_params`` too. Its filter narrows the
    retriever's, and never widens it.

    Parameters
    ----------
    vectorstore : langchain_milvus.Milvus
        Its connection, collection and embeddings are used, and it goes on writing as before.
    k : int, default 4
        How many documents to return.
    rerank : {"spectral", "geodesic", "fsr", "diffusion"}, optional
        By default "spectral" if there is a build, and otherwise "geodesic".
    filter : str, optional
        A Milvus expression that every document must pass.
    filter_params : dict, optional
        Values for ``{name}`` in the filter.
    vector_field : str, optional
        Which dense vector to use, if the store has several.

    Raises
    ------
    InvalidInputError
        On first use, if the vector is not named where it must be, or its metric is no distance.
    """

    model_config = ConfigDict(extra="forbid")

    vectorstore: Any
    k: PositiveInt = 4
    rerank: Ranking | None = None
    filter: str = ""
    filter_params: dict[str, Any] | None = None
    vector_field: str | None = None

    def build_spectral(self, **options: Any) -> SpectralReport:
        """Build the graph, which every later client finds.

        Parameters
        ----------
        **options
            Those of ``ManifoldClient.build_spectral``.

        Returns
        -------
        SpectralReport
        """
        return self._collection.client().build_spectral(self._collection.name, **options)

    def _get_relevant_documents(
        self, query: str, *, run_manager: Any, **options: Any
    ) -> list[Document]:
        return self._documents(self._embeddings.embed_query(query), **options)

    async def _aget_relevant_documents(
        self, query: str, *, run_manager: Any, **options: Any
    ) -> list[Document]:
        vector = await self._embeddings.aembed_query(query)
        return await asyncio.to_thread(self._documents, vector, **options)

    def _documents(
        self,
        vector: list[float],
        k: int | None = None,
        filter: str = "",
        filter_params: dict[str, Any] | None = None,
        verbose: bool = False,
    ) -> list[Document]:
        collection, store, own = self._collection, self.vectorstore, self.filter_params or {}
        if not collection.exists():
            return []
        if shared := own.keys() & (filter_params or {}).keys():
            raise InvalidInputError(f"{min(shared)!r} is set by the retriever; rename it")
        client, params = collection.client(), own | (filter_params or {})
        if filter and self.filter:
            # Parsed alone first, so that no stray bracket can reach past the retriever's.
            client.catalog.open(collection.name, recent=True).parse(filter, params)
            filter = f"({self.filter}) and ({filter})"
        (hits,) = client.search(
            collection.name,
            [vector],
            filter or self.filter,
            self.k if k is None else k,
            ["*"],
            rerank=collection.ranking(self.rerank),
            filter_params=params,
            consistency_level=store.consistency_level,
        )
        for hit in hits:
            del hit["entity"]["point"]
        return [store._parse_document({store._primary_field: h["id"]} | h["entity"]) for h in hits]

    @cached_property
    def _collection(self) -> StoreCollection:
        store = self.vectorstore
        return StoreCollection(store.client, store.collection_name, self.vector_field)

    @property
    def _embeddings(self) -> Any:
        models = self.vectorstore.embeddings
        if not isinstance(models, list):
            return models
        by_field = dict(zip(self.vectorstore.vector_fields, models, strict=False))
        if len(models) > 1 and self.vector_field not in by_field:
            raise InvalidInputError(f"name one of {list(by_field)} with vector_field=")
        return by_field.get(self.vector_field, models[0])
