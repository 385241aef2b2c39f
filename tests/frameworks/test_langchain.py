import asyncio
import time

import numpy as np
import pytest
from langchain_core.embeddings import Embeddings
from langchain_milvus import BM25BuiltInFunction, Milvus
from langchain_tests.integration_tests import RetrieversIntegrationTests

from manifold_milvus import CollectionError, InvalidInputError, ManifoldClient
from manifold_milvus.langchain import ManifoldRetriever
from tests.frameworks.conftest import TEXTS, embed, lose_the_build, only_reading
from tests.spectral.test_without_a_build import LENGTHS, QUERIES, VECTORS, by_angle, reranked

HNSW = {"index_type": "HNSW", "metric_type": "L2", "params": {"M": 8, "efConstruction": 64}}


class Model(Embeddings):
    def __init__(self, embed=embed):
        self.embed, self.asked = embed, []

    def embed_documents(self, texts):
        return list(map(self.embed, texts))

    def embed_query(self, text):
        self.asked.append(text)
        return self.embed(text)


@pytest.fixture
def store(uri, name):
    index = {"index_type": "FLAT", "metric_type": "L2"}
    found = Milvus(Model(), name, connection_args={"uri": uri}, index_params=index)
    assert ManifoldRetriever(vectorstore=found).invoke("inner 0") == []
    found.add_texts(TEXTS, [{"odd": n % 2} for n in range(200)], ids=[f"d{n}" for n in range(200)])
    return found


def topics_model(vectors=VECTORS):
    """The text "d7" stands for a document and "q7" for a query, whatever words follow."""
    by_letter = {"d": vectors, "q": QUERIES}
    return Model(lambda text: by_letter[text[0]][int(text.split()[0][1:])].tolist())


def topics_store(uri, name, model=None, **options):
    options.setdefault("index_params", {"index_type": "FLAT", "metric_type": "L2"})
    store = Milvus(model or topics_model(), name, connection_args={"uri": uri}, **options)
    store.add_texts([f"d{n} part{n}" for n in range(600)], ids=list(map(str, range(600))))
    return store


def hybrid_store(uri, model=None):
    return topics_store(
        uri,
        "hybrid",
        model,
        builtin_function=BM25BuiltInFunction(),
        vector_field=["dense", "sparse"],
        index_params=[
            {"index_type": "FLAT", "metric_type": "L2"},
            {"index_type": "SPARSE_INVERTED_INDEX", "metric_type": "BM25"},
        ],
        # Lite refuses the store's default for a sparse index.
        search_params=[{"metric_type": "L2", "params": {}}, {"metric_type": "BM25", "params": {}}],
    )


def rows(documents):
    return [int(document.metadata["pk"]) for document in documents]


def rings(documents):
    return {document.page_content[:5] for document in documents}


class TestStandard(RetrieversIntegrationTests):
    retriever_constructor, retriever_query_example = ManifoldRetriever, "inner 3"

    @pytest.fixture(autouse=True)
    def keep(self, store):
        self.store = store

    @property
    def retriever_constructor_params(self):
        return {"vectorstore": self.store}


@pytest.mark.parametrize("metric", ["L2", "IP"])
def test_it_reranks_at_once_embeds_once_and_stores_nothing(uri, name, metric):
    vectors = (VECTORS * LENGTHS).astype("f4").astype(float)
    index = {"index_type": "FLAT", "metric_type": metric}
    store = topics_store(uri, name, topics_model(vectors), index_params=index)
    client = ManifoldClient(store.client)
    retriever = ManifoldRetriever(vectorstore=store, k=10)
    for n in range(len(QUERIES)):
        plain = np.array(rows(store.similarity_search(f"q{n}", 64)))
        store.embeddings.asked.clear()
        with only_reading():
            found = rows(retriever.invoke(f"q{n}"))
        assert store.embeddings.asked == [f"q{n}"]
        expected = client.rerank(name, QUERIES[n], plain.astype(str), "local", limit=10)
        assert found == expected.ids[0].astype(int).tolist() != plain[:10].tolist()
        if metric == "L2":
            assert found == reranked(plain, vectors)[:10]


