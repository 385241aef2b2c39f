import signal
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from multiprocessing import get_context

import numpy as np
import pytest

from manifold_milvus import (
    SPD,
    DuplicateIdError,
    ManifoldClient,
    admin,
    cli,
)
from tests import oracles, server
from tests.oracles import assert_brute_force

POINTS, QUERIES = np.split(oracles.covariances(304), [300])
DISTANCES = oracles.spd(QUERIES, POINTS)


def kill_after(verb, count, *arguments):
    command = [sys.executable, "-m", "tests.operations.victim", verb, count, *arguments]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert done.returncode == -signal.SIGKILL, done.stderr
    return done.stdout


def fill(uri, name, count=300):
    with ManifoldClient(uri) as client:
        client.create_collection(name, SPD(n=3), sample=POINTS[:2])
        client.insert(name, POINTS[:count], range(count))


def assert_whole(uri, name):
    with ManifoldClient(uri) as client:
        np.testing.assert_array_equal([row["point"] for row in client.query(name)], POINTS)
        assert_brute_force(client.search(name, QUERIES), DISTANCES, 10)
        assert admin.verify(client, name)["ok"]


@pytest.fixture
def file(tmp_path):
    np.save(tmp_path / "points.npy", POINTS)
    return tmp_path / "points.npy"


def test_a_kill_during_insert_loses_no_acknowledged_row(uri, name, file):
    fill(uri, name, count=0)
    acknowledged = list(map(int, kill_after("Insert", 3, "insert", uri, name, file).split()))
    assert acknowledged == list(range(200))
    with ManifoldClient(uri) as client:
        assert len(client.get(name, acknowledged)) == 200
        client.upsert(name, POINTS[200:], range(200, 300))
    assert_whole(uri, name)


@pytest.mark.parametrize(("verb", "count"), [("CreateCollection", 1), ("Insert", 3)])
def test_a_killed_import_is_finished_by_running_it_again(uri, name, file, verb, count):
    arguments = ["import", name, str(file), "--manifold", "spd", "--uri", uri]
    kill_after(verb, count, *arguments)
    assert cli.main(arguments) == 0
    assert_whole(uri, name)


@pytest.mark.parametrize(
    ("verb", "count"),
    [("Insert", 1), ("RenameCollection", 1), ("RenameCollection", 2)],
    ids=["copying", "between the renames", "swapped"],
)
def test_a_killed_reindex_keeps_serving_and_is_finished_by_running_it_again(uri, name, verb, count):
    fill(uri, name)
    kill_after(verb, count, "reindex", name, "--uri", uri)
    assert_whole(uri, name)
    assert cli.main(["reindex", name, "--uri", uri]) == 0
    with ManifoldClient(uri) as client:
        client.upsert(name, POINTS[0], 0)
        if uri.endswith(".db"):
            assert client.milvus.list_collections() == [name]
    assert_whole(uri, name)


def test_a_killed_reindex_can_be_aborted(lite_uri):
    fill(lite_uri, "c")
    kill_after("RenameCollection", 1, "reindex", "c", "--uri", lite_uri)
    assert cli.main(["reindex", "c", "--abort", "--uri", lite_uri]) == 0
    with ManifoldClient(lite_uri) as client:
        assert client.delete("c", 0) == {"delete_count": 1}
        assert client.milvus.list_collections() == ["c"]


def test_a_killed_spectral_build_leaves_the_previous_one_in_service(uri, name):
    fill(uri, name)
    with ManifoldClient(uri) as client:
        client.build_spectral(name, rank=8)
        before = client.search(name, QUERIES, rerank="spectral").ids
    arguments = ["build-spectral", name, "--rank", "16", "--uri", uri]
    kill_after("Insert", 1, *arguments)
    with ManifoldClient(uri) as client:
        np.testing.assert_array_equal(client.search(name, QUERIES, rerank="spectral").ids, before)
        assert admin.verify(client, name)["ok"]
    assert cli.main(arguments) == 0
    with ManifoldClient(uri) as client:
        assert client.describe_collection(name)["spectral"]["rank"] == 16
    assert_whole(uri, name)


def work(uri, name, worker):
    """Insert rows of one's own, race the others for shared ids, and find each batch at once."""
    won = []
    with ManifoldClient(uri) as client:
        for step in range(5):
            ids = 1000 * worker + 150 * step + np.arange(150)
            points = oracles.covariances(150, seed=ids[0])
            client.insert(name, points, ids)
            with suppress(DuplicateIdError):
                own = {"partition_name": f"p{worker}", "metadata": {"by": [worker]}}
                won += client.insert(name, POINTS[worker], 9000 + step, **own)["ids"]
            found = client.search(name, points[::30], limit=1)
            assert found.ids.ravel().tolist() == ids[::30].tolist()
    return won


@pytest.mark.parametrize("workers", ["threads", "processes"])
def test_four_writers_lose_and_double_nothing(uri, name, workers):
    if workers == "processes" and uri.endswith(".db"):
        pytest.skip("one process at a time holds a Lite database")
    fill(uri, name, count=0)
    with ManifoldClient(uri) as client:
        for worker in range(1, 5):
            client.create_partition(name, f"p{worker}")
    spawned = partial(ProcessPoolExecutor, mp_context=get_context("spawn"))
    with (ThreadPoolExecutor if workers == "threads" else spawned)(4) as pool:
        wins = dict(enumerate(pool.map(work, [uri] * 4, [name] * 4, range(1, 5)), 1))
    if workers == "threads":
        assert sorted(id_ for won in wins.values() for id_ in won) == list(range(9000, 9005))
    with ManifoldClient(uri) as client:
        assert client.count(name) == len(client.query(name, output_fields=["id"])) == 3005
        for id_ in range(9000, 9005):
            (row,) = client.get(name, id_)
            assert id_ in wins[row["by"]]
            np.testing.assert_array_equal(row["point"], POINTS[row["by"]])
            homes = [
                w for w in wins if client.count(name, f"id == {id_}", partition_names=[f"p{w}"])
            ]
            assert homes == [row["by"]]
        assert admin.verify(client, name)["ok"]


@pytest.mark.parametrize("scenario", ["outage", "privileges"])
def test_on_a_server_of_its_own(tmp_path, scenario):
    if not (find_spec("milvus") and server.is_isolated()):
        pytest.skip("a server of its own needs .ci/with-server")
    # In a namespace of its own, because each server takes the same fixed ports for etcd.
    isolated = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    command = [*isolated, sys.executable, "-m", f"tests.operations.{scenario}", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
