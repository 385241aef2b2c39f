import numpy as np
import pytest
from scipy import sparse, stats
from scipy.spatial import cKDTree
from scipy.spatial.distance import cdist
from sklearn.metrics import ndcg_score

from manifold_milvus import Euclidean, Grassmann, Snapshot
from manifold_milvus.adapters import fit_adapter
from manifold_milvus.search.vector_index import GraphIndex
from manifold_milvus.spectral import graph
from manifold_milvus.spectral.eigen import eigenvalues_above, leading_eigenpairs
from manifold_milvus.spectral.pooling import pooling_weights, weights_of_rows
from manifold_milvus.spectral.quality import Judged, relevance
from manifold_milvus.spectral.ranking import keeping_places


def dense_adjacency(distances, k, backbone=0.3):
    """The documented graph, written out on dense matrices."""
    ranks = (distances + np.diag(np.full(len(distances), np.inf))).argsort().argsort()
    weights = np.maximum((ranks < k) & (k > ranks.T), backbone * ((ranks < 3) | (ranks.T < 3)))
    degrees = np.maximum(weights.sum(axis=1), 1e-300)
    return weights / np.sqrt(degrees[:, None]) / np.sqrt(degrees)


def graph_of(manifold, points, k, backbone=True):
    adapter, points = fit_adapter(manifold, points)[0], manifold.prepare(points)
    tolerance = graph.copy_tolerance(adapter, points)
    of_row, nearest = graph.find_nodes(adapter, points, k, tolerance, None)
    return of_row, graph.adjacency(nearest, k, backbone).toarray()


@pytest.mark.parametrize("backbone", [True, False])
def test_the_graph_is_the_documented_one(backbone, rng):
    points = rng.normal(size=(200, 12))
    _, found = graph_of(Euclidean(n=12), points, 6, backbone=backbone)
    expected = dense_adjacency(cdist(points, points), 6, 0.3 * backbone)
    np.testing.assert_allclose(found, expected)


def test_copies_share_a_node_even_in_another_basis(rng):
    bases = rng.normal(size=(50, 6, 2))
    copies = np.concatenate([bases[[3] * 30], bases[7] @ rng.normal(size=(30, 2, 2))])
    plain, crowded = (
        graph_of(Grassmann(n=6, k=2), p, 5) for p in (bases, np.concatenate([bases, copies]))
    )
    assert crowded[0].tolist() == [*range(50), *[3] * 30, *[7] * 30]
    np.testing.assert_allclose(crowded[1], plain[1])


def test_the_eigensolver_finds_repeated_eigenvalues(rng):
    """Twelve equal components repeat every eigenvalue twelve times."""
    points = rng.normal(size=(200, 2))
    piece = dense_adjacency(cdist(points, points), 8)
    adjacency = sparse.block_diag([sparse.csr_array(piece)] * 12, format="csr")
    values, vectors = leading_eigenpairs(adjacency, 48, alpha=0.99)
    np.testing.assert_allclose(values, np.repeat(np.linalg.eigvalsh(piece)[:-5:-1], 12), atol=1e-4)
    np.testing.assert_allclose(vectors.T @ vectors, np.eye(48), atol=1e-3)
    assert np.linalg.norm(adjacency @ vectors - vectors * values, axis=0).max() < 2e-3
    slow = 12 * np.sum(np.linalg.eigvalsh(piece) > 0.88)
    assert eigenvalues_above(adjacency, 0.88) == pytest.approx(slow, rel=0.15)


def test_generalised_max_pooling_discounts_repeated_regions():
    descriptors = np.array([[1, 0], [2, 0], [3, 0], [0, 1], [0, 5]])
    items = np.array([0, 0, 0, 0, 1])
    assert weights_of_rows(None, descriptors, items, "sum").tolist() == [1] * 5
    np.testing.assert_allclose(pooling_weights(items, descriptors), [0.25] * 3 + [0.5] * 2)


def test_fixed_columns_keep_their_places_and_scores_never_rise():
    scores = np.array([[1, -np.inf, 3, -np.inf, 2], [-np.inf, 5, 6, 7, 8]])
    order, along = keeping_places(np.argsort(-scores), scores, scores == -np.inf)
    assert order.tolist() == [[2, 1, 4, 3, 0], [0, 4, 3, 2, 1]]
    assert along.tolist() == [[3, 3, 2, 2, 1], [8, 8, 7, 6, 5]]


def test_measures_are_those_of_scikit_learn(rng):
    relevant = [rng.choice(50, size, replace=False) for size in (1, 3, 12, 30)]
    hits = [rng.permutation(50) for _ in relevant]
    ndcg, recall, reciprocal_rank = Judged.by_ids(hits, relevant, 10).measures
    for query, (found, wanted) in enumerate(zip(hits, relevant, strict=True)):
        right = np.isin(found, wanted)
        assert ndcg[query] == pytest.approx(100 * ndcg_score([right], [-np.arange(50)], k=10))
        assert recall[query] == pytest.approx(100 * right[:10].sum() / len(wanted))
        assert reciprocal_rank[query] == pytest.approx(
            100 * right[:10].any() / (right.argmax() + 1)
        )


def test_the_interval_is_that_of_a_paired_test(rng):
    plain, spectral = rng.normal(size=(2, 3, 40))
    expected = stats.ttest_rel(spectral[0], plain[0]).confidence_interval()
    assert relevance(plain, spectral, 10)["interval"]["ndcg"] == pytest.approx(list(expected))


def test_the_graph_of_a_large_build_is_approximate_and_nearly_right(rng, monkeypatch):
    """Ten dimensions are too many for a tree, so above 100,000 nodes HNSW finds the neighbours."""
    points, used = rng.normal(size=(100_500, 10)), []
    nearest = GraphIndex.nearest
    monkeypatch.setattr(GraphIndex, "nearest", lambda *a: used.append(1) or nearest(*a))
    local = Snapshot.of(Euclidean(n=10), points)
    assert local.build_spectral(rank=2, alpha=0.5, neighbours=5)["nodes"] == len(points)
    assert used

    some = rng.choice(len(points), 300, replace=False)
    truth = cKDTree(points).query(points[some], 4)[1][:, 1:]
    adjacency = local._build.index.adjacency
    assert np.mean(adjacency[some.repeat(3), truth.ravel()] > 0) > 0.99
    assert local.search(points[some], limit=15, rerank="spectral").ids.shape == (300, 15)
