"""The adapters beside their stores' own retrievers, for ten of Cranfield's passages.

It times whichever frameworks are installed. Questions are embedded beforehand.
"""

import argparse
import asyncio
import tempfile
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np

from benchmarks import datasets, harness
from benchmarks.harness import print_table, timed
from manifold_milvus import ManifoldClient


def through_langchain(uri, name, vectors):
    from langchain_milvus import Milvus

    from manifold_milvus.langchain import ManifoldRetriever

    model = SimpleNamespace(
        embed_query=vectors.get, embed_documents=lambda texts: list(map(vectors.get, texts))
    )
    store = Milvus(model, name, connection_args={"uri": uri}, auto_id=True)
    store.add_texts([text for text in vectors if text.startswith("passage")])
    ours = ManifoldRetriever(vectorstore=store, k=10)
    ours.build_spectral()
    return store.client, ours.invoke, store.as_retriever(search_kwargs={"k": 10}).invoke


def through_llama_index(uri, name, vectors):
    from llama_index.core import MockEmbedding, QueryBundle, VectorStoreIndex
    from llama_index.core.schema import TextNode
    from llama_index.vector_stores.milvus import MilvusVectorStore

    from manifold_milvus.llama_index import ManifoldRerank

    store = MilvusVectorStore(uri, collection_name=name, dim=384)
    passages = [text for text in vectors if text.startswith("passage")]
    store.add([TextNode(text=text, embedding=vectors[text]) for text in passages])
    index = VectorStoreIndex.from_vector_store(store, MockEmbedding(embed_dim=384))
    rerank = ManifoldRerank(vector_store=store, top_n=10)
    rerank.build_spectral()

    def retriever(count):
        retrieve = index.as_retriever(similarity_top_k=count).retrieve
        return lambda text: retrieve(QueryBundle(text, embedding=vectors[text]))

    deep = retriever(30)
    return store.client, lambda text: rerank.postprocess_nodes(deep(text)), retriever(10)


FRAMEWORKS = {"langchain_milvus": through_langchain, "llama_index": through_llama_index}


async def line(framework, engine):
    """LlamaIndex's store needs a running event loop."""
    vectors, name = {}, harness.scratch_name()
    for kind, rows in zip(["passage", "question"], datasets.questions("cranfield"), strict=False):
        vectors |= {f"{kind} {n}": (v / np.linalg.norm(v)).tolist() for n, v in enumerate(rows)}
    with tempfile.TemporaryDirectory() as folder:
        uri = f"{folder}/store.db" if engine == "Lite" else harness.server_uri()
        milvus, ours, theirs = FRAMEWORKS[framework](uri, name, vectors)
        questions = [text for text in vectors if text.startswith("question")]
        times = [[timed(ours, text)[0], timed(theirs, text)[0]] for text in questions]
        with ManifoldClient(milvus) as client:
            client.detach(name)
        milvus.drop_collection(name)
    own, peer = np.median(times, axis=0)
    return framework, engine, f"{1e3 * own:.3g} ms, {own / peer:.2g}"


if __name__ == "__main__":
    options = harness.add_engine_options(argparse.ArgumentParser(description=__doc__)).parse_args()
    lines = [
        asyncio.run(line(framework, engine))
        for framework in filter(find_spec, FRAMEWORKS)
        for engine in harness.engine_names(options)
    ]
    print_table(["Framework", "Engine", "Our time, and over the store's"], lines)
