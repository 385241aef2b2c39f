"""Every client scenario runs on Milvus Lite, and on the server at MANIFOLD_MILVUS_TEST_URI."""

import os
import uuid
from contextlib import ExitStack, suppress

import numpy as np
import pytest
from hypothesis import settings

from benchmarks import datasets
from manifold_milvus import CollectionError, ManifoldClient, SpecError
from tests import proxy

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=15, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="run the long sweeps, for hours")


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MANIFOLD_MILVUS_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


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
            engine = client.catalog.engine
            for found in engine.list_collections():
                if found.startswith(prefix):
                    with suppress(CollectionError):
                        client.detach(found)
                    with suppress(SpecError):
                        client.drop_collection(found)
                    engine.drop(found)


@pytest.fixture
def client(uri):
    with ManifoldClient(uri) as opened:
        yield opened


@pytest.fixture
def lite(lite_uri):
    with ManifoldClient(lite_uri) as opened:
        yield opened


@pytest.fixture
def simulated(tmp_path):
    """Starts a simulated server of some version, and gives it with a client."""
    with ExitStack() as stack:

        def start(version, **limits):
            server = stack.enter_context(proxy.pretending(tmp_path / "served", version, **limits))
            return server, stack.enter_context(ManifoldClient(server.uri))

        yield start


@pytest.fixture(scope="session")
def data():
    if not os.environ.get("MANIFOLD_MILVUS_DATA"):
        pytest.skip("MANIFOLD_MILVUS_DATA is not set")
    return datasets


@pytest.fixture
def rng():
    return np.random.default_rng(0)
