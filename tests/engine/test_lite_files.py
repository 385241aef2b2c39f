"""What Lite acknowledges is on disk, and what is gone from there is noticed."""

import errno
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import grpc
import numpy as np
import pytest
from milvus_lite.engine.collection import Collection as LiteCollection
from pymilvus import MilvusClient

from manifold_milvus import SPD, DamagedDataError, ManifoldClient, StoreError, admin
from manifold_milvus.engine.lite import hosting
from tests import oracles
from tests.oracles import assert_brute_force

POINTS, QUERIES = np.split(oracles.covariances(304), [300])
DISTANCES = oracles.spd(QUERIES, POINTS)


@pytest.fixture
def crashed(lite, lite_uri, tmp_path):
    """The files as a kill would leave them: 200 rows in a segment, and 100 in the log."""
    lite.create_collection("c", SPD(n=3), POINTS)
    lite.insert("c", POINTS[:200], range(200))
    lite.flush("c")
    lite.insert("c", POINTS[200:250], range(200, 250))
    lite.insert("c", POINTS[250:], range(250, 300))
    return shutil.copytree(lite_uri, tmp_path / "crashed.db")


def only(folder, pattern):
    (path,) = folder.rglob(pattern)
    return path


def halve(path):
    os.truncate(path, path.stat().st_size // 2)


def assert_whole(uri):
    with ManifoldClient(uri) as client:
        assert_brute_force(client.search("c", QUERIES), DISTANCES, 10)
        report = admin.verify(client, "c")
        assert (report["ok"], report["checked"]) == (True, 300)


@pytest.mark.parametrize("damage", [halve, Path.unlink])
@pytest.mark.parametrize("pattern", ["*.parquet", "wal_data*", "manifest.json", "schema.json"])
def test_missing_data_is_an_error_that_verify_names(crashed, pattern, damage):
    damage(path := only(crashed, pattern))
    with ManifoldClient(crashed) as client:
        with pytest.raises(DamagedDataError, match=path.name):
            client.search("c", QUERIES)
        assert path.name in admin.verify(client, "c")["problems"][0]
        assert client.list_collections() == ["c"]
        client.drop_collection("c")
        assert client.list_collections() == []


@pytest.mark.parametrize("damage", [halve, Path.unlink])
@pytest.mark.parametrize("pattern", ["indexes/*", "acknowledged.json"])
def test_a_damaged_derived_file_is_rebuilt(crashed, pattern, damage):
    damage(only(crashed, pattern))
    assert_whole(crashed)


def test_a_torn_entry_hides_no_later_write(crashed, tmp_path):
    log = only(crashed, "wal_data*")
    log.write_bytes(log.read_bytes() + log.read_bytes()[-3000:-2000])
    with ManifoldClient(crashed) as client:
        client.insert("c", 1e9 * POINTS[0], 300)
        again = shutil.copytree(crashed, tmp_path / "again.db")
    with ManifoldClient(again) as client:
        assert client.delete("c", 300) == {"delete_count": 1}
    assert_whole(again)


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="it names files by /proc")
def test_a_write_is_synced_before_it_returns(lite, lite_uri, monkeypatch):
    lite.create_collection("c", SPD(n=3))
    synced, fsync = {}, os.fsync

    def note(descriptor):
        fsync(descriptor)
        synced[Path(f"/proc/self/fd/{descriptor}").readlink()] = os.fstat(descriptor).st_size

    monkeypatch.setattr(os, "fsync", note)
    for write, pattern in [
        (lambda: lite.insert("c", POINTS[:5], range(5)), "wal_data*"),
        (lambda: lite.upsert("c", POINTS[5], 0), "wal_data*"),
        (lambda: lite.delete("c", 1), "wal_delta*"),
        (lambda: lite.flush("c"), "data/*.parquet"),
    ]:
        write()
        path = only(Path(lite_uri).resolve(), pattern)
        assert synced[path] == path.stat().st_size
        assert path.parent in synced


