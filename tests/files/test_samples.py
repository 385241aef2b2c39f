"""Invented files of the kinds that people have. Each gives its right result, or asks."""

import json
import os
import random
import re
import shlex
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import nibabel
import numpy as np
import openpyxl
import pytest
from scipy.spatial.transform import Rotation

from manifold_milvus import InvalidInputError, ManifoldClient, cli
from manifold_milvus.formats.files import FORMATS
from manifold_milvus.formats.options import WantedPoints
from tests.files.test_readers import read

SAMPLES = Path(__file__).parent / "samples"
VECTOR, LANDMARK, CORRELATIONS = [0.11, 0.52, 0.33], [10.5, 12, 3], [1, 0.3, 0.2, 0.3, 1, -0.1]

# The file and its options; the advice that it must give, if any; the shape, first numbers and ids.
CASES = [
    ("quotes_in_words.txt sphere", "", (6, 3), VECTOR, ["oak", '"elm', "ash", "fir", 'yew"']),
    ("one_quote_token.txt sphere", "", (4, 3), VECTOR, ["oak", '"']),
    ("word_with_spaces.txt sphere", "", (4, 3), VECTOR, ["oak", "elm", ". . ."]),
    ("last_word_total.txt sphere", "", (4, 3), VECTOR, ["oak", "mean"]),
    ("word2vec_header.txt sphere", "", (4, 3), VECTOR, ["oak"]),
    ("words.vec sphere", "", (3, 3), VECTOR, ["oak"]),
    ("node_numbers.txt sphere", "--id-column 1", (4, 3), VECTOR, [101, 205, 317, 440]),
    ("embedding_in_a_cell.csv sphere", "", (3, 3), VECTOR, [1, 2, 3]),
    ("embedding_in_a_cell.csv sphere --key embedding", "", (3, 3), VECTOR, [1]),
    ("embedding_in_a_cell_only.csv sphere --columns embedding", "", (3, 3), VECTOR, [0]),
    ("embedding_and_tokens.csv euclidean", "", (3, 3), VECTOR, [0]),
    ("embedding_and_tokens.csv sphere", "", (3, 3), VECTOR, [0]),
    ("subject_and_age.csv sphere", "--columns front..back", (3, 3), VECTOR, [0]),
    ("counts_two_numbered.csv sphere", "--columns V1..LIP", (3, 5), [12, 40, 7, 90, 3], ["a"]),
    ("numeric_row_names.csv sphere", "", (3, 3), VECTOR, [70412, 70988, 71305]),
    ("columns_reordered sphere", "", (4, 3), VECTOR, ["c", "a"]),
    ("thousands.csv euclidean", "", (2, 2), [0.125, 1520.5], ["a"]),
    ("features_by_columns.mat sphere", "--shape 4", (9, 4), [0.78, 0.47, -1.43, -1.51], [0]),
    ("vectors.fvecs sphere", "", (3, 3), VECTOR, [0]),
    ("vectors.jsonl sphere", "", (3, 3), VECTOR, ["d0"]),
    ("vectors.xlsx sphere", "", (3, 3), VECTOR, ["a"]),
    ("ann.hdf5 sphere", "", (3, 3), VECTOR, [0]),
    ("regions_reordered spd", "", (2, 3, 3), CORRELATIONS, ["sub2", "sub1"]),
    ("zero_diagonal.csv spd", "--unit-diagonal", (1, 3, 3), CORRELATIONS, ["zero_diagonal"]),
    ("zero_diagonal.csv spd --shrinkage 0.5", "--unit-diagonal", (1, 3, 3), CORRELATIONS, []),
    ("zero_diagonal_rounding.csv spd", "--unit-diagonal", (1, 3, 3), CORRELATIONS, []),
    ("nan_diagonal.csv correlation", "--unit-diagonal", (1, 3, 3), CORRELATIONS, []),
    ("fisher_inf_diagonal.csv spd", "--fisher-z", (1, 3, 3), CORRELATIONS, []),
    ("upper_triangle_only.csv spd", "", (1, 3, 3), CORRELATIONS, []),
    ("atlas_number_labels.csv spd", "", (1, 3, 3), CORRELATIONS, []),
    ("atlas_number_labels_corner.csv spd --header", "", (1, 3, 3), CORRELATIONS, []),
    ("atlas_number_labels_corner.csv spd", "", (1, 3, 3), CORRELATIONS, []),
    ("triangle_no_diagonal.csv spd", "--triangle upper-no-diagonal", (2, 4, 4), [1, 0.3, 0.2], [1]),
    ("tensors_six.csv spd --shape 3,3", "", (2, 3, 3), [17e-4, 1e-4, 5e-5, 1e-4, 4e-4], [1]),
    ("struct.mat spd --key study.covs", "", (4, 3, 3), [2, 0.6], [1]),
    ("v73.mat spd", "", (2, 3, 3), [2, 0, 0, 0, 2], [1]),
    ("bases_from_python.mat grassmann", "--shape 5,2", (8, 5, 2), [-0.285], [0]),
    ("geomorph_p_k_n.npy kendall", "", (3, 5, 2), [], [0]),
    ("outlines_blank_separated.txt kendall", "", (3, 4, 2), [10, 12], [0]),
    ("numbered_landmarks.txt kendall", "--columns 2..3", (1, 4, 2), [10, 12], []),
    ("site_a.tps kendall --id-column image", "", (3, 4, 2), [10, 12], ["a_0.jpg"]),
    ("missing_9999.tps kendall", "--skip-invalid", (2, 4, 2), [10, 12], ["s0", "s2"]),
    ("missing_9999.tps kendall", "--missing nan", (3, 4, 2), [11, 10, 9999], ["s1"]),
    ("ansi.tps kendall", "", (3, 4, 2), [10, 12], [0]),
    ("name_after_count.tps kendall", "", (3, 4, 3), [10, 12, 1], ["S-1"]),
    ("three_columns_under_lm.tps kendall", "", (3, 4, 3), [10, 12, 1], ["s0"]),
    ("label_on_first_row_only.csv kendall", "", (2, 3, 2), [10, 12], ["s1"]),
    ("mixed_folder kendall", "", (4, 4, 3), LANDMARK, ["skull", "s0"]),
    ("morphologika.txt kendall", "", (3, 4, 3), [10, 12, 1], ["s1"]),
    ("shapes.nts kendall", "", (3, 4, 2), [10, 12], ["s1"]),
    ("landmark_editor.pts kendall", "", (1, 4, 3), LANDMARK, []),
    ("slicer_table.csv kendall --columns l,p,s --shape 4,3", "", (1, 4, 3), LANDMARK, []),
    ("slicer_table.csv kendall", "", (1, 4, 3), LANDMARK, []),
    ("named_landmarks.csv kendall", "", (1, 4, 3), LANDMARK, []),
    ("skull.fcsv kendall", "", (1, 4, 3), LANDMARK, ["skull"]),
    ("skull.mrk.json kendall", "", (1, 4, 3), LANDMARK, ["skull"]),
]


