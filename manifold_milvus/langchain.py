"""A LangChain retriever over langchain-milvus's collection. It needs the extra ``langchain``."""

# mypy: allow-subclassing-any

import asyncio
from copy import copy
from functools import cache, cached_property, partial
from types import SimpleNamespace
from typing import Any, Literal

from pydantic import ConfigDict, Field, PositiveInt

from manifold_milvus.client.framework import StoreCollection
from manifold_milvus.errors import CollectionNotFoundError, InvalidInputError
from manifold_milvus.extras import needs_extra
from manifold_milvus.reports import SpectralReport
from manifold_milvus.search.request import RankingName, whole_number
from manifold_milvus.spectral.local import SHORTLIST as SEEDS

with needs_extra("langchain"):
    from langchain_core.documents import Document
    from langchain_core.retrievers import BaseRetriever

__all__ = ["ManifoldRetriever"]

# Spectral ranking takes its first ten from the seeds, and later ones from afar.
_CANDIDATES_A_DOCUMENT, _MOST_CANDIDATES = 4, 16_384
# What each search of a hybrid store brings to their fusion.
_FEWEST_FUSED = 100


class ManifoldRetriever(BaseRetriever):
    """The store's own search, reranked spectrally once there is a build.

    ``invoke`` takes ``k``, ``filter``, ``filter_params`` and the store's own options, such as
    ``expr``. They narrow the retriever's ``filter``, and never widen it.

    Parameters
    ----------
    vectorstore : langchain_milvus.Milvus
        It finds the candidates, and goes on writing as before.
    k : int, default 4
        How many documents to return.
    search_type : {"similarity", "similarity_score_threshold"}, default "similarity"
        As for the store's ``as_retriever``.
    search_kwargs : dict, optional
        As for the store's ``as_retriever``, such as ``expr`` or ``score_threshold``.
    rerank : {"spectral", "geodesic", "fsr", "diffusion"}, optional
        By default, "spectral".
    filter : str, optional
        A Milvus expression that every document must pass.
    filter_params : dict, optional
        Values for ``{name}`` in the filter.
    vector_field : str, optional
        The dense vector to build the graph on, if the store has several.

    Raises
    ------
    InvalidInputError
        On use, if a filter cannot be used, or the vector is not named where it must be.
    """

    model_config = ConfigDict(extra="forbid")

    vectorstore: Any
    k: PositiveInt = 4
    search_type: Literal["similarity", "similarity_score_threshold"] = "similarity"
    search_kwargs: dict[str, Any] = Field(default_factory=dict)
    rerank: RankingName | None = None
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
        return self._collection.build_spectral(**options)

    def _get_relevant_documents(
        self, query: str, *, run_manager: Any, **given: Any
    ) -> list[Document]:
        try:
            options = self._store_options(**self.search_kwargs | given)
        except CollectionNotFoundError:
            return []
        by = self.rerank or "spectral"
        if self._collection.can_rank(by):
            return self._reranked(query, by, options)[: options["k"]]
        return list(self.vectorstore.search(query, self.search_type, **options))

    async def _aget_relevant_documents(
        self, query: str, *, run_manager: Any, **given: Any
    ) -> list[Document]:
        retrieve = self._get_relevant_documents
        return await asyncio.to_thread(retrieve, query, run_manager=run_manager, **given)

    def _store_options(
        self,
        k: int | None = None,
        filter: str = "",
        filter_params: dict[str, Any] | None = None,
        verbose: bool = False,  # LangChain has used it, and passes it on all the same
        **options: Any,
    ) -> dict[str, Any]:
        own_params, call_params = self.filter_params or {}, filter_params or {}
        if shared := own_params.keys() & call_params.keys():
            raise InvalidInputError(f"{min(shared)!r} is set by the retriever; rename it")
        if self.filter or filter:
            filters = self.filter, filter, options.get("expr") or ""
            options["expr"] = self._collection.expression(filters, own_params | call_params)
        return options | {"k": self.k if k is None else whole_number("k", k)}

    def _reranked(self, query: str, by: RankingName, options: dict[str, Any]) -> list[Document]:
        # A store with a metadata_field leaves out the primary key, and this copy of it does not.
        store = copy(self.vectorstore)
        metadata_field, store._metadata_field = store._metadata_field, None
        found = []
        if len(store.vector_fields) > 1 and "fetch_k" not in options:
            # A deeper fusion buries what only one of its searches finds, so the usual one leads.
            store.embedding_func = _remembering(store.embedding_func)
            found = store.search(query, self.search_type, **options)
        found += store.search(query, self.search_type, **_deepened(store, options))
        by_id = {document.metadata[store._primary_field]: document for document in found}

        embed = partial(self._embed, query)
        ids = self._collection.reordered(list(by_id), by, embed, store.consistency_level)
        documents = [by_id.pop(id_) for id_ in ids] + list(by_id.values())
        if metadata_field:
            for document in documents:
                document.metadata = document.metadata[metadata_field]
        return documents

    def _embed(self, query: str) -> Any:
        models = self.vectorstore.embeddings
        if not isinstance(models, list):
            return models.embed_query(query)
        by_field = dict(zip(self.vectorstore.vector_fields, models, strict=False))
        if len(models) > 1 and self.vector_field not in by_field:
            raise InvalidInputError(f"name one of {list(by_field)} with vector_field=")
        model: Any = by_field.get(self.vector_field, models[0])
        return model.embed_query(query)

    @cached_property
    def _collection(self) -> StoreCollection:
        store = self.vectorstore
        return StoreCollection(store.client, store.collection_name, self.vector_field)


def _remembering(models: Any) -> Any:
    """So that two searches embed their query once."""
    if isinstance(models, list):
        return list(map(_remembering, models))
    return models and SimpleNamespace(embed_query=cache(models.embed_query))


def _deepened(store: Any, options: dict[str, Any]) -> dict[str, Any]:
    """The options for a search that finds enough candidates to choose from."""
    count = min(max(SEEDS, _CANDIDATES_A_DOCUMENT * options["k"]), _MOST_CANDIDATES)
    deep = options | {"k": count}
    if len(store.vector_fields) > 1:
        count = deep.setdefault("fetch_k", max(count, _FEWEST_FUSED))
    return deep | {"param": _with_effort(options.get("param") or store.search_params, count)}


def _with_effort(param: Any, count: int) -> Any:
    """HNSW refuses an ef below the number of hits, and the store's default is 10."""
    if isinstance(param, list):
        return [_with_effort(one, count) for one in param]
    efforts = (param or {}).get("params", {})
    if efforts.get("ef", count) >= count:
        return param
    return param | {"params": efforts | {"ef": count}}
