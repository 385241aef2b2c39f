import asyncio
from collections.abc import Callable

from llama_index.core import StorageContext, VectorStoreIndex
from llama_index.core.embeddings import BaseEmbedding
from llama_index.core.llms import MockLLM
from llama_index.core.schema import NodeWithScore, TextNode
from llama_index.vector_stores.milvus import MilvusVectorStore

from manifold_milvus.llama_index import ManifoldRerank
from tests.frameworks.conftest import TEXTS, embed


class Model(BaseEmbedding):
    embed: Callable = embed

    def _get_text_embedding(self, text):
        return self.embed(text)

    def _get_query_embedding(self, query):
        return self.embed(query)

    async def _aget_query_embedding(self, query):
        return self.embed(query)


def ingest(store, texts, model):
    context = StorageContext.from_defaults(vector_store=store)
    nodes = [TextNode(text=text) for text in texts]
    return VectorStoreIndex(nodes, storage_context=context, embed_model=model)


def test_it_reorders_a_query_engines_nodes(lite_uri):
    async def scenario():
        store = MilvusVectorStore(lite_uri, dim=3)
        index = ingest(store, TEXTS, Model())
        rerank = ManifoldRerank(vector_store=store, top_n=40)
        by_distance = ManifoldRerank(vector_store=store, by="geodesic", embed_model=Model())
        found = index.as_retriever(similarity_top_k=120).retrieve("inner 3.2")
        assert rerank.postprocess_nodes(found[::-1]) == found[::-1][:40]
        plain = by_distance.postprocess_nodes(found[::-1], query_str="inner 3.2")[:40]
        assert plain == found[:40]
        assert {node.text[:5] for node in plain} == {"inner", "outer"}

        rerank.build_spectral()
        engine = index.as_query_engine(
            MockLLM(), similarity_top_k=120, node_postprocessors=[rerank]
        )
        for answer in (engine.query("inner 3.2"), await engine.aquery("inner 3.2")):
            assert [node.text[:5] for node in answer.source_nodes] == ["inner"] * 40
        scores = {node.id_: node.score for node in found}
        assert all(node.score == scores[node.id_] for node in rerank.postprocess_nodes(found))
        assert rerank.postprocess_nodes(found[::-1])[0] == found[-1]
        stranger = NodeWithScore(node=TextNode(text="from elsewhere"), score=9)
        last = (await rerank.apostprocess_nodes([stranger, *found[:3]], query_str="inner 3.2"))[-1]
        assert (last.text, last.score) == ("from elsewhere", None)

        again = ingest(MilvusVectorStore(lite_uri, dim=3, overwrite=True), TEXTS, Model())
        found = again.as_retriever(similarity_top_k=120).retrieve("inner 3.2")
        assert rerank.postprocess_nodes(found) == found[:40]

    asyncio.run(scenario())


def test_it_follows_an_alias_that_moves(lite_uri, caplog):
    async def scenario():
        first, second = (MilvusVectorStore(lite_uri, collection_name=n, dim=3) for n in "ab")
        found = [
            ingest(store, TEXTS, Model()).as_retriever(similarity_top_k=120).retrieve("inner 3.2")
            for store in (first, second)
        ]
        first.client.create_alias("a", "served")
        served = first.model_copy(update={"collection_name": "served"})
        rerank = ManifoldRerank(vector_store=served, top_n=40)
        rerank.build_spectral()
        assert {node.text[:5] for node in rerank.postprocess_nodes(found[0])} == {"inner"}

        first.client.alter_alias("b", "served")
        for _ in range(2):
            assert rerank.postprocess_nodes(found[1]) == found[1][:40]
        assert caplog.text.count("until build_spectral") == 1
        ManifoldRerank(vector_store=second).build_spectral()
        assert {node.text[:5] for node in rerank.postprocess_nodes(found[1])} == {"inner"}

    asyncio.run(scenario())


def test_cranfields_top_ten_improves(lite_uri, cranfield):
    async def scenario():
        store = MilvusVectorStore(lite_uri, dim=384)
        index = ingest(store, cranfield.texts, Model(embed=cranfield.embed))
        retrieve = index.as_retriever(similarity_top_k=30).retrieve
        rerank = ManifoldRerank(vector_store=store, top_n=10)

        def texts(question):
            return [node.text for node in rerank.postprocess_nodes(retrieve(question))]

        plain = cranfield.ndcg(texts)
        rerank.build_spectral()
        assert cranfield.ndcg(texts) > plain + 2

    asyncio.run(scenario())
