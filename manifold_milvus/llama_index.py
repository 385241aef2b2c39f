"""A LlamaIndex postprocessor over its Milvus collection. It needs the extra ``llama-index``."""

# mypy: allow-subclassing-any

from functools import cached_property, partial
from typing import Any

from pydantic import ConfigDict, Field, PositiveInt

from manifold_milvus.client.framework import QUERY_IS_OPTIONAL, StoreCollection
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.extras import needs_extra
from manifold_milvus.reports import SpectralReport
from manifold_milvus.search.request import RankingName

with needs_extra("llama-index"):
    from llama_index.core import Settings
    from llama_index.core.postprocessor.types import BaseNodePostprocessor
    from llama_index.core.schema import NodeWithScore, QueryBundle

__all__ = ["ManifoldRerank"]


class ManifoldRerank(BaseNodePostprocessor):
    """Reorders retrieved nodes spectrally, starting from their order. It needs no build.

    Each node keeps its retriever's score, so a cutoff after this step works as it does without.
    Nodes that are not in the store come last, without a score.

    Parameters
    ----------
    vector_store : llama_index.vector_stores.milvus.MilvusVectorStore
        Its connection and collection are used, and it goes on writing as before.
    top_n : int, optional
        How many nodes to keep. By default, all.
    by : {"spectral", "local", "geodesic", "fsr", "diffusion"}, optional
        By default, "spectral". The last three pass over the given order, and the last two need a
        build.
    embed_model : BaseEmbedding, optional
        For a query that comes without its embedding. Without one, "spectral" and "local" do
        without the query, and the others use the model of ``Settings``.
    """

    model_config = ConfigDict(extra="forbid")

    vector_store: Any = Field(exclude=True)
    top_n: PositiveInt | None = None
    by: RankingName | None = None
    embed_model: Any = Field(default=None, exclude=True)

    @classmethod
    def class_name(cls) -> str:
        return "ManifoldRerank"

    def build_spectral(self, **options: Any) -> SpectralReport:
        """Build a graph of all nodes, for better deep lists. Later clients find it.

        It takes the options of ``ManifoldClient.build_spectral``.
        """
        return self._collection.build_spectral(**options)

    def _postprocess_nodes(
        self, nodes: list[NodeWithScore], query_bundle: QueryBundle | None = None
    ) -> list[NodeWithScore]:
        if not nodes:
            return []
        by_id: dict[Any, NodeWithScore] = {}
        for found in nodes:
            by_id.setdefault(found.node.node_id, found)
        by = self.by or "spectral"
        ids = self._collection.reordered(list(by_id), by, partial(self._embed, query_bundle, by))
        ranked = [by_id.pop(id_) for id_ in ids]
        strangers = [NodeWithScore(node=found.node) for found in by_id.values()]
        return (ranked + strangers)[: self.top_n]

    def _embed(self, query: QueryBundle | None, by: RankingName, field: str) -> Any:
        if field != self.vector_store.embedding_field:  # the collection is attached by another
            return None
        if query is not None and query.embedding is not None:
            return query.embedding
        if by in QUERY_IS_OPTIONAL and (query is None or self.embed_model is None):
            return None
        if query is None:
            raise InvalidInputError(f"by={by!r} needs the query; pass query_str")
        model = self.embed_model or Settings.embed_model
        return model.get_agg_embedding_from_queries(query.embedding_strs)

    @cached_property
    def _collection(self) -> StoreCollection:
        store = self.vector_store
        return StoreCollection(store.client, store.collection_name, store.embedding_field)
