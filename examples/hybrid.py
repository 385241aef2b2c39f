"""Rerank a hybrid search of BM25 and dense vectors in Milvus, over SciPy's documentation.

A question is one function's summary. Its answers are the other functions that SciPy's authors list
under "See Also". The dense vectors are latent semantic ones, so that no model is downloaded.
"""

import inspect
import re
import tempfile
from contextlib import closing

import numpy as np
from pymilvus import AnnSearchRequest, DataType, Function, FunctionType, MilvusClient, RRFRanker
from scipy import linalg, ndimage, optimize, signal, special
from sklearn.decomposition import TruncatedSVD
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.metrics import ndcg_score
from sklearn.pipeline import make_pipeline

from manifold_milvus import ManifoldClient

DIM, DEPTH = 128, 50
SEE_ALSO = re.compile(r"See Also\n-+\n(.*?)(?=\n\w+\n-{3,}|\Z)", re.DOTALL)


def documentation():
    """Each function's text, without its "See Also" and what follows, and the rows listed there."""
    texts, links = [], []
    for module in (linalg, ndimage, optimize, signal, special):
        docs = {name: inspect.getdoc(getattr(module, name)) for name in module.__all__}
        docs = {name: text for name, text in docs.items() if text and SEE_ALSO.search(text)}
        rows = {name: len(texts) + number for number, name in enumerate(docs)}
        for name, text in docs.items():
            section = SEE_ALSO.search(text)
            named = set(re.findall(r"\w+", re.sub(r" : .*", "", section[1]))) - {name}
            texts.append(text[: section.start()][:4000])
            links.append([rows[other] for other in named if other in rows])
    return texts, links


def summary(text):
    """The first paragraph that is no signature."""
    return next(part for part in text.split("\n\n") if not re.match(r"\w+\(", part))


def create(milvus, texts, vectors):
    schema = milvus.create_schema()
    schema.add_field("id", DataType.INT64, is_primary=True)
    schema.add_field("text", DataType.VARCHAR, max_length=16_000, enable_analyzer=True)
    schema.add_field("words", DataType.SPARSE_FLOAT_VECTOR)
    schema.add_field("dense", DataType.FLOAT_VECTOR, dim=DIM)
    schema.add_function(Function("bm25", FunctionType.BM25, ["text"], ["words"]))
    indexes = milvus.prepare_index_params()
    indexes.add_index("words", "SPARSE_INVERTED_INDEX", metric_type="BM25")
    indexes.add_index("dense", "FLAT", metric_type="COSINE")
    milvus.create_collection("docs", schema=schema, index_params=indexes)
    rows = [{"id": n, "text": texts[n], "dense": vectors[n].tolist()} for n in range(len(texts))]
    milvus.insert("docs", rows)


def hybrid_search(milvus, question, vector, own_row):
    others = f"id != {own_row}"
    requests = [
        AnnSearchRequest([question], "words", {"metric_type": "BM25"}, DEPTH, others),
        AnnSearchRequest([vector.tolist()], "dense", {"metric_type": "COSINE"}, DEPTH, others),
    ]
    return milvus.hybrid_search("docs", requests, RRFRanker(), limit=DEPTH)[0]


def ndcg_at_10(rankings, answers, count):
    truth, scores = np.zeros((2, len(rankings), count))
    for query, (hits, rows) in enumerate(zip(rankings, answers, strict=True)):
        truth[query, rows] = 1
        scores[query, [hit["id"] for hit in hits]] = np.arange(len(hits), 0, -1)
    return 100 * ndcg_score(truth, scores, k=10)


def main():
    texts, links = documentation()
    model = make_pipeline(TfidfVectorizer(sublinear_tf=True), TruncatedSVD(DIM, random_state=0))
    vectors = model.fit_transform(texts)
    asked = [row for row in range(0, len(texts), 3) if links[row]]
    questions, answers = [summary(texts[row]) for row in asked], [links[row] for row in asked]

    with tempfile.TemporaryDirectory() as folder, closing(MilvusClient(f"{folder}/h.db")) as milvus:
        create(milvus, texts, vectors)
        embedded = model.transform(questions)
        queries = zip(questions, embedded, asked, strict=True)
        hybrid = [hybrid_search(milvus, *query) for query in queries]

        with ManifoldClient(milvus) as client:
            reranked = client.rerank("docs", embedded, hybrid, by="spectral")

    print(f"nDCG@10 for {len(asked)} questions among {len(texts)} documents:")
    print(f"  hybrid search: {ndcg_at_10(hybrid, answers, len(texts)):.1f}")
    print(f"       reranked: {ndcg_at_10(reranked, answers, len(texts)):.1f}")


if __name__ == "__main__":
    main()
