import subprocess
import sys

import numpy as np
import pytest
from scipy.spatial.distance import pdist

from manifold_milvus import SPD, Euclidean, Kendall, admin, embedding_report, plot
from tests import oracles


@pytest.mark.parametrize(
    ("example", "expected"),
    [
        ("textures", "same neighbours: True"),
        ("embeddings", "spectral: 8"),
        ("eeg", "180 certified"),
        ("hybrid", "nDCG@10"),
        ("proof", "prove the 5 nearest"),
        ("shapes", "Lyra"),
        ("outlines", "bull's-eye"),
        ("custom_manifold", "1 certified"),
    ],
)
def test_examples_run(example, expected, tmp_path, pytestconfig):
    script = pytestconfig.rootpath / "examples" / f"{example}.py"
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert expected in done.stdout
    assert (tmp_path / "output" / f"{example}.png").exists() == (
        example in ("textures", "embeddings", "outlines", "shapes", "proof")
    )


def test_the_tangent_picture_keeps_the_distances_of_a_plane(rng):
    points = rng.normal(size=(30, 2)) @ rng.normal(size=(2, 5))
    cloud, hits, query = (
        np.asarray(marks.get_offsets())
        for marks in plot.tangent_pca(Euclidean(n=5), points, points[4], [7, 9]).collections
    )
    np.testing.assert_allclose(pdist(cloud), pdist(points))
    np.testing.assert_allclose([*hits, *query], cloud[[7, 9, 4]])


def test_pictures_show_their_reports(lite):
    points = oracles.covariances(80)
    lite.create_collection("c", SPD(n=3), sample=points)
    lite.insert("c", points)
    report = embedding_report(SPD(n=3), points)
    np.testing.assert_array_equal(
        plot.distances(report).collections[0].get_offsets()[:, 0], report.geodesic
    )
    evaluation = admin.evaluate(lite, "c")
    assert plot.recall(evaluation).lines[0].get_xydata()[0].tolist() == [
        10,
        evaluation["searches"][0]["recall"],
    ]
    stems = plot.spectrum(lite.build_spectral("c", rank=6)).collections[0].get_segments()
    assert len(stems) == 6
    np.testing.assert_allclose(stems[0], [[1, 0], [1, 1]], atol=1e-9)


def test_the_tangent_picture_tells_labels_apart(rng):
    points = rng.normal(size=(48, 2))
    classes = plot.tangent_pca(Euclidean(n=2), points, labels=np.arange(48) % 12).collections
    looks = {(*marks.get_facecolor()[0], len(marks.get_paths()[0])) for marks in classes}
    assert len(looks) == 12
    (ages,) = plot.tangent_pca(Euclidean(n=2), points, labels=points[:, 0]).collections
    assert ages.colorbar
    np.testing.assert_array_equal(ages.get_array(), points[:, 0])


def test_hits_face_their_query_and_matrices_share_one_scale(rng):
    shape, turn = rng.normal(size=(5, 2)), np.array([[0, 1], [-1, 0]])
    query, hit = plot.hits(Kendall(n_landmarks=5), shape, [7 * shape @ turn + 3]).lines
    np.testing.assert_allclose(hit.get_ydata(), query.get_ydata(), atol=1e-9)
    ax = plot.hits(SPD(n=2), np.eye(2), [np.diag([np.e, 1])])
    assert [text.get_text() for text in ax.texts] == ["query", "1"]
    assert {image.get_clim() for image in ax.images} == {(-np.e, np.e)}