@pytest.mark.parametrize("is_built", [False, True])
@pytest.mark.parametrize("kind", ["graph", "hybrid"])
def test_pages_neither_overlap_nor_skip(uri, name, kind, is_built):
    if kind == "hybrid" and not uri.endswith(".db"):
        pytest.skip("Milvus 2.3 has no BM25")
    store = hybrid_store(uri) if kind == "hybrid" else topics_store(uri, name, index_params=HNSW)
    store.client.flush(store.collection_name)
    retriever = ManifoldRetriever(vectorstore=store)
    if is_built:
        retriever.build_spectral()
    for query in ("q0 part7", "q1 part8"):
        whole = rows(retriever.invoke(query, k=700))
        assert len(whole) == len(set(whole)) > 590
        pages = [retriever.invoke(query, k=10, offset=n) for n in range(0, 90, 10)]
        assert [row for page in pages for row in rows(page)] == whole[:90]
        second = ManifoldRetriever(vectorstore=store, k=10, search_kwargs={"offset": 10})
        assert rows(second.invoke(query)) == whole[10:20]
        if kind == "graph":
            param = store.search_params | {"offset": 10}
            assert rows(retriever.invoke(query, param=param)) == whole[10:14]
    for bad in ({"offset": -1}, {"offset": 16_384}):
        with pytest.raises(InvalidInputError, match="offset"):
            retriever.invoke("q0", **bad)


def test_a_lost_build_fails_only_the_rankings_that_need_it(lite_uri, monkeypatch, tmp_path):
    store = topics_store(lite_uri, "c")
    with pytest.raises(CollectionError, match="no spectral build"):
        ManifoldRetriever(vectorstore=store, rerank="fsr").invoke("q0")
    build = ManifoldRetriever(vectorstore=store).build_spectral
    lose_the_build(store.client, build, monkeypatch, tmp_path)
    found = ManifoldRetriever(vectorstore=store, k=10).invoke("q0")
    assert rows(found) == reranked(by_angle(QUERIES[0]), VECTORS)[:10]


def test_a_store_without_a_collection_finds_nothing(uri, name):
    store = Milvus(Model(), name, connection_args={"uri": uri})
    for options in ({}, {"filter": "odd == 1"}, {"rerank": "geodesic"}):
        assert ManifoldRetriever(vectorstore=store, **options).invoke("inner 0") == []
    assert not store.client.has_collection(name)


def test_of_several_dense_vectors_the_named_or_attached_or_first_one_counts(lite_uri):
    models = [topics_model(), topics_model(VECTORS[::-1])]
    index = [{"index_type": "FLAT", "metric_type": "L2"}] * 2
    store = topics_store(lite_uri, "c", models, vector_field=["a", "b"], index_params=index)

    def nearest(**options):
        return rows(ManifoldRetriever(vectorstore=store, rerank="geodesic", **options).invoke("q0"))

    by_a = by_angle(QUERIES[0])[:4]
    assert nearest() == by_a.tolist()
    assert nearest(vector_field="b") == (599 - by_a).tolist()
    ManifoldClient(store.client).attach("c", vector_field="b")
    assert nearest() == (599 - by_a).tolist()
    with pytest.raises(InvalidInputError, match="attached by 'b'"):
        nearest(vector_field="a")


