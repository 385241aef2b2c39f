import asyncio
import time

import pytest
from langchain_core.embeddings import Embeddings
from langchain_milvus import BM25BuiltInFunction, Milvus
from langchain_tests.integration_tests import RetrieversIntegrationTests

from manifold_milvus import InvalidInputError
from manifold_milvus.langchain import ManifoldRetriever
from tests.frameworks.conftest import TEXTS, embed


class Model(Embeddings):
    def __init__(self, embed=embed):
        self.embed = embed

    def embed_documents(self, texts):
        return list(map(self.embed, texts))

    def embed_query(self, text):
        return self.embed(text)


@pytest.fixture
def store(uri, name):
    index = {"index_type": "FLAT", "metric_type": "L2"}
    found = Milvus(Model(), name, connection_args={"uri": uri}, index_params=index)
    assert ManifoldRetriever(vectorstore=found).invoke("inner 0") == []
    found.add_texts(TEXTS, [{"odd": n % 2} for n in range(200)], ids=[f"d{n}" for n in range(200)])
    return found


class TestStandard(RetrieversIntegrationTests):
    retriever_constructor, retriever_query_example = ManifoldRetriever, "inner 3"

    @pytest.fixture(autouse=True)
    def keep(self, store):
        self.store = store

    @property
    def retriever_constructor_params(self):
        return {"vectorstore": self.store}


def test_it_gives_the_stores_documents_and_with_a_build_follows_the_ring(store):
    retriever = ManifoldRetriever(vectorstore=store, k=40)
    plain = retriever.invoke("inner 3.2")
    assert plain == store.similarity_search("inner 3.2", 40)
    assert {document.page_content[:5] for document in plain} == {"inner", "outer"}
    retriever.build_spectral()
    store.delete(["d4"])
    store.add_texts(["inner 3.3"], [{"odd": 0}], ids=["late"])
    ranked = asyncio.run(retriever.ainvoke("inner 3.2"))
    assert {document.page_content[:5] for document in ranked} == {"inner"}
    keys = [document.metadata["pk"] for document in ranked]
    assert (keys[0], "d4" in keys) == ("late", False)  # its place in the store's own ranking


def test_a_calls_filter_cannot_widen_the_retrievers(store):
    retriever = ManifoldRetriever(
        vectorstore=store, filter="odd == {odd}", filter_params={"odd": 1}
    )
    found = retriever.invoke("inner 3.2", filter='pk in ["d2", "d7"] or odd == 0')
    assert [document.page_content for document in found] == ["inner 7"]
    for attempt in (
        {"filter": "odd == 0) or (odd == 0"},
        {"expr": "odd == 0) or (odd == 0"},
        {"filter_params": {"odd": 0}},
    ):
        with pytest.raises(InvalidInputError):
            retriever.invoke("inner 3.2", **attempt)


@pytest.mark.parametrize("metadata_field", [None, "all"])
def test_the_stores_options_and_metadata_work(uri, name, metadata_field):
    index = {"index_type": "HNSW", "metric_type": "L2", "params": {"M": 8, "efConstruction": 64}}
    options = {"auto_id": True, "index_params": index, "metadata_field": metadata_field}
    store = Milvus(Model(), name, connection_args={"uri": uri}, **options)
    store.add_texts(TEXTS, [{"point": text[:5]} for text in TEXTS])
    store.client.flush(name)
    threshold = {"search_type": "similarity_score_threshold"}
    threshold["search_kwargs"] = {"score_threshold": 0.998}
    retriever = ManifoldRetriever(vectorstore=store, k=9, **threshold)
    retriever.build_spectral()
    expected = store.as_retriever(**threshold).invoke("inner 3.2", k=9)
    assert len(expected) == 3
    assert sorted(retriever.invoke("inner 3.2"), key=str) == sorted(expected, key=str)

    expr = 'all["point"] == "outer"' if metadata_field else 'point == "outer"'
    found = ManifoldRetriever(vectorstore=store).invoke("inner 3.2", expr=expr)
    assert [document.metadata["point"] for document in found] == ["outer"] * 4