@pytest.fixture
def load(lite_uri, capsys):
    """Imports into the collection t, and gives the status and all that was printed."""

    def run(*arguments):
        status = cli.main(["import", "t", *map(str, arguments), "--uri", lite_uri])
        return status, "".join(capsys.readouterr())

    return run


def stored(uri):
    with ManifoldClient(uri) as client:
        return {row["id"]: row for row in client.query("t")}


@pytest.mark.parametrize(
    ("line", "advice", "shape", "start", "ids"), CASES, ids=[c[0] for c in CASES]
)
def test_each_gives_its_right_result(load, lite_uri, line, advice, shape, start, ids):
    file, kind, *options = line.split()
    arguments = [SAMPLES / file, "--manifold", kind, *options]
    status, printed = load(*arguments)
    if advice:
        assert status == 1
        assert f"`{advice}`" in printed
        assert Path(file).name in printed
        status, printed = load(*arguments, *shlex.split(advice))
    assert status == 0, printed
    rows = stored(lite_uri)
    assert np.shape([row["point"] for row in rows.values()]) == shape
    assert rows.keys() >= set(ids)
    first = rows[ids[0] if ids else next(iter(rows))]["point"].ravel()[: len(start)]
    np.testing.assert_allclose(first, start, rtol=2e-3)
    assert json.loads(load(*arguments, *shlex.split(advice), "--json")[1])["imported"] == 0