def test_with_a_build_it_follows_the_ring(store):
    retriever = ManifoldRetriever(vectorstore=store, k=40)
    assert rings(store.similarity_search("inner 3.2", 40)) == {"inner", "outer"}
    retriever.build_spectral()
    store.delete(["d4"])
    store.add_texts(["inner 3.3"], [{"odd": 0}], ids=["late"])
    ranked = asyncio.run(retriever.ainvoke("inner 3.2"))
    assert rings(ranked) == {"inner"}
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
    options = {"auto_id": True, "index_params": HNSW, "metadata_field": metadata_field}
    store = Milvus(Model(), name, connection_args={"uri": uri}, **options)
    store.add_texts(TEXTS, [{"point": text[:5]} for text in TEXTS])
    store.client.flush(name)
    threshold = {"search_type": "similarity_score_threshold"}
    threshold["search_kwargs"] = {"score_threshold": 0.998}
    retriever = ManifoldRetriever(vectorstore=store, k=9, **threshold)
    expected = store.as_retriever(**threshold).invoke("inner 3.2", k=9)
    assert len(expected) == 3
    assert sorted(retriever.invoke("inner 3.2"), key=str) == sorted(expected, key=str)

    expr = 'all["point"] == "outer"' if metadata_field else 'point == "outer"'
    found = ManifoldRetriever(vectorstore=store).invoke("inner 3.2", expr=expr)
    assert [document.metadata["point"] for document in found] == ["outer"] * 4


@pytest.mark.parametrize("is_built", [False, True])
@pytest.mark.parametrize("options", [{}, {"ranker_type": "rrf"}, {"fetch_k": 64}], ids=str)
def test_a_hit_that_only_bm25_finds_keeps_its_place(lite_uri, options, is_built):
    store = hybrid_store(lite_uri)
    retriever = ManifoldRetriever(vectorstore=store, k=10, search_kwargs=options)
    if is_built:
        retriever.build_spectral()
    for n, query in enumerate(QUERIES):
        farthest = by_angle(query)[-1]
        question = f"q{n} part{farthest}"
        store._vector_field = ["dense", "sparse"]  # each of the store's own searches adds to it
        place = rows(store.similarity_search(question, 10, **options)).index(farthest)
        store.embeddings.asked.clear()
        assert farthest in rows(retriever.invoke(question))[: place + 1]
        assert store.embeddings.asked == [question]


def test_a_query_without_a_direction_is_answered(lite_uri):
    """As a model gives it that knows none of the words."""
    index = {"index_type": "FLAT", "metric_type": "IP"}
    store = topics_store(lite_uri, "c", index_params=index)
    store.embeddings.embed = lambda text: [0.0] * 16
    assert len(ManifoldRetriever(vectorstore=store).invoke("unknown")) == 4


def test_it_outlasts_a_new_ingest(uri, name):
    retriever = ManifoldRetriever(vectorstore=topics_store(uri, name), k=10, filter='pk != ""')
    local = reranked(by_angle(QUERIES[0]), VECTORS)[:10]
    retriever.build_spectral()
    assert rows(retriever.invoke("q0")) != local
    topics_store(uri, name, drop_old=True)
    time.sleep(0.5)  # a server's description is trusted for a moment
    assert rows(retriever.invoke("q0")) == local


def test_it_follows_an_alias_that_moves(uri, name):
    # pymilvus does not wait for its own writes when it reads through an alias.
    alias, first = f"{name}_alias", topics_store(uri, name, consistency_level="Strong")
    first.client.create_alias(name, alias)
    served = Milvus(topics_model(), alias, connection_args={"uri": uri})
    retriever = ManifoldRetriever(vectorstore=served, k=10)
    retriever.build_spectral()
    built = rows(retriever.invoke("q0"))

    newer = topics_store(uri, f"{name}_2", consistency_level="Strong")
    first.client.alter_alias(f"{name}_2", alias)
    assert rows(retriever.invoke("q0")) == reranked(by_angle(QUERIES[0]), VECTORS)[:10] != built
    ManifoldRetriever(vectorstore=newer).build_spectral()
    assert rows(retriever.invoke("q0")) == built


def test_cranfields_top_ten_improves(lite_uri, cranfield):
    index = {"index_type": "FLAT", "metric_type": "L2"}
    options = {"connection_args": {"uri": lite_uri}, "auto_id": True, "index_params": index}
    store = Milvus(Model(cranfield.embed), **options)
    store.add_texts(cranfield.texts)
    retriever = ManifoldRetriever(vectorstore=store, k=10)
    plain, ours = (
        cranfield.ndcg(lambda text, one=one: [found.page_content for found in one.invoke(text)])
        for one in (store.as_retriever(search_kwargs={"k": 10}), retriever)
    )
    assert ours > plain + 2
