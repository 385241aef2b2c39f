"""What the command and the administration refuse, and their rarer paths."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from importlib.metadata import version
from typing import get_args
from unittest.mock import Mock

import numpy as np
import pytest
import typer

from manifold_milvus import HPD, SPD, ManifoldClient, ManifoldMilvusError, StoreError, admin, cli
from manifold_milvus.admin.mirror import Mirror
from manifold_milvus.formats.options import Quaternion, Triangle
from manifold_milvus.search.ids import IdType
from manifold_milvus.search.request import RankingName
from manifold_milvus.spectral import quality
from manifold_milvus.spectral.pooling import Pooling
from manifold_milvus.store.collection import Collection
from manifold_milvus.store.layout import PARTITION
from manifold_milvus.store.names import ATTACHED_PROPERTY, SPECTRAL_PROPERTY
from manifold_milvus.store.swap import ReindexLock
from manifold_milvus.testing import random_points
from tests import oracles

POINTS = oracles.covariances(60)
REFUSED = {
    "attach plain --shape 2": "needs --manifold",
    "build-spectral c --reset nothing": "--reset names",
    "reindex c --abort --vector log": "changes nothing",
    "reindex c --manifold sphere --shape 4": "does not take",
    "import c": "either files or",
    "import d --from-collection plain --renumber": "only --key",
    "import d --from-collection c": "is a manifold collection",
    "import d --from-collection plain --key other": "name it with --key",
    "import d points.npy --metric euclid": "needs --manifold",
    "import d points.npy --manifold {spd": "not valid JSON",
    "import d points.npy --shape a": "--shape takes",
    "import d points.npy --manifold spd --param M": "KEY=VALUE",
    "import d points.npy --manifold spd --descriptor other": "descriptor must",
    "import d points.npy --manifold spd --field a=int --partition-key a --partition p": "named",
    "import d bad.npy --manifold spd --skip-invalid": "no row is valid",
    "import c points.npy --manifold sphere": "already",
    "import c points.npy --ttl 5": "other fields or options",
    "search c": "either files",
    "search c --id 1 --skip-invalid": "do not apply",
    "export c c.txt": "must end in",
    "export c nowhere/c.npz": "does not exist",
    "evaluate empty": "needs 3 or more",
}


@pytest.fixture
def filled(lite, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("points.npy", POINTS)
    np.save("bad.npy", -POINTS)
    lite.create_collection("empty", SPD(n=3))
    lite.create_collection("c", SPD(n=3), POINTS, fields={"day": date})
    rows = [{"day": date(2026, 1, 2), "tenant": n % 2, "label": n % 3} for n in range(60)]
    lite.insert("c", POINTS, range(60), rows)
    lite.milvus.create_collection("plain", dimension=2, metric_type="L2")
    lite.milvus.insert("plain", [{"id": n, "vector": [n, 1.0]} for n in range(5)])
    return lite


@pytest.fixture
def run(filled, lite_uri, capsys):
    def command(line):
        return cli.main([*line.split(), "--uri", lite_uri]), capsys.readouterr()

    return command


@pytest.mark.parametrize("line", REFUSED)
def test_a_command_is_refused_with_its_cause(run, line):
    status, printed = run(line)
    assert status == 1
    assert REFUSED[line] in printed.err


def test_the_rarer_verbs_and_options(run, filled):
    assert run("attach plain")[0] == run("attach plain --manifold sphere")[0] == 0
    assert filled.get_manifold("plain").kind == "sphere"
    assert run("detach plain")[0] == 0
    assert "plain" not in filled.list_collections()
    filled.milvus.release_collection("plain")
    assert run('import copy --from-collection plain --manifold {"kind":"euclidean"}')[0] == 0
    assert filled.count("copy") == 5

    assert run("reindex c --metric logeuclid")[0] == 0
    assert filled.get_manifold("c").metric == "logeuclid"
    (line,) = json.loads(run("search c --id 0 --field day --json")[1].out)
    assert line["hits"][0]["entity"] == {"day": "2026-01-02"}


def test_verify_fails_on_a_damaged_row(run, filled):
    (row,) = filled.milvus.get("c", 0)
    (field,) = filled.catalog.open("c").layout.fields.points
    filled.milvus.upsert("c", [row | {field: "é", PARTITION: "gone"}])
    status, printed = run("verify c")
    assert status == 1
    assert "1 damaged rows; rows are left of the dropped partition" in printed.err


def test_tenants_are_judged_apart(filled):
    filled.build_spectral("c", partition_by="tenant")
    own_rows = [[n] for n in range(60)]
    found = admin.evaluate(filled, "c", data=POINTS, relevant=own_rows, limit=30, label="label")
    assert found["relevance"]["plain"]["mrr"] == 100
    assert found["spectral"]["label"] == "label"


def test_a_reindex_to_a_manifold_that_a_row_is_not_on_changes_nothing(lite):
    lite.create_collection("c", SPD(n=2, metric="euclid"))
    lite.insert("c", [np.eye(2), np.diag([1, 0]), np.diag([0, 1])], range(3))
    with pytest.raises(ManifoldMilvusError, match="point of id 1"):
        admin.reindex(lite, "c", SPD(n=2))
    assert lite.get_manifold("c").metric == "euclid"


@pytest.mark.parametrize(("old", "new"), [(SPD(n=2), HPD(n=2)), (HPD(n=2), SPD(n=2))])
def test_a_reindex_goes_between_real_and_complex_points(lite, old, new):
    points = np.array([np.eye(2), [[2, 1], [1, 3]], np.diag([4, 5])])
    lite.create_collection("c", old, points)
    lite.insert("c", points, range(3))
    admin.reindex(lite, "c", new)
    assert lite.get_manifold("c") == new
    np.testing.assert_array_equal([row["point"] for row in lite.get("c", range(3))], points)


@pytest.mark.parametrize(
    ("message", "spoil"),
    [
        ("copy differs", lambda columns: {"day": columns["day"] + 1}),
        ("does not match", lambda columns: {n: 2 * c for n, c in columns.items() if c.ndim == 2}),
    ],
)
def test_a_bad_copy_never_takes_the_name(filled, monkeypatch, message, spoil):
    real, before = Collection.put, filled.catalog.open("c").checksum
    monkeypatch.setattr(Collection, "put", lambda c, rows, new: real(c, rows | spoil(rows)))
    with pytest.raises(StoreError, match=message):
        admin.reindex(filled, "c")
    assert filled.catalog.open("c").checksum == before


@pytest.mark.parametrize(
    ("message", "action"),
    [
        ("took over", lambda client: admin.abort_reindex(client, "c")),
        ("being reindexed", lambda client: client.rename_collection("c", "d")),
    ],
)
def test_what_disturbs_a_reindex_loses_no_row(filled, monkeypatch, message, action):
    real = Mirror.follow
    monkeypatch.setattr(Mirror, "follow", lambda *given: action(filled) or real(*given))
    with pytest.raises(ManifoldMilvusError, match=message):
        admin.reindex(filled, "c")
    assert filled.count("c") == 60


def test_a_writer_gives_up_on_a_reindex_that_holds_on(filled, monkeypatch):
    monkeypatch.setattr("manifold_milvus.store.writer._SHORTEST_WAIT_SECONDS", 0)
    filled.catalog.stores.process.reindexes.add("token")
    filled.catalog.open("c").set_properties(ReindexLock("token", "c", True).as_property())
    with pytest.raises(ManifoldMilvusError, match="has held the collection"):
        filled.delete("c", 0, timeout=0.2)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("plain", ATTACHED_PROPERTY, {"version": 9}),
        ("c", SPECTRAL_PROPERTY, {"settings": {"version": 9}}),
    ],
)
def test_what_a_newer_release_made_is_refused_by_name(filled, name, key, value):
    filled.milvus.alter_collection_properties(name, {key: json.dumps(value)})
    with pytest.raises(ManifoldMilvusError, match="upgrade manifold-milvus"):
        filled.describe_collection(name)


def test_a_released_build_is_loaded_again(filled, lite_uri, tmp_path):
    filled.build_spectral("c")
    for name in filled.milvus.list_collections():
        filled.milvus.release_collection(name)
    with ManifoldClient(lite_uri, cache_dir=tmp_path / "fresh") as other:
        assert other.search("c", POINTS[3], limit=1, rerank="spectral").ids == 3


def test_a_busy_lite_times_out(filled):
    assert filled.count("c") == 60
    with ThreadPoolExecutor() as pool, filled.catalog.engine._database.turn(None):
        error = pool.submit(filled.delete, "c", 0, timeout=0.1).exception()
    assert "was busy" in str(error)
    assert filled.count("c") == 60


@pytest.mark.parametrize(("message", "path"), [("is a file", "a.db"), ("cannot write", "a/b.db")])
def test_a_path_that_cannot_hold_a_database_is_refused(tmp_path, message, path):
    (tmp_path / "a.db").touch()
    with pytest.raises(StoreError, match=message):
        ManifoldClient(tmp_path / path)


def test_the_command_alone_gives_help_and_can_load_a_module(capsys):
    assert cli.main([]) == 0
    assert "Usage" in capsys.readouterr().out
    assert cli.main(["--load", "colorsys", "--version"]) == 0
    assert capsys.readouterr().out.strip() == version("manifold-milvus")
    assert cli.main(["--load", "no_such_module", "--version"]) == 1


@pytest.mark.parametrize(
    ("verb", "option", "known"),
    [
        ("search", "--rerank", RankingName),
        ("build-spectral", "--pooling", Pooling),
        ("import", "--id-type", IdType),
        ("import", "--triangle", Triangle),
        ("import", "--quaternion", Quaternion),
    ],
)
def test_the_command_offers_the_choices_of_the_library(capsys, verb, option, known):
    """It spells them out again, since importing them would make --help slow."""
    assert cli.main([verb, "c", option, "other"]) == 2
    offered = re.findall(r"'([\w-]+)'", capsys.readouterr().err.partition("one of")[2])
    assert tuple(offered) == get_args(known)


@pytest.mark.parametrize("error", [KeyboardInterrupt, typer.Abort])
def test_an_interrupted_command_ends_with_one_line(monkeypatch, capsys, error):
    monkeypatch.setattr("manifold_milvus.cli.app.app", Mock(side_effect=error))
    assert cli.main(["list"]) == 130
    assert capsys.readouterr().err == "error: interrupted\n"


def test_a_fault_of_the_command_keeps_its_traceback(monkeypatch):
    monkeypatch.setattr("manifold_milvus.cli.app.app", Mock(side_effect=ZeroDivisionError))
    with pytest.raises(ZeroDivisionError):
        cli.main(["list"])


def test_a_search_names_the_files_that_it_leaves_out_and_prints_points(run, tmp_path):
    (folder := tmp_path / "queries").mkdir()
    np.save(folder / "a.npy", POINTS[:1])
    (folder / "notes.doc").touch()
    status, printed = run("search c queries --limit 1 --field point")
    assert status == 0
    assert "left out" in printed.err
    assert "notes.doc" in printed.err
    assert "array" not in printed.out


def test_verify_names_rows_that_are_all_unreadable(filled):
    (field,) = filled.catalog.open("c").layout.fields.points
    rows = filled.milvus.query("c", "id >= 0")
    filled.milvus.upsert("c", [row | {field: "é"} for row in rows])
    assert len(admin.verify(filled, "c")["damaged"]) == 60


def test_evaluate_advises_on_a_large_collection_with_loose_bounds(lite, monkeypatch):
    monkeypatch.setattr("manifold_milvus.admin.evaluation._LARGE_COLLECTION", 100)
    points = random_points(SPD(n=12), 600, spread=12)
    lite.create_collection("c", SPD(n=12), points)
    lite.insert("c", points)
    advice = admin.evaluate(lite, "c")["recommendation"]
    assert "set-index HNSW" in advice
    assert "Without a proof, candidates=" in advice


def test_evaluate_finds_no_drift_in_vectors_that_were_shortened(lite, monkeypatch):
    monkeypatch.setattr("manifold_milvus.adapters.projections.LONGEST_VECTOR", 4)
    lite.create_collection("c", SPD(n=3), POINTS)
    lite.insert("c", POINTS)
    assert lite.catalog.open("c").adapter.coordinates
    assert admin.evaluate(lite, "c")["pole_drift"] < 0.01


def test_evaluate_leaves_the_index_of_an_attached_collection_to_its_owner(filled, monkeypatch):
    monkeypatch.setattr("manifold_milvus.admin.evaluation._GOOD_RECALL", 2)
    filled.attach("plain")
    assert admin.evaluate(filled, "plain")["recommendation"].endswith("raise search_params.")


def test_a_doubtful_gain_is_no_reason_to_switch():
    plain, gains = np.full((3, 20), 50.0), np.resize([30.0, -28], (3, 20))
    assert "until more queries" in quality.relevance(plain, plain + gains, 10)["summary"]


def test_a_snapshot_of_an_attached_partition_knows_no_other(filled):
    filled.milvus.create_partition("plain", "p")
    filled.milvus.create_partition("plain", "q")
    filled.milvus.insert("plain", [{"id": 9, "vector": [0.0, 0.0]}], partition_name="p")
    filled.attach("plain")
    snapshot = filled.snapshot("plain", partition_names=["p"])
    assert snapshot.search([1, 1], partition_names=["p"]).ids.tolist() == [[9]]
    with pytest.raises(ManifoldMilvusError, match="no partition 'q'"):
        snapshot.search([1, 1], partition_names=["q"])


def test_a_field_with_gaps_is_printed_as_it_is(run, filled):
    filled.update("c", [1, 2], {"x": [0.1, 0.2], "n": [2**60 + 1, 3]})
    printed = run("search c --id 0 --limit 59 --field x --field n")[1].out
    assert {"0.1", str(2**60 + 1), "-"} <= set(printed.split())
    assert "nan" not in printed