@pytest.mark.parametrize(
    ("file", "kind", "id_", "metadata"),
    [
        ("label_on_first_row_only.csv", "kendall", "s1", {"species": "Red oak"}),
        ("ansi.tps", "kendall", 1, {"image": "espécimen_1.jpg", "scale": 0.0125}),
        ("struct.mat", "spd", 1, {"study.labels": 2}),
        ("embedding_in_a_cell.csv", "sphere", 2, {"stars": 1, "n_tokens": 17, "text": "note 2"}),
    ],
)
def test_what_is_no_coordinate_is_metadata(load, lite_uri, file, kind, id_, metadata):
    assert load(SAMPLES / file, "--manifold", kind)[0] == 0
    assert stored(lite_uri)[id_].items() >= metadata.items()


def test_a_table_beside_the_matrices_is_their_metadata(load, lite_uri):
    folder = SAMPLES / "matrices_beside_table"
    assert "participants.csv" in load(folder, "--manifold", "spd")[1]
    assert load(folder, "--manifold", "spd", "--metadata", folder / "participants.csv")[0] == 0
    row = stored(lite_uri)["sub1"]
    assert (row["point"].shape, row["point"][0, 0], row["age"]) == ((3, 3), 1.25, 31)


@pytest.mark.parametrize("at_once", [True, False])
def test_tpsdigs_numbers_are_kept_apart(load, lite_uri, tmp_path, at_once):
    a, b = SAMPLES / "site_a.tps", SAMPLES / "site_b.tps"
    for files in [[a, b], [b]] if at_once else [[a], [b], [a, b]]:
        assert load(*files, "--manifold", "kendall")[0] == 0
    found = [(row["file"], row["id_in_file"]) for row in stored(lite_uri).values()]
    assert found == [(site, n) for site in ("site_a", "site_b") for n in "012"]


def test_tables_whose_ids_collide(load, lite_uri, tmp_path):
    for name, ids in {"a": (1, 2), "b": (1, 2), "c": (5, 5)}.items():
        lines = [f"{id_},{ord(name)}.5,{n}.5\n" for n, id_ in enumerate(ids)]
        (tmp_path / f"{name}.csv").write_text("id,x,y\n" + "".join(lines))
    assert (
        load(tmp_path / "a.csv", tmp_path / "b.csv", "--manifold", "euclidean", "--renumber")[0]
        == 0
    )
    assert re.search("row 0 of .*row 1 of .*`--renumber`", load(tmp_path / "c.csv")[1])
    assert load(tmp_path / "c.csv", "--renumber")[0] == 0
    assert len(stored(lite_uri)) == 6


def test_later_files_and_queries_are_aligned_with_the_collection(load, lite_uri, tmp_path, capsys):
    first, second = sorted((SAMPLES / "regions_reordered").iterdir())
    load(first, "--manifold", "spd")
    assert cli.main(["search", "t", str(second), "--json", "--uri", lite_uri]) == 0
    assert json.loads(capsys.readouterr().out)[0]["hits"][0]["distance"] == 0
    (tmp_path / "other.csv").write_text(second.read_text().replace("B", "D"))
    assert re.search("labels D where .* B;.*`--ignore-labels`", load(tmp_path / "other.csv")[1])
    assert load(tmp_path / "other.csv", "--ignore-labels")[0] == 0


def test_a_dry_run_prints_the_plan_and_makes_nothing(load, lite_uri):
    status, printed = load(SAMPLES / "ann.hdf5", "--manifold", "sphere", "--dry-run")
    assert (status, Path(lite_uri).exists()) == (0, False)
    assert re.search(r"points +3 of shape \(3,\), from train", printed)
    assert re.search(r"left out +distances .*neighbors .*test", printed)