def test_a_hybrid_store_keeps_what_only_bm25_finds(lite_uri):
    store = Milvus(
        Model(lambda text: embed(text.replace("inner zebra", "inner 3.2").removesuffix(" zebra"))),
        connection_args={"uri": lite_uri},
        builtin_function=BM25BuiltInFunction(),
        vector_field=["dense", "sparse"],
        index_params=[
            {"index_type": "FLAT", "metric_type": "L2"},
            {"index_type": "SPARSE_INVERTED_INDEX", "metric_type": "BM25"},
        ],
        # Lite refuses the store's default for a sparse index.
        search_params=[{"metric_type": "L2", "params": {}}, {"metric_type": "BM25", "params": {}}],
        auto_id=True,
    )
    store.add_texts([*TEXTS, "outer 50 zebra"])
    retriever = ManifoldRetriever(vectorstore=store, k=10, search_kwargs={"ranker_type": "rrf"})
    question = "inner zebra"
    assert retriever.invoke(question) == store.similarity_search(question, 10, ranker_type="rrf")
    retriever.build_spectral()
    # It is the farthest of all by its dense vector, and the graph links it to no other hit.
    asked, real = [], store.embeddings.embed
    store.embeddings.embed = lambda text: asked.append(text) or real(text)
    found = retriever.invoke(question, k=30)
    assert asked == [question]
    assert "outer 50 zebra" in [document.page_content for document in found]


def test_it_outlasts_a_new_ingest_and_says_once_that_there_is_no_build(store, uri, name, caplog):
    retriever = ManifoldRetriever(vectorstore=store, k=40, filter="odd >= 0")
    retriever.build_spectral()
    assert retriever.invoke("inner 3.2") != store.similarity_search("inner 3.2", 40)
    caplog.clear()
    again = Milvus(Model(), name, connection_args={"uri": uri}, drop_old=True)
    again.add_texts(TEXTS, [{"odd": 0}] * 200, ids=[f"e{n}" for n in range(200)])
    time.sleep(0.5)  # a server's description is trusted for a moment
    for _ in range(2):
        assert retriever.invoke("inner 3.2") == store.similarity_search("inner 3.2", 40)
    assert caplog.text.count("until build_spectral") == 1
    retriever.build_spectral()
    assert {document.page_content[:5] for document in retriever.invoke("inner 3.2")} == {"inner"}


def test_it_follows_an_alias_that_moves(store, uri, name, caplog):
    alias, index = f"{name}_alias", {"index_type": "FLAT", "metric_type": "L2"}
    store.client.create_alias(name, alias)
    served = Milvus(Model(), alias, connection_args={"uri": uri}, index_params=index)
    retriever = ManifoldRetriever(vectorstore=served, k=40)
    retriever.build_spectral()
    assert {document.page_content[:5] for document in retriever.invoke("inner 3.2")} == {"inner"}

    newer = Milvus(Model(), f"{name}_2", connection_args={"uri": uri}, index_params=index)
    newer.add_texts(TEXTS, [{"odd": 0}] * 200, ids=[f"e{n}" for n in range(200)])
    plain = newer.similarity_search("inner 3.2", 40)
    store.client.alter_alias(f"{name}_2", alias)
    caplog.clear()
    for _ in range(2):
        assert retriever.invoke("inner 3.2") == plain
    assert caplog.text.count("until build_spectral") == 1

    ManifoldRetriever(vectorstore=newer).build_spectral()
    ranked = retriever.invoke("inner 3.2")
    assert {(one.page_content[:5], one.metadata["pk"][0]) for one in ranked} == {("inner", "e")}


def test_cranfields_top_ten_improves(lite_uri, cranfield):
    index = {"index_type": "FLAT", "metric_type": "L2"}
    options = {"connection_args": {"uri": lite_uri}, "auto_id": True, "index_params": index}
    store = Milvus(Model(cranfield.embed), **options)
    store.add_texts(cranfield.texts)
    retriever = ManifoldRetriever(vectorstore=store, k=10)
    retriever.build_spectral()
    plain, ours = (
        cranfield.ndcg(lambda text, one=one: [found.page_content for found in one.invoke(text)])
        for one in (store.as_retriever(search_kwargs={"k": 10}), retriever)
    )
    assert ours > plain + 2
