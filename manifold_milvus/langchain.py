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
from manifold_milvus.spectral.local import SHORTLIST
from manifold_milvus.spectral.ranking import DEEPENING

with needs_extra("langchain"):
    from langchain_core.documents import Document
    from langchain_core.embeddings import Embeddings
    from langchain_core.retrievers import BaseRetriever

__all__ = ["ManifoldRetriever"]

# The most hits that Milvus gives.
_MOST_CANDIDATES = 16_384


class ManifoldRetriever(BaseRetriever):
    """The store's own search, reranked spectrally. It needs no build, and stores nothing.

    ``invoke`` takes ``k``, ``offset``, ``filter``, ``filter_params`` and the store's own options,
    such as ``expr``. They narrow the retriever's ``filter``, and never widen it.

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
    rerank : {"spectral", "local", "geodesic", "fsr", "diffusion"}, optional
        By default, "spectral". The last two need a build.
    filter : str, optional
        A Milvus expression that every document must pass.
    filter_params : dict, optional
        Values for ``{name}`` in the filter.
    vector_field : str, optional
        The dense vector to rerank by, if the store has several. By default the one that was
        attached or built on, and else the first.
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
        """Build a graph of all documents, for better deep lists. Later clients find it.

        It takes the options of ``ManifoldClient.build_spectral``.
        """
        return self._collection.build_spectral(**options)

    def _get_relevant_documents(
        self, query: str, *, run_manager: Any, **given: Any
    ) -> list[Document]:
        try:
            options = self._store_options(**self.search_kwargs | given)
        except CollectionNotFoundError:
            return []
        start = _take_offset(options)
        if (end := start + options.pop("k")) > _MOST_CANDIDATES:
            raise InvalidInputError(f"k + offset may be {_MOST_CANDIDATES} at most, not {end}")

        # A store with a metadata_field leaves out the primary key, and this copy of it does not.
        store = copy(self.vectorstore)
        metadata_field, store._metadata_field = store._metadata_field, None
        store.embedding_func = _remembering(store.embedding_func)
        documents = self._first(end, store, query, options)[start:end]
        if metadata_field:
            for document in documents:
                document.metadata = document.metadata[metadata_field]
        return documents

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

    def _first(self, count: int, store: Any, query: str, options: dict[str, Any]) -> list[Document]:
        """At least so many documents, in an order that does not depend on ``count``.

        The shortlist grows in fixed steps, and each only adds documents, so pages fit together.
        """
        chosen: dict[Any, Document] = {}
        length = SHORTLIST
        while True:
            ranked = self._reranked(length, store, query, options)
            is_last = len(ranked) < length or length >= _MOST_CANDIDATES
            # The rest of a shortlist waits for a longer one, which has more to choose from.
            room = length if is_last else length // DEEPENING
            for id_, document in ranked.items():
                if len(chosen) < room:
                    chosen.setdefault(id_, document)
            if is_last or len(chosen) >= count:
                return list(chosen.values())
            length = min(DEEPENING * length, _MOST_CANDIDATES)

    def _reranked(
        self, length: int, store: Any, query: str, options: dict[str, Any]
    ) -> dict[Any, Document]:
        """The store's first ``length`` documents by their ids, in their new order."""
        effort = options.get("fetch_k") or length
        param = _with_effort(options.get("param") or store.search_params, effort)
        deep = options | {"k": length, "param": param}
        found = _copied(store).search(query, self.search_type, **deep)
        if len(store.vector_fields) > 1 and "fetch_k" not in options:
            # That was the usual, shallow fusion. It leads, as a deep one buries keyword hits.
            found += _copied(store).search(query, self.search_type, fetch_k=length, **deep)
        by_id = {document.metadata[store._primary_field]: document for document in found}
        if not by_id:
            return {}
        embed, by = partial(self._embed, store, query), self.rerank or "spectral"
        ids = self._collection.reordered(list(by_id), by, embed, store.consistency_level)
        return {id_: by_id[id_] for id_ in (*ids, *by_id)}

    def _embed(self, store: Any, query: str, field: str) -> Any:
        if self.vector_field not in (None, field):
            raise InvalidInputError(
                f"{store.collection_name!r} is attached by {field!r}; leave vector_field out, or "
                "detach it"
            )
        model = _models(store).get(field)
        return model and model.embed_query(query)

    @cached_property
    def _collection(self) -> StoreCollection:
        store = self.vectorstore
        dense = (field for field, model in _models(store).items() if isinstance(model, Embeddings))
        field = self.vector_field or next(dense, None)
        return StoreCollection(store.client, store.collection_name, field)


def _models(store: Any) -> dict[str, Any]:
    """By vector field. A field that Milvus fills, as by BM25, has none."""
    models = store._as_list(store.embedding_func)
    return dict(zip(store._vector_fields_from_embedding, models, strict=True))


def _copied(store: Any) -> Any:
    """A search adds BM25's field to the store's list again, and the next gets too many weights."""
    store = copy(store)
    store._vector_field = store._from_list(list(dict.fromkeys(store.vector_fields)))
    return store


def _remembering(models: Any) -> Any:
    """So that a query is embedded once."""
    if isinstance(models, list):
        return list(map(_remembering, models))
    return models and SimpleNamespace(embed_query=cache(models.embed_query))


def _take_offset(options: dict[str, Any]) -> int:
    """It counts in our order, so the store must not see it. pymilvus also takes it in ``param``."""
    param = options.get("param")
    if isinstance(param, dict) and "offset" in param:
        if "offset" in options:
            raise InvalidInputError("offset is given in param too; leave one out")
        options["param"] = dict(param)
        options["offset"] = options["param"].pop("offset")
    return whole_number("offset", options.pop("offset", None) or 0, least=0)


def _with_effort(param: Any, count: int) -> Any:
    """HNSW refuses an ef below the number of hits, and the store's default is 10."""
    if isinstance(param, list):
        return [_with_effort(one, count) for one in param]
    efforts = (param or {}).get("params", {})
    if efforts.get("ef", count) >= count:
        return param
    return param | {"params": efforts | {"ef": count}}
