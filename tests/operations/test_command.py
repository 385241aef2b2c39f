import io
import json
import subprocess
import sys

import numpy as np
import pytest

from manifold_milvus import SPD, ManifoldClient, cli
from tests import oracles
from tests.spectral.test_without_a_build import (
    QUERIES,
    VECTORS,
    by_angle,
    owners,
    reranked,
    stored_state,
)

POINTS = oracles.covariances(60)


@pytest.fixture
def run(capsys):
    def command(uri, *arguments, status=0):
        found = cli.main([*map(str, arguments), "--uri", uri])
        out, err = capsys.readouterr()
        assert found == status, err
        if status:
            assert err.count("error: ") == err.count("\n") == 1
            return err
        return json.loads(out) if "--json" in arguments else out

    return command


@pytest.fixture
def trials(tmp_path):
    np.savez(
        tmp_path / "trials.npz", covs=POINTS, subject=np.arange(60) % 3, note=["[red]x\x1b"] * 60
    )
    np.save(tmp_path / "queries.npy", 1.1 * POINTS[:2])
    return tmp_path / "trials.npz"


def test_every_verb(run, uri, name, trials, tmp_path, monkeypatch):
    assert run(uri, "import", name, trials, "--manifold", "spd", "--json")["imported"] == 60
    assert name in run(uri, "list", "--json")
    assert name in run(uri, "list")
    assert run(uri, "describe", name, "--json")["manifold"]["n"] == 3

    query = (
        "search",
        name,
        tmp_path / "queries.npy",
        "-k",
        3,
        "--filter",
        "subject != 1",
        "--field",
        "*",
    )
    first, second = run(uri, *query, "--json")
    expected = np.where(np.arange(60) % 3 != 1, oracles.spd(1.1 * POINTS[:2], POINTS), np.inf)
    assert [[hit["id"] for hit in line["hits"]] for line in (first, second)] == expected.argsort()[
        :, :3
    ].tolist()
    assert first["certified"] is True
    assert r"[red]x\x1b" in run(uri, *query)

    assert "components" in run(uri, "build-spectral", name, "--rank", 8)
    assert "score" in run(uri, "search", name, "--id", 4, "--rerank", "spectral")
    assert "up to date" in run(uri, "describe", name)
    assert run(uri, "verify", name, "--json")["checked"] == 60
    report = run(uri, "evaluate", name, "--plot", tmp_path / "recall.png", "--json")
    assert report["searches"][-1]["recall"] == 1
    assert (tmp_path / "recall.png").read_bytes().startswith(b"\x89PNG")
    assert run(uri, "set-index", name, "hnsw", "--param", "M=8", "--json")["index_params"]["M"] == 8
    rebuilt = run(
        uri,
        "reindex",
        name,
        "--index",
        "FLAT",
        "--manifold",
        "spd",
        "--metric",
        "logeuclid",
        "--json",
    )
    assert (rebuilt["exact"], rebuilt["manifold"]["metric"], rebuilt["spectral"]["rank"]) == (
        True,
        "logeuclid",
        8,
    )

    run(uri, "export", name, tmp_path / "out.npz")
    assert "--overwrite" in run(uri, "export", name, tmp_path / "out.npz", status=1)
    np.testing.assert_array_equal(np.load(tmp_path / "out.npz")["points"], POINTS)

    monkeypatch.setattr(sys, "stdin", io.StringIO("n\ny\n"))
    assert "nothing was dropped" in run(uri, "drop", name, status=1)
    assert run(uri, "drop", name, "--json") == {"dropped": name}
    assert "no collection" in run(uri, "describe", name, status=1)


def test_a_collection_that_pymilvus_made_is_read_as_it_is(run, client, uri, name, tmp_path):
    owners(client, name)
    before = stored_state(client.milvus, name)
    np.save(queries := tmp_path / "queries.npy", QUERIES)
    for by in ("spectral", "local"):
        found = run(uri, "search", name, queries, "--rerank", by, "--json")
        assert [[hit["id"] for hit in line["hits"]] for line in found] == [
            reranked(by_angle(query), VECTORS)[:10] for query in QUERIES
        ]
    (line,) = run(uri, "search", name, "--id", 4, "--json")
    assert [hit["id"] for hit in line["hits"]] == by_angle(VECTORS[4])[1:11].tolist()
    assert run(uri, "describe", name, "--json")["attached"] is False
    assert run(uri, "verify", name, "--json")["checked"] == 600
    assert name not in run(uri, "list", "--json")
    assert stored_state(client.milvus, name) == before


