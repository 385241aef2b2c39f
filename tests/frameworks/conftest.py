"""These run where the frameworks are installed, as by ``.ci/frameworks``."""

from contextlib import contextmanager
from importlib.util import find_spec

import numpy as np
import pytest

from tests import faults

collect_ignore = [
    file
    for file, package in {
        "test_langchain.py": "langchain_milvus",
        "test_llama_index.py": "llama_index",
    }.items()
    if not find_spec(package)
]

TEXTS = [f"{ring} {step}" for ring in ("inner", "outer") for step in range(100)]


def embed(text):
    """Two rings on the unit sphere, of which only spectral ranking follows one all the way."""
    ring, step = text.split()
    angle, height = 2 * np.pi * float(step) / 100, 0.6 * (ring == "outer")
    return (np.array([np.cos(angle), np.sin(angle), height]) / np.hypot(1, height)).tolist()


@contextmanager
def only_reading():
    verbs = set()
    with faults.intercepted(lambda verb, send: verbs.add(verb) or send()):
        yield
    assert verbs <= faults.READS


def lose_the_build(milvus, build, monkeypatch, tmp_path):
    """Build, and leave a later client neither the hidden collection nor a cached copy."""
    before = set(milvus.list_collections())
    build()
    (table,) = set(milvus.list_collections()) - before
    milvus.drop_collection(table)
    monkeypatch.setenv("MANIFOLD_MILVUS_CACHE", str(tmp_path / "empty"))


class Cranfield:
    """The data has no texts, so "d7" stands for a document and "q7" for a question."""

    def __init__(self, data):
        documents, questions, self._relevant, _ = data.questions("cranfield")
        self._vectors = {"d": documents, "q": questions}
        self.texts = [f"d{row}" for row in range(len(documents))]

    def embed(self, text):
        vector = self._vectors[text[0]][int(text[1:])]
        return (vector / np.linalg.norm(vector)).tolist()

    def ndcg(self, retrieve):
        """At ten, in percent, of a function from a question to texts."""
        discounts, values = 1 / np.log2(np.arange(2, 12)), []
        for question, rows in enumerate(self._relevant):
            is_relevant = [int(text[1:]) in rows for text in retrieve(f"q{question}")]
            values.append(discounts @ is_relevant / discounts[: len(rows)].sum())
        return 100 * np.mean(values)


@pytest.fixture
def cranfield(data):
    return Cranfield(data)
