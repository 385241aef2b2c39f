"""Distances and brute force that share no code with the package."""

import numpy as np
from pyriemann.geometry.distance import pairwise_distance
from scipy.linalg import orthogonal_procrustes, subspace_angles


def covariances(count, n=3, seed=0):
    signals = np.random.default_rng(seed).normal(size=(count, n, 2 * n + 2))
    products = signals @ signals.transpose(0, 2, 1)
    return (products + products.transpose(0, 2, 1)) / 2


def table(distance, queries, points):
    return np.array([[distance(query, point) for point in points] for query in queries])


def spd(queries, points, metric="riemann"):
    return pairwise_distance(np.asarray(queries), np.asarray(points), metric=metric)


def grassmann(queries, points):
    return table(lambda x, y: np.linalg.norm(subspace_angles(x, y)), queries, points)


def sphere(queries, points):
    x, y = (side / np.linalg.norm(side, axis=1, keepdims=True) for side in (queries, points))
    return np.arccos(np.clip(x @ y.T, -1, 1))


def hyperbolic(queries, points):
    x, y = np.asarray(queries, np.longdouble)[:, None], np.asarray(points, np.longdouble)[None]
    depths = (1 - np.sum(x**2, axis=-1)) * (1 - np.sum(y**2, axis=-1))
    return np.arccosh(1 + 2 * np.sum((x - y) ** 2, axis=-1) / depths).astype(float)


def kendall(queries, points, reflections=False):
    def distance(x, y):
        x, y = (shape - shape.mean(axis=0) for shape in (x, y))
        x, y = x / np.linalg.norm(x), y / np.linalg.norm(y)
        if reflections:
            cosine = orthogonal_procrustes(x, y)[1]
        elif x.shape[1] == 2:
            cosine = abs(np.vdot(x @ [1, 1j], y @ [1, 1j]))
        else:
            singular = np.linalg.svd(x.T @ y, compute_uv=False)
            cosine = singular[0] + singular[1] + np.sign(np.linalg.det(x.T @ y)) * singular[2]
        return np.arccos(min(cosine, 1))

    return table(distance, queries, points)


def assert_brute_force(results, distances, limit, ids=None, certified=True, atol=1e-7):
    """Hits are the nearest by ``distances``, where infinity marks a row that must not appear.

    Rows that tie may come in either order, so each hit is checked by its own true distance.
    """
    ids = range(distances.shape[1]) if ids is None else ids
    column = {id_: number for number, id_ in enumerate(np.asarray(ids, object).tolist())}
    assert len(results) == len(distances)
    for hits, row in zip(results, distances, strict=True):
        best = np.sort(row[np.isfinite(row)])[:limit]
        found = [hit["id"] for hit in hits]
        assert len(set(found)) == len(found) == len(best)
        np.testing.assert_allclose([hit["distance"] for hit in hits], best, rtol=1e-7, atol=atol)
        np.testing.assert_allclose(row[[column[id_] for id_ in found]], best, rtol=1e-7, atol=atol)
    assert (results.certified == certified).all()
