"""What the user is told after Ctrl-C, and when the server dies or is slow."""

import threading

import numpy as np
import pytest

from manifold_milvus import Euclidean, ManifoldClient, admin, cli
from manifold_milvus.admin.importing.rows import RowWriter
from manifold_milvus.errors import UnreachableError
from tests import faults, proxy

POINTS = np.arange(30.0).reshape(15, 2)


def press_ctrl_c(*_):
    raise KeyboardInterrupt


def lose_the_server():
    raise UnreachableError("Milvus is away")


@pytest.fixture
def importing(tmp_path, lite_uri, monkeypatch):
    """The command line for three files of five rows, each of which is a batch."""
    monkeypatch.setattr("manifold_milvus.admin.importing.rows.rows_per_chunk", lambda _: 2)
    files = [str(tmp_path / f"{number}.npy") for number in range(3)]
    for file, points in zip(files, np.split(POINTS, 3), strict=True):
        np.save(file, points)
    return ["import", "c", *files, "--manifold=euclidean", "--uri", lite_uri]


@pytest.mark.parametrize(
    ("stop", "status", "cause"),
    [(press_ctrl_c, 130, "interrupted"), (lose_the_server, 1, "Milvus is away")],
)
def test_a_stopped_import_says_what_is_stored_and_how_to_go_on(
    importing, lite, capsys, monkeypatch, stop, status, cause
):
    write, steps = RowWriter.write, [int, stop, int, int, stop, int, int, int]

    def stopping(*arguments):
        steps.pop(0)()
        return write(*arguments)

    monkeypatch.setattr(RowWriter, "write", stopping)
    for stored in (5, 10):
        assert cli.main(importing) == status
        assert capsys.readouterr().err == (
            f"error: {cause}. At least {stored} of the 15 rows are stored in 'c'; "
            "run the same import again to add the rest\n"
        )
        assert lite.count("c") == stored
    assert cli.main(importing) == 0
    np.testing.assert_array_equal([row["point"] for row in lite.query("c")], POINTS)


@pytest.mark.parametrize("step", ["job.Plan", "job._Import._check"])
def test_ctrl_c_before_the_first_write(importing, lite, capsys, monkeypatch, step):
    monkeypatch.setattr(f"manifold_milvus.admin.importing.{step}", lambda *_, **__: press_ctrl_c())
    assert cli.main(importing) == 130
    assert capsys.readouterr().err == "error: interrupted. This import has stored nothing\n"
    assert not lite.has_collection("c")


def test_in_python_the_interruption_carries_the_note(lite, monkeypatch):
    lite.milvus.create_collection("plain", 2)
    lite.milvus.insert("plain", [{"id": 1, "vector": [1.0, 0.0]}])
    monkeypatch.setattr(RowWriter, "write", press_ctrl_c)
    with pytest.raises(KeyboardInterrupt, match="run the same import again"):
        admin.import_collection(lite, "c", "plain", "euclidean")


def test_ctrl_c_in_another_verb_is_told_too(lite, lite_uri, capsys):
    lite.create_collection("c", Euclidean(n=2))
    with faults.intercepted(press_ctrl_c):
        assert cli.main(["list", "--uri", lite_uri]) == 130
    assert capsys.readouterr().err == "error: interrupted\n"


@pytest.mark.parametrize("verb", ["count", "has_collection"])
def test_a_dead_server_calls_for_no_longer_timeout(tmp_path, verb):
    with proxy.pretending(tmp_path / "served", "2.6.0") as server:
        client = ManifoldClient(server.uri, timeout=2)
        client.create_collection("c", Euclidean(n=2), timeout=60)
    with client:
        for _ in range(2):
            with pytest.raises(UnreachableError, match="check that it is running") as failure:
                getattr(client, verb)("c", timeout=0.5)
            assert "timeout" not in str(failure.value)


def test_a_slow_server_does(tmp_path, monkeypatch):
    answer, may_answer = proxy.Pretender.answer, threading.Event()

    def slowly(server, verb, *arguments):
        if verb == "Query":
            may_answer.wait(60)
        return answer(server, verb, *arguments)

    monkeypatch.setattr(proxy.Pretender, "answer", slowly)
    may_answer.set()
    with (
        proxy.pretending(tmp_path / "served", "2.6.0") as server,
        ManifoldClient(server.uri) as client,
    ):
        client.create_collection("c", Euclidean(n=2))
        may_answer.clear()
        with pytest.raises(UnreachableError, match=r"within 0\.5 s; raise timeout"):
            client.count("c", timeout=0.5)
        may_answer.set()
