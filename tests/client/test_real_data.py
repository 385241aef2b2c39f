import numpy as np
import pytest
from scipy.linalg import subspace_angles

from manifold_milvus import (
    SPD,
    Elastic,
    Grassmann,
    Hyperbolic,
    InvalidPointError,
    Kendall,
    ManifoldClient,
    descriptors,
)
from tests import oracles
from tests.oracles import assert_brute_force


def shrunk(queries, points):
    return oracles.spd(*(0.95 * side + 0.05 * np.eye(116) for side in (queries, points)))


SETS = {
    "brodatz": lambda data: (SPD(n=5), data.brodatz()["train"], oracles.spd),
    "fgnet": lambda data: (Grassmann(n=68, k=2), data.fgnet()[0], oracles.grassmann),
    "ssvep": lambda data: (SPD(n=24), data.ssvep()["covs"].astype(float), oracles.spd),
    "eth80": lambda data: (Grassmann(n=256, k=5), data.eth80(16), oracles.grassmann),
    "fmri": lambda data: (SPD(n=116, shrinkage=0.05), data.fmri(), shrunk),
    "csphd": lambda data: (Hyperbolic(n=10), data.hyperbolic("ca-CSphd_10"), oracles.hyperbolic),
    "diseasome": lambda data: (
        Hyperbolic(n=50),
        data.hyperbolic("bio-diseasome_50"),
        oracles.hyperbolic,
    ),
    "trilobites": lambda data: (Kendall(n_landmarks=16), data.trilobites(), oracles.kendall),
    "motions": lambda data: (
        Grassmann(n=18, k=3),
        descriptors.arma_subspace(data.basic_motions(), order=3),
        oracles.grassmann,
    ),
}


@pytest.mark.parametrize("dataset", SETS)
def test_default_search_equals_brute_force(uri, name, data, dataset, rng):
    manifold, everything, oracle = SETS[dataset](data)
    queries, points = np.split(rng.permutation(everything), [8])
    ids, distances = np.arange(len(points)), oracle(queries, points)
    with ManifoldClient(uri) as client:
        client.create_collection(name, manifold, sample=points)
        client.insert(name, points, ids, {"third": ids % 3})
        assert_brute_force(client.search(name, queries), distances, 10)
        filtered = np.where(ids % 3 != 0, distances, np.inf)
        assert_brute_force(client.search(name, queries, "third != 0"), filtered, 10)

        nearest = np.unique(distances.argmin(axis=1))
        client.delete(name, nearest)
        distances[:, nearest] = np.inf
        moved = np.setdiff1d(np.argsort(distances)[:, 0], nearest)[:4]
        client.upsert(name, points[nearest[:1].repeat(len(moved))], moved)
        distances[:, moved] = oracle(queries, points[nearest[:1]])
    with ManifoldClient(uri) as client:
        assert_brute_force(client.search(name, queries), distances, 10)


def test_brodatz_needs_few_geodesics_and_votes_as_exhaustive_search_does(client, name, data):
    brodatz = data.brodatz()
    client.create_collection(name, SPD(n=5), sample=brodatz["train"])
    client.insert(name, brodatz["train"], range(22_200), {"label": brodatz["train_label"]})
    nearest = client.search(name, brodatz["test"], limit=1, output_fields=["label"])
    votes = nearest.vote("label", groups=np.arange(22_200) // 100)
    assert np.sum(list(votes.values()) == brodatz["test_label"][::100]) == 218
    assert nearest.certified.all()
    assert nearest.n_geodesics.mean() <= 4
    ten = client.search(name, brodatz["test"][::10], limit=10)
    assert ten.certified.all()
    assert ten.n_geodesics.mean() <= 20


def test_fgnet_leave_one_out_scores_the_papers_exhaustive_figure(client, name, data):
    shapes, subjects = data.fgnet()
    client.create_collection(name, Grassmann(n=68, k=2), sample=shapes)
    client.insert(name, shapes, range(1002))
    results = client.search(name, ids=range(1002), limit=1)
    assert np.sum(subjects[results.ids[:, 0]] == subjects) == 225
    assert results.certified.all()
    assert results.n_geodesics.mean() <= 6


def test_eth80_gets_the_projector_and_its_recall(client, name, data, rng):
    queries, points = np.split(rng.permutation(data.eth80()), [50])
    assert (
        client.create_collection(name, Grassmann(n=1024, k=5), sample=points)["vector"]
        == "projector"
    )
    client.insert(name, points, range(1950))
    cosines = np.linalg.svd(
        np.einsum("qnk,pnl->qpkl", queries, points, optimize=True), compute_uv=False
    )
    distances = np.linalg.norm(np.arccos(cosines.clip(max=1)), axis=-1)
    assert distances[0, 0] == pytest.approx(np.linalg.norm(subspace_angles(queries[0], points[0])))
    assert_brute_force(client.search(name, queries[:5]), distances[:5], 10)
    found = client.search(name, queries, candidates=40).ids
    assert (
        np.mean([np.isin(a, b) for a, b in zip(found, np.argsort(distances)[:, :10], strict=True)])
        >= 0.98
    )


def test_singular_connectomes_are_refused_with_the_remedy(lite, data):
    matrices = data.fmri()
    for sample in (matrices, matrices[:1], matrices[100:101]):
        with pytest.raises(InvalidPointError, match=r"row 0 .*eigenvalue.*shrinkage"):
            lite.create_collection("c", SPD(n=116), sample=sample)


def test_mosquito_wings_are_found_again_when_turned_and_redigitised(lite, data):
    outlines = data.mosquito_outlines()[:60]
    shapes = descriptors.elastic_shape(outlines, 48)
    lite.create_collection("c", Elastic(n_points=48), sample=shapes)
    lite.insert("c", shapes, range(60))
    again = 3 * np.roll(outlines[:5], 31, axis=1)[:, ::-1] @ [[0, 1], [-1, 0]]
    assert lite.search("c", descriptors.elastic_shape(again, 48), limit=1).ids.ravel().tolist() == [
        0,
        1,
        2,
        3,
        4,
    ]