def test_a_failed_flush_raises_and_loses_nothing(lite_uri, monkeypatch):
    def no_space(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    with ManifoldClient(lite_uri) as client:
        client.create_collection("c", SPD(n=3), POINTS)
        client.insert("c", POINTS[:299], range(299))
        with monkeypatch.context() as patch:
            patch.setattr("pyarrow.parquet.write_table", no_space)
            with pytest.raises(StoreError, match="No space"):
                client.flush("c")
        client.insert("c", POINTS[299], 299)
        client.flush("c")
    assert_whole(lite_uri)


def raising(code):
    def fail(*_, **__):
        raise OSError(code, os.strerror(code))

    return fail


def test_a_write_that_cannot_be_synced_raises_and_hides_no_later_one(crashed, monkeypatch):
    with ManifoldClient(crashed) as client:
        client.delete("c", 299)
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", raising(errno.EIO))
            with pytest.raises(StoreError, match="Input/output error"):
                client.upsert("c", POINTS[0], 0)
        client.insert("c", POINTS[299], 299)
    assert_whole(crashed)


def test_rows_are_read_where_their_index_cannot_be_saved(crashed, monkeypatch, caplog):
    only(crashed, "indexes/*").unlink()
    monkeypatch.setattr(LiteCollection, "load", raising(errno.ENOSPC))
    assert_whole(crashed)
    assert "could not be saved" in caplog.text


@pytest.mark.parametrize(
    ("method", "failure", "kind", "message"),
    [
        ("load", raising(errno.EACCES), StoreError, "Permission denied"),
        ("__init__", raising(errno.EMFILE), StoreError, "Too many open files"),
        ("__init__", lambda *_, **__: {}["key"], DamagedDataError, "from a backup"),
    ],
)
def test_a_collection_that_cannot_be_opened_says_why(crashed, method, failure, kind, message):
    with pytest.MonkeyPatch.context() as patch, ManifoldClient(crashed) as client:
        patch.setattr(LiteCollection, method, failure)
        with pytest.raises(kind, match=message):
            client.count("c")
    assert_whole(crashed)


def test_a_database_that_cannot_be_started_says_why(lite_uri, monkeypatch):
    monkeypatch.setattr(hosting, "start_server_in_thread", raising(errno.EMFILE))
    with pytest.raises(StoreError, match="Too many open files"):
        ManifoldClient(lite_uri)


def test_a_failed_connection_frees_the_database(lite_uri, monkeypatch):
    monkeypatch.setattr("manifold_milvus.engine.lite.dial", raising(errno.EMFILE))
    with pytest.raises(OSError, match="Too many"):
        ManifoldClient(lite_uri)
    assert str(Path(lite_uri).resolve()) not in hosting._hosts


def test_a_missing_database_is_named(lite_uri):
    with pytest.raises(StoreError, match="other"), ManifoldClient(lite_uri, db_name="other") as c:
        c.list_collections()


def test_a_log_that_outlasts_its_flush_is_not_counted_twice(crashed, tmp_path):
    log = only(crashed, "wal_data*")
    content = log.read_bytes()
    with ManifoldClient(crashed) as client:
        client.flush("c")
    log.write_bytes(content)
    assert_whole(crashed)
    assert not log.exists()


def test_a_log_that_lacks_whole_writes_is_damaged(crashed):
    only(crashed, "wal_data*").write_bytes(b"")
    with ManifoldClient(crashed) as client, pytest.raises(DamagedDataError, match="wal_data"):
        client.count("c")


def test_the_remains_of_an_interrupted_creation_keep_no_name_taken(crashed):
    (only(crashed, "schema.json").parent.with_name("d") / "wal").mkdir(parents=True)
    with ManifoldClient(crashed) as client:
        assert client.create_collection("d", SPD(n=3))["count"] == 0


def test_a_busy_database_times_out_reads_and_plain_requests(lite):
    lite.create_collection("c", SPD(n=3))
    lite.insert("c", POINTS[0], 0)
    with ThreadPoolExecutor() as pool, lite.catalog.engine._database.turn(None):
        ours = pool.submit(lite.count, "c", timeout=0.1).exception()
        plain = pool.submit(lite.milvus.delete, "c", [0], timeout=0.1).exception()
    assert "was busy" in str(ours)
    assert "DEADLINE_EXCEEDED" in repr(plain) or "timeout" in str(plain).lower()


def write_through_a_full_disk(folder):
    uri, ballast, acknowledged, failures = Path(folder, "c.db"), Path(folder, "ballast"), set(), 0
    with ManifoldClient(uri) as client:
        client.create_collection("c", SPD(n=3), POINTS)
        for step, room in enumerate([0, 8, 30, 60, 120, 240, 500] * 2):
            ballast.write_bytes(bytes(max(0, shutil.disk_usage(folder).free - 1024 * room)))
            try:
                acknowledged.update(client.insert("c", POINTS, 300 * step + np.arange(300))["ids"])
                client.flush("c")
            except StoreError:
                failures += 1
            ballast.unlink()
            acknowledged.update(client.insert("c", POINTS[0], -step - 1)["ids"])
    with ManifoldClient(uri) as client:
        assert len(client.get("c", acknowledged)) == len(acknowledged) > 300
        assert admin.verify(client, "c")["ok"]
    assert failures >= 4


def test_a_disk_that_fills_again_and_again_loses_no_acknowledged_row(tmp_path):
    mounted = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=8m none "$0" && exec "$@"']
    can_mount = False
    with suppress(FileNotFoundError):
        can_mount = not subprocess.call([*mounted, tmp_path, "true"])
    if not can_mount:
        pytest.skip("a small disk needs Linux's user namespaces")
    program = f"from {__name__} import *; write_through_a_full_disk(sys.argv[1])"
    command = [*mounted, tmp_path, sys.executable, "-c", program, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.mark.parametrize("first", ["ours", "plain"])
def test_a_plain_clients_writes_take_their_turn_and_reach_the_disk(lite_uri, tmp_path, first):
    plain = MilvusClient(lite_uri) if first == "plain" else None
    with ManifoldClient(lite_uri) as client:
        plain = plain or MilvusClient(lite_uri)
        plain.create_collection("c", dimension=2)

        def write(worker):
            for step in range(25):
                first = 1000 * worker + 10 * step
                plain.insert("c", [{"id": first + n, "vector": [1, n]} for n in range(10)])
                if worker == 0:
                    plain.flush("c")

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(write, range(4)))
        plain.insert("c", [{"id": -1, "vector": [1, 1]}])
        plain.close()
        assert client.attach("c")["count"] == 1001
        (log,) = Path(lite_uri).rglob("wal_data*")
        assert (
            json.loads(only(Path(lite_uri), "acknowledged.json").read_text())[log.name]
            == log.stat().st_size
        )


def test_a_plain_flush_beside_our_writes_changes_no_count(lite):
    lite.create_collection("c", SPD(n=3))
    lite.insert("c", POINTS, range(300))

    def write():
        for n in range(60):
            lite.insert("c", POINTS[0], 1000 + n)
            lite.delete("c", n)
            assert lite.count("c") == 300

    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(write)
        while not writing.done():
            lite.milvus.flush("c")
        writing.result()
    assert [row["id"] for row in lite.query("c")] == [*range(60, 300), *range(1000, 1060)]


FORKING = """
import os, sys
from pymilvus import MilvusClient
path, opened_by = sys.argv[1:]
if opened_by == "pymilvus":
    parent = MilvusClient(path)
else:
    from manifold_milvus import ManifoldClient
    parent = ManifoldClient(path)
    parent.insert("c", [[1, 0], [0, 1]], 0)
if os.fork():
    sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
from manifold_milvus import ManifoldClient, StoreError
attempts = [lambda: ManifoldClient(path)]
if opened_by == "us":
    attempts += [lambda: parent.delete("c", 0), lambda: parent.count("c"), attempts[0]]
for attempt in attempts:
    try:
        attempt()
    except StoreError as error:
        print(error, flush=True)
    if opened_by == "us" and attempt is attempts[2]:
        parent.close()
os._exit(0)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
@pytest.mark.parametrize(("opened_by", "attempts"), [("us", 4), ("pymilvus", 1)])
def test_a_forked_process_is_refused(lite_uri, opened_by, attempts):
    with ManifoldClient(lite_uri) as client:
        client.create_collection("c", SPD(n=2))
    command = [sys.executable, "-c", FORKING, lite_uri, opened_by]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert done.stdout.count("another process holds it") == attempts, done
    with ManifoldClient(lite_uri) as client:
        assert client.count("c") == (opened_by == "us")


@pytest.mark.parametrize("renames", [1, 2])
def test_a_kill_within_a_rename_leaves_no_alias_dangling(
    lite, lite_uri, tmp_path, monkeypatch, renames
):
    lite.create_collection("c", SPD(n=3))
    lite.insert("c", POINTS, range(300))
    lite.milvus.create_alias("c", "live")
    rename, copies = os.rename, []

    def copy_the_files_after(source, target):
        rename(source, target)
        if Path(target).parent.name == "collections":
            copies.append(shutil.copytree(lite_uri, tmp_path / f"{len(copies)}.db"))

    with monkeypatch.context() as patch:
        patch.setattr(os, "rename", copy_the_files_after)
        admin.reindex(lite, "c")
    with ManifoldClient(copies[renames - 1]) as client:
        assert client.count("live") == client.count("c") == 300
        admin.abort_reindex(client, "live")
        assert (client.count("live"), client.milvus.list_collections()) == (300, ["c"])


def test_an_error_that_is_no_damage_keeps_the_indexes(crashed, monkeypatch):
    def no_memory(*_):
        raise MemoryError

    with monkeypatch.context() as patch, ManifoldClient(crashed) as client:
        patch.setattr("milvus_lite.engine.collection.Collection.load", no_memory)
        with pytest.raises(MemoryError):
            client.count("c")
        assert only(crashed, "indexes/*").exists()
    assert_whole(crashed)


def test_an_idle_connection_sends_no_pings(lite):
    options = lite.milvus._handler._grpc_options
    assert not options["grpc.keepalive_permit_without_calls"]
    assert options["grpc.keepalive_time_ms"] > 10**9


def test_a_plain_request_with_a_bad_name_is_not_retried(lite):
    with pytest.raises(grpc.RpcError) as refusal:
        lite.milvus.drop_collection("a/b", timeout=5)
    assert refusal.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