@pytest.mark.parametrize(
    "line",
    [
        "vectors.fvecs sphere --columns a",
        "words.vec sphere --fisher-z",
        "shapes.nts kendall --id-column image",
        "zero_diagonal.csv spd --curves",
        "v73.mat spd --no-header",
    ],
)
def test_an_option_that_does_not_apply_is_refused(load, line):
    file, kind, *options = line.split()
    assert f"{options[0]} does not apply" in load(SAMPLES / file, "--manifold", kind, *options)[1]


def test_slicers_two_coordinate_systems_agree(tmp_path):
    lps = read(SAMPLES / "skull.fcsv", "kendall")[0]
    for name in ("skull.fcsv", "skull.mrk.json", "slicer_table.csv"):
        text = (SAMPLES / name).read_text().replace("LPS", "RAS").replace("l,p,s", "r,a,s")
        (tmp_path / name).write_text(text)
        np.testing.assert_array_equal(read(tmp_path / name, "kendall")[0] * [-1, -1, 1], lps)


def test_json_in_either_layout_and_a_workbook_with_notes(tmp_path):
    rows = [{"id": n, "v": [n, "0.5"], "tags": ["a"]} for n in range(3)]
    lines = "".join(json.dumps(row) + "\n" for row in rows)
    for text in (json.dumps(rows), json.dumps(rows, indent=1), f"# made in May\n{lines}"):
        (tmp_path / "a.jsonl").write_text(text)
        assert read(tmp_path / "a.jsonl", "euclidean")[0].tolist() == [[0, 0.5], [1, 0.5], [2, 0.5]]
    book = openpyxl.load_workbook(SAMPLES / "vectors.xlsx")
    book.create_sheet("Read me", 0).append(["Made in May"])
    book.save(tmp_path / "a.xlsx")
    assert read(tmp_path / "a.xlsx", "sphere", key="Sheet1")[0][0].tolist() == VECTOR


def test_trajectories(tmp_path, rng):
    turns, places = Rotation.from_quat(rng.normal(size=(5, 4))), rng.normal(size=(5, 3))
    poses = np.dstack([turns.as_matrix(), places])
    np.savetxt(tmp_path / "kitti.txt", poses.reshape(5, 12))
    tum = np.column_stack([1305031102.175 + np.arange(5), places, turns.as_quat()])
    np.savetxt(tmp_path / "bare.txt", tum, "%.9f")
    comments = "ground truth trajectory\nfile: 'a.bag'\ntimestamp tx ty tz qx qy qz qw"
    np.savetxt(tmp_path / "tum.txt", tum, "%.9f", header=comments)
    np.save(tmp_path / "whole.npy", np.hstack([poses, np.tile([0, 0, 0, 1], (5, 1, 1))]))
    for path in tmp_path.iterdir():
        order = {"quaternion": "xyzw"} if path.stem == "bare" else {}
        np.testing.assert_allclose(read(path, "pose", **order)[0], poses, atol=1e-8)
        np.testing.assert_allclose(read(path, "rotation", **order)[0], poses[:, :, :3], atol=1e-8)
    assert read(tmp_path / "bare.txt", "pose", quaternion="xyzw")[2][1] == {
        "timestamp": 1305031103.175
    }


@pytest.mark.parametrize(
    ("order", "entries"),
    [
        ("upper", [0, 1, 2, 4, 5, 8]),
        ("lower", [0, 3, 4, 6, 7, 8]),
        ("diagonal-first", [0, 4, 8, 1, 2, 5]),
    ],
)
def test_diffusion_tensors_from_nifti(tmp_path, order, entries):
    tensor, volume = np.array([[9.0, 1, 2], [1, 8, 3], [2, 3, 7]]), np.zeros((2, 3, 4, 6))
    volume[1, 2, 3] = volume[0, 1, 0] = tensor.ravel()[entries]
    nibabel.save(nibabel.Nifti1Image(volume, np.eye(4)), path := tmp_path / "dti.nii.gz")
    with pytest.raises(InvalidInputError, match=f"`--triangle {order}`"):
        read(path, "spd")
    points, _, metadata = read(path, "spd", triangle=order)
    np.testing.assert_array_equal(points, [tensor] * 2)
    assert metadata[1] == {"i": 1, "j": 2, "k": 3}


