import asyncio
from collections.abc import Callable

import numpy as np
import pytest
from llama_index.core import StorageContext, VectorStoreIndex
from llama_index.core.embeddings import BaseEmbedding
from llama_index.core.llms import MockLLM
from llama_index.core.schema import NodeWithScore, QueryBundle, TextNode
from llama_index.vector_stores.milvus import MilvusVectorStore

from manifold_milvus import CollectionError, InvalidInputError
from manifold_milvus.llama_index import ManifoldRerank
from tests.frameworks.conftest import TEXTS, embed, lose_the_build, only_reading
from tests.spectral.test_without_a_build import LENGTHS, QUERIES, VECTORS, by_angle, reranked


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


def topics(uri, vectors=VECTORS):
    """A store and its index, where "d7" stands for a document and "q7" for a query."""
    by_letter, asked = {"d": vectors, "q": QUERIES}, []

    def embed(text):
        asked.append(text)
        return by_letter[text[0]][int(text[1:])].tolist()

    store = MilvusVectorStore(uri, dim=16)
    index = ingest(store, [f"d{n}" for n in range(600)], Model(embed=embed))
    asked.clear()
    return store, index, asked


def rows(nodes):
    return [int(node.text[1:]) for node in nodes]


@pytest.mark.parametrize("lengths", [1, LENGTHS], ids=["unit", "any"])
def test_it_reranks_at_once_embeds_once_and_stores_nothing(lite_uri, lengths):
    async def scenario():
        store, index, asked = topics(lite_uri, VECTORS * lengths)
        rerank = ManifoldRerank(vector_store=store, top_n=10)
        engine = index.as_query_engine(MockLLM(), similarity_top_k=64, node_postprocessors=[rerank])
        with only_reading():
            answers = engine.query("q0"), await engine.aquery("q0")
        assert asked == ["q0", "q0"]
        plain = np.argsort(-(VECTORS * lengths) @ QUERIES[0])
        assert rows(answers[0].source_nodes) == reranked(plain, VECTORS)[:10]
        assert rows(answers[1].source_nodes) != plain[:10].tolist()

    asyncio.run(scenario())


@pytest.mark.parametrize("query", ["embedded", "text", "text and model", "of another model"])
def test_a_hit_that_only_a_keyword_explains_keeps_its_place(lite_uri, query):
    async def scenario():
        store, index, asked = topics(lite_uri)
        found = index.as_retriever(similarity_top_k=600).retrieve("q0")
        hybrid = [*found[:2], found[-1], *found[2:63]]
        embedding = {"embedded": QUERIES[0].tolist(), "of another model": [1.0, 2.0]}.get(query)
        model = index._embed_model if query == "text and model" else None
        asked.clear()
        rerank = ManifoldRerank(vector_store=store, embed_model=model)
        ranked = rerank.postprocess_nodes(hybrid, QueryBundle("q0", embedding=embedding))
        assert found[-1] in ranked[:3]
        assert ranked != hybrid
        assert asked == (["q0"] if model else [])

    asyncio.run(scenario())


def test_it_answers_without_its_build_and_without_its_collection(lite_uri, monkeypatch, tmp_path):
    async def scenario():
        store, index, _ = topics(lite_uri)
        found = index.as_retriever(similarity_top_k=64).retrieve("q0")
        query = QueryBundle("q0", embedding=QUERIES[0].tolist())
        with pytest.raises(CollectionError, match="no spectral build"):
            ManifoldRerank(vector_store=store, by="fsr").postprocess_nodes(found, query)
        with pytest.raises(InvalidInputError, match="needs the query"):
            ManifoldRerank(vector_store=store, by="geodesic").postprocess_nodes(found)

        build = ManifoldRerank(vector_store=store).build_spectral
        lose_the_build(store.client, build, monkeypatch, tmp_path)
        rerank = ManifoldRerank(vector_store=store, top_n=10)
        expected = reranked(by_angle(QUERIES[0]), VECTORS)[:10]
        assert rows(rerank.postprocess_nodes(found, query)) == expected
        store.client.drop_collection(store.collection_name)
        assert rerank.postprocess_nodes(found, query) == found[:10]

    asyncio.run(scenario())


def test_it_reorders_a_query_engines_nodes(lite_uri):
    async def scenario():
        store = MilvusVectorStore(lite_uri, dim=3)
        index = ingest(store, TEXTS, Model())
        rerank = ManifoldRerank(vector_store=store, top_n=40)
        by_distance = ManifoldRerank(vector_store=store, by="geodesic", embed_model=Model())
        found = index.as_retriever(similarity_top_k=120).retrieve("inner 3.2")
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
        local = ManifoldRerank(vector_store=store, top_n=40, by="local")
        assert rerank.postprocess_nodes(found) == local.postprocess_nodes(found) != found[:40]

    asyncio.run(scenario())


def test_it_follows_an_alias_that_moves(lite_uri):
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
        local = ManifoldRerank(vector_store=second, top_n=40, by="local")
        assert rerank.postprocess_nodes(found[1]) == local.postprocess_nodes(found[1])
        ManifoldRerank(vector_store=second).build_spectral()
        assert {node.text[:5] for node in rerank.postprocess_nodes(found[1])} == {"inner"}

    asyncio.run(scenario())


def test_cranfields_top_ten_improves(lite_uri, cranfield):
    async def scenario():
        store = MilvusVectorStore(lite_uri, dim=384)
        index = ingest(store, cranfield.texts, Model(embed=cranfield.embed))
        retrieve = index.as_retriever(similarity_top_k=64).retrieve
        rerank = ManifoldRerank(vector_store=store, top_n=10)

        def texts(question):
            return [node.text for node in rerank.postprocess_nodes(retrieve(question))]

        plain = cranfield.ndcg(lambda question: [node.text for node in retrieve(question)[:10]])
        assert cranfield.ndcg(texts) > plain + 2

    asyncio.run(scenario())
