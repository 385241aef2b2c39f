import numpy as np
import pytest
from scipy import sparse
from scipy.spatial.distance import cdist

from manifold_milvus import Euclidean, Grassmann
from manifold_milvus.adapters import fit_adapter
from manifold_milvus.search.neighbours import Neighbours
from manifold_milvus.spectral import graph
from manifold_milvus.spectral.eigen import eigenvalues_above, leading_eigenpairs
from manifold_milvus.spectral.pooling import pooling_weights
from manifold_milvus.spectral.ranking import hold_places


def dense_adjacency(distances, k, backbone=0.3):
    """The documented graph, written out on dense matrices."""
    ranks = (distances + np.diag(np.full(len(distances), np.inf))).argsort().argsort()
    weights = np.maximum((ranks < k) & (k > ranks.T), backbone * ((ranks < 3) | (ranks.T < 3)))
    degrees = np.maximum(weights.sum(axis=1), 1e-300)
    return weights / np.sqrt(degrees[:, None]) / np.sqrt(degrees)


def graph_of(manifold, points, k, backbone=True):
    adapter, points = fit_adapter(manifold, points)[0], manifold.prepare(points)
    nodes = graph.find_nodes(adapter, points, k, graph.copy_tolerance(adapter, points), None)
    return nodes.of_row, graph.adjacency(nodes.neighbours, k, backbone).toarray()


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
    assert pooling_weights(items, descriptors, "sum").tolist() == [1] * 5
    np.testing.assert_allclose(pooling_weights(items, descriptors, "gmp"), [0.25] * 3 + [0.5] * 2)


def test_held_rows_come_no_later_than_their_places():
    def hits(ids, values):
        return Neighbours(*map(np.array, (ids, values, [len(ids)], [False], [0])))

    ranked, plain = hits([10, 11, 12, 13], [4.0, 3, 2, 1]), hits([7, 99, 13, 8, 10], range(5))
    held = hold_places(ranked, plain, np.array([False, True, True, False, True]), limit=5)
    assert held.ids.tolist() == [10, 99, 13, 11, 12]
    assert held.values.tolist() == [4, 3, 3, 3, 2]