def test_printing_in_a_narrow_locale(load, lite_uri):
    load(SAMPLES / "accents.csv", "--manifold", "euclidean")
    narrow = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [
        sys.executable,
        "-m",
        "manifold_milvus",
        "search",
        "t",
        "--id",
        "a",
        "--field",
        "site",
    ]
    done = subprocess.run(
        [*command, "--uri", lite_uri], env=os.environ | narrow, capture_output=True
    )
    assert (done.returncode, done.stderr) == (0, b"")
    assert re.search(rb"b[ |]+0.2236.*Zo\\xeb Hill", done.stdout)


TEXTS = {
    file: kind
    for file, kind, *_ in (case[0].split() for case in CASES)
    if getattr(FORMATS.get(Path(file).suffix), "is_text", False) and not file.endswith("xlsx")
}


@pytest.mark.parametrize("file", TEXTS)
def test_a_fuzzed_file_gives_points_or_an_error_that_was_meant(tmp_path, file):
    """Past ``File.chunks``, which would dress any slip of a parser as an error of the file."""
    draw, path, clean = random.Random(0), tmp_path / file, (SAMPLES / file).read_text("cp1252")
    pieces = [
        *clean.splitlines(True),
        "LM=0\n",
        "1e999",
        "\x1a",
        "=",
        "٣",
        '"',
        "\n",
        ",",
        " ",
        "#",
    ]
    family = {"kendall": "landmarks", "spd": "square", "correlation": "square"}.get(TEXTS[file])
    reader = FORMATS[path.suffix].read
    for _ in range(60):
        text = clean
        for _ in range(draw.randint(1, 3)):
            start = draw.randint(0, len(text))
            text = text[:start] + draw.choice(pieces) + text[start + draw.randint(0, 12) :]
        path.write_text(text, "utf-8")
        with suppress(InvalidInputError, json.JSONDecodeError):
            for chunk in reader(
                path, WantedPoints(rank=2 if family else 1, family=family or "other")
            ):
                assert chunk.points.ndim > 1
                assert len(chunk.ids or chunk.points) == len(chunk.points)


def write(folder, **texts):
    for name, text in texts.items():
        (folder / f"{name}.csv").write_text(text.replace(" ", "\n"))
    return [folder / f"{name}.csv" for name in texts]


def test_a_mended_file_replaces_no_row_of_another(load, lite_uri, tmp_path):
    a, b = write(tmp_path, a="id,x,y 1,1.5,1 2,2.5,2", b="id,x,y 1,3.5,3 2,4.5,4")
    load(a, b, "--manifold", "euclidean", "--renumber")
    write(tmp_path, b="id,x,y 1,3.5,3 2,9.5,4")
    assert "`--renumber`" in load(b, "--upsert")[1]
    assert load(b, "--upsert", "--renumber")[0] == 0
    assert [row["point"][0] for row in stored(lite_uri).values()] == [1.5, 2.5, 3.5, 9.5]


def test_what_would_lose_rows_is_refused(load, tmp_path):
    twins = write(tmp_path, a="x,y 1,2 3,4", b="x,y 1,2 3,4")
    assert "is a copy of" in load(*twins, "--manifold", "euclidean")[1]
    (quoted,) = write(tmp_path, c='id,x,y,note a,1,2,ok b,3,4,"big c,5,6,ok d,7,8,ok')
    assert "line 3 has an unmatched quote" in load(quoted, "--manifold", "euclidean")[1]


def test_named_landmarks_are_aligned_across_files_and_blocks(tmp_path):
    write(tmp_path, a="eye_x,eye_y,ear_x,ear_y,lip_x,lip_y 1,2,3,4,5,9")
    write(tmp_path, b="lip_y,lip_x,eye_x,eye_y,ear_x,ear_y 9,5,1,2,3,4")
    write(tmp_path, c="ear,3,4 eye,1,2 lip,5,9  lip,5,9 eye,1,2 ear,3,4")
    assert read(tmp_path, "kendall")[0].tolist() == [[[1, 2], [3, 4], [5, 9]]] * 4