@pytest.mark.parametrize("is_attached", [False, True])
def test_a_collection_that_pymilvus_made_is_never_changed(
    run, lite, lite_uri, tmp_path, is_attached
):
    owners(lite, "c")
    owners(lite, "other")
    if is_attached:
        lite.attach("c")
    before = stored_state(lite.milvus, "c")
    (file := tmp_path / "rows.csv").write_text(
        ",".join("abcdefghijklmnop") + "\n" + ",".join(map(str, VECTORS[0]))
    )
    for arguments in (
        ["import", "c", file],
        ["import", "c", file, "--dry-run"],
        ["import", "c", file, "--manifold", "euclidean"],
        ["import", "c", "--from-collection", "other"],
        ["set-index", "c", "HNSW"],
        ["reindex", "c"],
        ["reindex", "c", "--abort"],
        ["drop", "c"],
        ["drop", "c", "--yes"],
    ):
        refusal = run(lite_uri, *arguments, status=1)
        assert ("only attached" if is_attached else "only read") in refusal, arguments
    assert stored_state(lite.milvus, "c") == before
    assert lite.count("c") == 600


def test_importing_again_doubles_nothing_and_other_files_append(run, lite_uri, tmp_path):
    for stem, points in zip("abc", np.split(POINTS, 3), strict=True):
        np.save(tmp_path / f"{stem}.npy", points)
    a, b, c = (tmp_path / f"{stem}.npy" for stem in "abc")
    run(lite_uri, "import", "c", a, "--manifold", "spd")
    report = run(lite_uri, "import", "c", b, a, c, "--json")
    assert (report["imported"], report["already_stored"], report["count"]) == (40, 20, 60)
    run(lite_uri, "reindex", "c")
    assert run(lite_uri, "import", "c", c, "--json")["imported"] == 0
    with ManifoldClient(lite_uri) as client:
        np.testing.assert_array_equal([row["point"] for row in client.get("c", range(60))], POINTS)

    (tmp_path / "ids.txt").write_text("\n".join(map(str, range(50, 70))))
    assert "id 50 is stored with another point" in run(
        lite_uri, "import", "c", a, "--ids", tmp_path / "ids.txt", status=1
    )
    assert (
        run(lite_uri, "import", "c", a, "--ids", tmp_path / "ids.txt", "--upsert", "--json")[
            "count"
        ]
        == 70
    )


def test_a_bad_point_stops_the_import_before_any_write(run, lite_uri, tmp_path):
    reference = np.eye(3) - 1 / 3
    points = reference @ oracles.covariances(40_000) @ reference
    points[[35_000, 39_999]] = np.nan
    np.save(tmp_path / "a.npy", points)
    arguments = ("import", "c", tmp_path / "a.npy", "--manifold", "spd", "--json")
    assert "row 35000 of" in run(lite_uri, *arguments, status=1)
    assert run(lite_uri, "list", "--json") == []
    report = run(lite_uri, *arguments, "--skip-invalid")
    assert (report["count"], [line["row"] for line in report["skipped"]]) == (
        39_998,
        [35_000, 39_999],
    )


def test_a_folder_with_a_table_of_metadata(run, lite_uri, tmp_path):
    (tmp_path / "in" / "day 2").mkdir(parents=True)
    names = ["007", "day 2/007", 'say "hi"']
    for name, point in zip(names, POINTS, strict=False):
        np.savetxt(tmp_path / "in" / f"{name}.csv", point, delimiter=",")
    table = tmp_path / "labels.csv"
    table.write_text('ID;age\n"say ""hi""";3,5\nday 2/007;2\n')
    arguments = (
        "import",
        "c",
        tmp_path / "in",
        "--manifold",
        "spd",
        "--metadata",
        table,
        "--partition",
        "p",
    )
    assert "no row for the id '007'" in run(lite_uri, *arguments, status=1)
    table.write_text(table.read_text() + "007;1\n")
    run(lite_uri, *arguments)
    with ManifoldClient(lite_uri) as client:
        assert [row["age"] for row in client.get("c", names, partition_names=["p"])] == [1, 2, 3.5]
        assert client.get_manifold("c") == SPD(n=3)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["import", "c", "FILE"], 1, "--manifold"),
        (["import", "c", "FILE", "--manifold", "spdd"], 1, "Known: "),
        (["import", "c", "FILE", "--manifold", "spd", "--shrinkage", "2"], 1, "shrinkage=2"),
        (["import", "c", "FILE", "--manifold", "sphere", "--key", "covs"], 1, "no set of vectors"),
        (
            ["import", "c", "FILE", "--manifold", "spd", "--index", "HNSW", "--param", "m=2"],
            1,
            "'M'",
        ),
        (["import", "bad name", "FILE", "--manifold", "spd"], 1, "cannot name"),
        (["import", "c", "absent.npy", "--manifold", "spd"], 1, "does not exist"),
        (["describe", "c"], 1, "no database"),
        (["search", "c", "--limt", "3"], 2, "--limit"),
    ],
)
def test_failures_are_one_line(run, lite_uri, trials, arguments, status, message):
    assert message in run(
        lite_uri, *[trials if a == "FILE" else a for a in arguments], status=status
    )


