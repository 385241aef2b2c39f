"""A build's files hold no descriptors, and are unmapped once the build is out of service."""

from pathlib import Path

import numpy as np
import pytest

from manifold_milvus import CollectionError, Euclidean, ManifoldClient

pytestmark = pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="it needs Linux")

POINTS = np.random.default_rng(0).normal(size=(60, 3))


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "builds"


@pytest.fixture
def reader(uri, cache, monkeypatch):
    """The only client whose builds lie in ``cache``."""
    with monkeypatch.context() as patch:
        patch.setenv("MANIFOLD_MILVUS_CACHE", str(cache))
        opened = ManifoldClient(uri)
    with opened:
        yield opened


def mapped_builds(cache):
    lines = Path("/proc/self/maps").read_text().splitlines()
    return {Path(line.split()[5]).parent for line in lines if str(cache) in line}


def build(client, name, *, attached=False):
    if attached:
        client.milvus.create_collection(name, dimension=3, metric_type="L2")
        client.milvus.insert(name, [{"id": n, "vector": p} for n, p in enumerate(POINTS.tolist())])
        client.attach(name)
    else:
        client.create_collection(name, Euclidean(n=3))
        client.insert(name, POINTS)
    client.build_spectral(name, rank=4)


def use(client, name):
    client.search(name, POINTS[0], rerank="spectral", consistency_level="Strong")


def test_a_loaded_build_holds_no_descriptor(reader, name, cache):
    build(reader, name)
    use(reader, name)
    assert len(mapped_builds(cache)) == 1
    assert not [fd for fd in Path("/proc/self/fd").iterdir() if cache in fd.resolve().parents]


@pytest.mark.parametrize("attached", [False, True])
@pytest.mark.parametrize("by_another", [False, True])
def test_a_build_goes_with_its_collection(client, reader, name, cache, attached, by_another):
    owner = client if by_another else reader
    build(owner, name, attached=attached)
    owner.milvus.create_alias(name, f"{name}_alias")
    use(reader, f"{name}_alias")
    assert len(mapped_builds(cache)) == 1
    (owner.detach if attached else owner.drop_collection)(name)
    if by_another and attached:  # the collection is still there, without its build
        use(reader, f"{name}_alias")
    elif by_another:
        with pytest.raises(CollectionError):
            use(reader, f"{name}_alias")
    assert not mapped_builds(cache)


def test_a_build_that_another_client_replaces_goes_at_any_call(client, reader, name, cache):
    build(client, name)
    use(reader, name)
    client.build_spectral(name, rank=5)
    reader.count(name, consistency_level="Strong")
    assert not mapped_builds(cache)


def test_builds_of_names_that_are_never_used_again_do_not_gather(client, reader, name, cache):
    build(client, name)
    use(reader, name)
    for job in range(3):
        build(client, f"{name}_{job}")
        use(reader, f"{name}_{job}")
        assert len(mapped_builds(cache)) == 2
        client.drop_collection(f"{name}_{job}")


def test_a_role_that_may_not_list_collections_still_uses_several_builds(simulated):
    server, owner = simulated("2.6.12")
    for name in ("a", "b"):
        build(owner, name)
    expected = [owner.search(name, POINTS[0], rerank="spectral") for name in "aba"]
    server.denied = {"ShowCollections"}
    with ManifoldClient(server.uri) as reader:
        assert [reader.search(name, POINTS[0], rerank="spectral") for name in "aba"] == expected
