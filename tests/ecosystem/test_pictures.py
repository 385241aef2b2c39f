import matplotlib.pyplot as plt
import numpy as np
import pytest
from scipy.spatial.distance import pdist
from scipy.spatial.transform import Rotation

from manifold_milvus import (
    SPD,
    Euclidean,
    Hyperbolic,
    InvalidInputError,
    Kendall,
    Pose,
    admin,
    align,
    embedding_report,
    plot,
    tangent_pca,
)
from manifold_milvus.testing import random_points
from tests import oracles
from tests.geometry.test_shape_statistics import ELASTIC, OUTLINES

FIVE = Kendall(n_landmarks=5)
SHAPES = random_points(FIVE, 9, 0.2)


@pytest.fixture(autouse=True)
def closed_figures():
    yield
    plt.close("all")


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


def test_landmarks_are_joined_by_links_or_not_at_all():
    bare = plot.hits(FIVE, SHAPES[0], SHAPES[1:3])
    assert {line.get_linestyle() for line in bare.lines} == {"None"}
    assert not any(lines.get_segments() for lines in bare.collections)
    links = np.array([(0, 3), (3, 1)])
    ax = plot.hits(FIVE, SHAPES[0], SHAPES[1:3], links=links)
    assert len(ax.lines) == 3
    for dots, lines in zip(ax.lines, ax.collections, strict=True):
        np.testing.assert_allclose(lines.get_segments(), dots.get_xydata()[links])


def test_an_overlay_is_the_procrustes_superimposition():
    _, query, hit = (
        line.get_xydata() for line in plot.hits(FIVE, SHAPES[0], SHAPES[1], overlay=True).lines
    )
    first, second = align(FIVE, SHAPES[:2], SHAPES[0])
    size = np.linalg.norm(query - query.mean(axis=0))
    np.testing.assert_allclose((hit - query) / size, second - first, atol=1e-9)


def test_landmarks_in_space_are_seen_from_their_broad_side(rng):
    flat = rng.normal(size=(6, 3)) * [0, 1, 1]
    drawn = plot.hits(Kendall(n_landmarks=6, n_dims=3), flat, flat).lines[0].get_xydata()
    ratios = pdist(drawn) / pdist(flat)
    np.testing.assert_allclose(ratios, ratios[0])


def test_the_ends_of_an_axis_lie_over_the_mean():
    pca = tangent_pca(FIVE, SHAPES)
    under, low, mean, _, high = (line.get_xydata() for line in plot.axis_ends(pca, 1, 3).lines)
    np.testing.assert_allclose(pdist(under), pdist(mean))
    assert FIVE.distance([low, mean, high], pca.along(1, [-3, 0, 3])).max() < 1e-7
    for outline in plot.axis_ends(tangent_pca(ELASTIC, OUTLINES)).lines:
        np.testing.assert_allclose(outline.get_xydata()[0], outline.get_xydata()[-1], atol=1e-12)
    assert len(plot.axis_ends(tangent_pca(SPD(n=3), oracles.covariances(9))).images) == 3


def test_a_camera_is_seen_from_above_and_looks_along_its_way():
    angles = np.linspace(0, 6, 30)
    turns = Rotation.from_rotvec(np.outer(angles, [0, 1, 0])).as_matrix()
    places = np.column_stack([-np.cos(angles), 0.01 * angles, np.sin(angles)])
    poses = np.dstack([turns, places])
    ax = plot.trajectory(poses, poses[3], [4], links=[(0, 29)])
    arrows, links, _, hits, query = ax.collections
    ground = places[:, [0, 2]]
    np.testing.assert_allclose(ax.lines[0].get_xydata(), ground)
    np.testing.assert_allclose([arrows.U, arrows.V], [np.sin(angles), np.cos(angles)], atol=1e-9)
    np.testing.assert_allclose(links.get_segments(), [ground[[0, 29]]])
    np.testing.assert_allclose([*query.get_offsets(), *hits.get_offsets()], ground[3:5])


def test_links_in_the_disc_are_geodesics():
    plane, points = Hyperbolic(n=2), np.array([[0.8, 0.1], [-0.2, 0.9], [0, 0]])
    links, dots = plot.disc(points, links=[(0, 1)]).collections
    np.testing.assert_allclose(dots.get_offsets(), points)
    (arc,) = links.get_segments()
    np.testing.assert_allclose(arc[[0, -1]], points[:2])
    assert plane.distance(arc[:-1], arc[1:]).sum() == pytest.approx(plane.distance(*points[:2]))


@pytest.mark.parametrize("spread", [1, 12])
def test_the_disc_keeps_depths_in_proportion_and_off_the_rim(spread):
    ball = Hyperbolic(n=10)
    points = random_points(ball, 50, spread)
    ax = plot.disc(points)
    drawn = np.asarray(ax.collections[1].get_offsets())
    scales = Hyperbolic(n=2).distance([0, 0], drawn) / ball.distance(ball.origin(), points)
    stated = float(ax.get_title().split("×")[-1] or 1)
    np.testing.assert_allclose(scales, stated, rtol=0.03)
    assert np.median(np.linalg.norm(drawn, axis=1)) < 0.9


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("from 0 to 4", lambda: plot.hits(FIVE, SHAPES[0], SHAPES, links=[(1, 5)])),
        ("list of pairs", lambda: plot.hits(FIVE, SHAPES[0], SHAPES, links=[0, 1, 2])),
        ("one query", lambda: plot.hits(FIVE, SHAPES, SHAPES)),
        ("drop links", lambda: plot.hits(ELASTIC, OUTLINES[0], OUTLINES[1], links=[(0, 1)])),
        ("drop overlay", lambda: plot.hits(SPD(n=2), np.eye(2), np.eye(2), overlay=True)),
        ("trajectory", lambda: plot.hits(Pose(), np.eye(4), np.eye(4))),
        ("hits must hold", lambda: plot.disc([[0, 0.5]], hits=[1])),
        ("at least one", lambda: plot.disc(np.zeros((0, 2)))),
        ("at least one", lambda: plot.trajectory([])),
    ],
)
def test_what_cannot_be_drawn_is_refused(message, call):
    with pytest.raises(InvalidInputError, match=message):
        call()
