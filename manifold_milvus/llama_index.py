"""A LlamaIndex postprocessor over its Milvus collection. It needs the extra ``llama-index``."""

# mypy: allow-subclassing-any

import asyncio
from functools import cached_property
from typing import Any

from pydantic import ConfigDict, Field, PositiveInt

from manifold_milvus.client.framework import Ranking, StoreCollection
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.extras import needs_extra
from manifold_milvus.reports import SpectralReport

with needs_extra("llama-index"):
    from llama_index.core import Settings
    from llama_index.core.postprocessor.types import BaseNodePostprocessor
    from llama_index.core.schema import NodeWithScore, QueryBundle

__all__ = ["ManifoldRerank"]


class ManifoldRerank(BaseNodePostprocessor):
    """Reorders retrieved nodes, by spectral score once that is built.

    Nodes that are not in the store come last, without a score.

    Parameters
    ----------
    vector_store : llama_index.vector_stores.milvus.MilvusVectorStore
        Its connection and collection are used, and it goes on writing as before.
    top_n : int, optional
        How many nodes to keep. By default, all.
    by : {"spectral", "geodesic", "fsr", "diffusion"}, optional
        By default "spectral" if there is a build, and otherwise "geodesic".
    embed_model : BaseEmbedding, optional
        For a query that comes without its embedding. By default, that of ``Settings``.

    Raises
    ------
    InvalidInputError
        On use, if there is no query, or the store's metric is no distance between its vectors.
    """

    model_config = ConfigDict(extra="forbid")

    vector_store: Any = Field(exclude=True)
    top_n: PositiveInt | None = None
    by: Ranking | None = None
    embed_model: Any = Field(default=None, exclude=True)

    @classmethod
    def class_name(cls) -> str:
        return "ManifoldRerank"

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

    def _postprocess_nodes(
        self, nodes: list[NodeWithScore], query_bundle: QueryBundle | None = None
    ) -> list[NodeWithScore]:
        if query_bundle is None:
            raise InvalidInputError(
                "ManifoldRerank needs the query; pass query_str or query_bundle"
            )
        if not nodes:
            return []
        vector, collection = query_bundle.embedding, self._collection
        if vector is None:
            model = self.embed_model or Settings.embed_model
            vector = model.get_agg_embedding_from_queries(query_bundle.embedding_strs)
        by_id = {found.node.node_id: found.node for found in nodes}
        (hits,) = collection.client().rerank(
            collection.name, [vector], [list(by_id)], collection.ranking(self.by)
        )
        ranked = [NodeWithScore(node=by_id.pop(hit["id"]), score=hit["score"]) for hit in hits]
        return [*ranked, *(NodeWithScore(node=node) for node in by_id.values())][: self.top_n]

    async def _apostprocess_nodes(
        self, nodes: list[NodeWithScore], query_bundle: QueryBundle | None = None
    ) -> list[NodeWithScore]:
        return await asyncio.to_thread(self._postprocess_nodes, nodes, query_bundle)

    @cached_property
    def _collection(self) -> StoreCollection:
        store = self.vector_store
        return StoreCollection(store.client, store.collection_name, store.embedding_field)
