import asyncio

from llama_index.core import StorageContext, VectorStoreIndex
from llama_index.core.embeddings import BaseEmbedding
from llama_index.core.llms import MockLLM
from llama_index.core.schema import NodeWithScore, TextNode
from llama_index.vector_stores.milvus import MilvusVectorStore

from manifold_milvus.llama_index import ManifoldRerank
from tests.frameworks.conftest import TEXTS, embed


class Rings(BaseEmbedding):
    def _get_text_embedding(self, text):
        return embed(text)

    def _get_query_embedding(self, query):
        return embed(query)

    async def _aget_query_embedding(self, query):
        return embed(query)


def test_it_reorders_a_query_engines_nodes(lite_uri):
    async def scenario():
        store = MilvusVectorStore(lite_uri, dim=3)
        context = StorageContext.from_defaults(vector_store=store)
        nodes = [TextNode(text=text) for text in TEXTS]
        index = VectorStoreIndex(nodes, storage_context=context, embed_model=Rings())
        rerank = ManifoldRerank(vector_store=store, top_n=40, embed_model=Rings())
        found = index.as_retriever(similarity_top_k=120).retrieve("inner 3.2")
        plain = rerank.postprocess_nodes(found[::-1], query_str="inner 3.2")
        assert [node.id_ for node in plain] == [node.id_ for node in found[:40]]
        assert {node.text[:5] for node in plain} == {"inner", "outer"}

        rerank.build_spectral()
        engine = index.as_query_engine(
            MockLLM(), similarity_top_k=120, node_postprocessors=[rerank]
        )
        for answer in (engine.query("inner 3.2"), await engine.aquery("inner 3.2")):
            assert [node.text[:5] for node in answer.source_nodes] == ["inner"] * 40
        stranger = NodeWithScore(node=TextNode(text="from elsewhere"), score=9)
        last = (await rerank.apostprocess_nodes([stranger, *found[:3]], query_str="inner 3.2"))[-1]
        assert (last.text, last.score) == ("from elsewhere", None)

    asyncio.run(scenario())
