"""Every client scenario runs on Milvus Lite, and on the server at MANIFOLD_MILVUS_TEST_URI."""

import os
import uuid

import numpy as np
import pytest
from hypothesis import settings

from benchmarks import datasets
from manifold_milvus import ManifoldClient

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=15, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def server_uri():
    if not os.environ.get("MANIFOLD_MILVUS_TEST_URI"):
        pytest.skip("MANIFOLD_MILVUS_TEST_URI is not set")
    return os.environ["MANIFOLD_MILVUS_TEST_URI"]


@pytest.fixture
def lite_uri(tmp_path):
    return str(tmp_path / "test.db")


@pytest.fixture(params=["lite", "server"])
def uri(request):
    return request.getfixturevalue(f"{request.param}_uri")


@pytest.fixture
def name(uri):
    """A collection name. Collections that start with it are dropped afterwards, and no others."""
    prefix = f"test_{uuid.uuid4().hex[:12]}"
    yield prefix
    if not uri.endswith(".db"):
        with ManifoldClient(uri) as client:
            ours = client.list_collections()
            for found in client.milvus.list_collections():
                if found.startswith(prefix):
                    for alias in client.milvus.list_aliases(found)["aliases"]:
                        client.milvus.drop_alias(alias)
                    (client if found in ours else client.milvus).drop_collection(found)


@pytest.fixture
def client(uri):
    with ManifoldClient(uri) as opened:
        yield opened


@pytest.fixture
def lite(lite_uri):
    with ManifoldClient(lite_uri) as opened:
        yield opened


@pytest.fixture(scope="session")
def data():
    if not os.environ.get("MANIFOLD_MILVUS_DATA"):
        pytest.skip("MANIFOLD_MILVUS_DATA is not set")
    return datasets


@pytest.fixture
def rng():
    return np.random.default_rng(0)
