import asyncio

import pytest
from langchain_core.embeddings import Embeddings
from langchain_milvus import Milvus
from langchain_tests.integration_tests import RetrieversIntegrationTests

from manifold_milvus import InvalidInputError
from manifold_milvus.langchain import ManifoldRetriever
from tests.frameworks.conftest import TEXTS, embed


class Rings(Embeddings):
    def embed_documents(self, texts):
        return list(map(embed, texts))

    def embed_query(self, text):
        return embed(text)


@pytest.fixture
def store(uri, name):
    index = {"index_type": "FLAT", "metric_type": "L2"}
    found = Milvus(Rings(), name, connection_args={"uri": uri}, index_params=index)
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
    retriever = ManifoldRetriever(vectorstore=store, k=60)
    plain = retriever.invoke("inner 3.2")
    assert plain == store.similarity_search("inner 3.2", 60)
    assert {document.page_content[:5] for document in plain} == {"inner", "outer"}
    retriever.build_spectral()
    store.delete(["d4"])
    store.add_texts(["inner 3.3"], [{"odd": 0}], ids=["late"])
    ranked = asyncio.run(retriever.ainvoke("inner 3.2"))
    assert {document.page_content[:5] for document in ranked} == {"inner"}
    keys = [document.metadata["pk"] for document in ranked]
    assert (keys[0], "d4" in keys) == ("late", False)


def test_a_calls_filter_cannot_widen_the_retrievers(store):
    retriever = ManifoldRetriever(
        vectorstore=store, filter="odd == {odd}", filter_params={"odd": 1}
    )
    found = retriever.invoke("inner 3.2", filter='pk in ["d2", "d7"] or odd == 0')
    assert [document.page_content for document in found] == ["inner 7"]
    for attempt in ({"filter": "odd == 0) or (odd == 0"}, {"filter_params": {"odd": 0}}):
        with pytest.raises(InvalidInputError):
            retriever.invoke("inner 3.2", **attempt)