@pytest.mark.parametrize("module", ["numpy", "pymilvus", "milvus_lite"])
def test_ctrl_c_prints_no_traceback(module, lite_uri):
    """It comes as that module is imported."""
    program = f"""
import runpy, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
def interrupt(event, arguments):
    if event == "import" and arguments[0] == {module!r} and not interrupt.__dict__.get("done"):
        interrupt.done = True
        signal.raise_signal(signal.SIGINT)
sys.addaudithook(interrupt)
runpy.run_module("manifold_milvus", run_name="__main__")
"""
    command = [sys.executable, "-c", program, "check", "--uri", lite_uri]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, "Traceback" in done.stderr) == (130, False)


def test_a_second_process_on_a_lite_database_is_told_the_cause(lite, lite_uri):
    done = subprocess.run(
        [sys.executable, "-m", "manifold_milvus", "list", "--uri", lite_uri],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1
    assert done.stderr.count("\n") == 1
    assert "another process holds it" in done.stderr


@pytest.mark.parametrize("flags", [[], ["--skip-invalid"]])
def test_importing_a_mended_file_doubles_no_row(run, lite_uri, tmp_path, flags):
    np.save(
        path := tmp_path / "points.npy", np.where(np.arange(60)[:, None, None] == 7, -1, POINTS)
    )
    run(lite_uri, "import", "c", path, "--manifold", "spd", *flags, status=int(not flags))
    np.save(path, POINTS)
    run(lite_uri, "import", "c", path, "--manifold", "spd")
    assert run(lite_uri, "describe", "c", "--json")["count"] == 60


def test_counted_ids_avoid_all_others(run, lite_uri, tmp_path):
    np.savez(tmp_path / "two.npz", train=POINTS[:5], test=POINTS[5:10])
    np.savez(tmp_path / "named.npz", points=POINTS[10:15], ids=range(10, 15))
    np.save(tmp_path / "plain.npy", POINTS[15:20])
    for key in ("train", "test"):
        run(lite_uri, "import", "c", tmp_path / "two.npz", "--manifold", "spd", "--key", key)
    run(lite_uri, "import", "c", tmp_path / "plain.npy", tmp_path / "named.npz")
    assert "FLAT already" in run(
        lite_uri, "import", "c", tmp_path / "plain.npy", "--index", "HNSW", status=1
    )
    with ManifoldClient(lite_uri) as client:
        np.testing.assert_array_equal(
            [row["point"] for row in client.get("c", range(20))], POINTS[:20]
        )


def test_outlines_keep_their_descriptor_and_their_labels(run, lite_uri, tmp_path):
    outlines = {"square": "0,0 1,0 1,1 0,1", "wedge": "0,0 5,0 0,1", "broken": "0,0 1,NA 2,2"}
    lines = [f"{name},{vertex}\n" for name, text in outlines.items() for vertex in text.split()]
    file, table = tmp_path / "outlines.csv", tmp_path / "labels.csv"
    file.write_text("specimen,x,y\n" + "".join(lines))
    table.write_text("Specimen,note\nwedge,has 3 sides\nbroken,\nsquare,has 4 sides\n")
    options = "--manifold", "elastic", "--descriptor", "elastic-shape", "--metadata", table
    run(lite_uri, "import", "c", file, *options, "--skip-invalid")
    run(lite_uri, "export", "c", tmp_path / "out.npz")
    run(lite_uri, "import", "d", tmp_path / "out.npz")
    found = run(
        lite_uri, "search", "d", file, "-k", 1, "--field", "note", "--skip-invalid", "--json"
    )
    assert [(line["query"], line["hits"][0]["entity"]["note"]) for line in found] == [
        ("square", "has 4 sides"),
        ("wedge", "has 3 sides"),
    ]


def test_a_folder_of_single_specimens_is_named_by_its_files(run, lite_uri, tmp_path):
    (tmp_path / "in").mkdir()
    for height in (1, 2):
        (tmp_path / "in" / f"s{height}.tps").write_text(f"LM=3\n0 0\n1 0\n0 {height}\nID=0\n")
    run(lite_uri, "import", "c", tmp_path / "in", "--manifold", "kendall")
    assert run(lite_uri, "search", "c", "--id", "s1", "--json")[0]["hits"][0]["id"] == "s2"
