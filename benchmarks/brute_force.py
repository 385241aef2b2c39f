"""The plain NumPy searches that a user would write: all distances, then the ten smallest.

Each takes the points, does once what does not depend on the query, and returns a function from a
stack of queries to a table of anything that rises with the distance.
"""

import numpy as np
from scipy.spatial.transform import Rotation


def top(table, k=10):
    rows = np.argpartition(table, k, axis=1)[:, :k]
    return np.take_along_axis(rows, np.take_along_axis(table, rows, 1).argsort(axis=1), 1)


def euclidean(points, prepare=lambda x: x):
    vectors = prepare(points)
    squares = np.sum(vectors**2, axis=1)
    return lambda queries: squares - 2 * prepare(queries) @ vectors.T


def sphere(points):
    units = points / np.linalg.norm(points, axis=1, keepdims=True)
    return lambda queries: -queries @ units.T


def hyperbolic(points):
    squares = np.sum(points**2, axis=1)

    def table(queries):
        gaps = squares - 2 * queries @ points.T + np.sum(queries**2, axis=1)[:, None]
        return gaps / (1 - squares)

    return table


def _logs(matrices):
    values, vectors = np.linalg.eigh(matrices)
    return (vectors * np.log(values)[:, None]) @ vectors.conj().swapaxes(1, 2)


def shrunk(search, shrinkage):
    def prepared(points):
        weights = np.where(np.eye(points.shape[-1]), 1, 1 - shrinkage)
        table = search(points * weights)
        return lambda queries: table(queries * weights)

    return prepared


def spd(points):
    def one(query):
        whitener = np.linalg.inv(np.linalg.cholesky(query))
        return np.sum(
            np.log(np.linalg.eigvalsh(whitener @ points @ whitener.conj().T)) ** 2, axis=1
        )

    return lambda queries: np.array([one(query) for query in queries])


def log_euclidean(points):
    return euclidean(points, lambda x: _logs(x).reshape(len(x), -1))


def correlation(points):
    rows, columns = np.triu_indices(points.shape[1], 1)
    return euclidean(points, lambda x: _logs(x)[:, rows, columns])


def wasserstein(points):
    traces = np.trace(points, axis1=1, axis2=2)

    def one(query):
        factor = np.linalg.cholesky(query)
        return traces - 2 * np.sqrt(np.linalg.eigvalsh(factor.T @ points @ factor)).sum(axis=1)

    return lambda queries: np.array([one(query) for query in queries])


def product(points):
    tables = [spd(factor) for factor in points.swapaxes(0, 1)]
    return lambda queries: sum(table(queries[:, n]) for n, table in enumerate(tables))


def _overlaps(points):
    """XᵀY for each query and point, by one matrix product."""
    count, n, k = points.shape
    columns = points.swapaxes(1, 2).reshape(-1, n)

    def table(queries):
        products = queries.swapaxes(1, 2).reshape(-1, n) @ columns.T
        return products.reshape(len(queries), k, count, k).swapaxes(1, 2)

    return table


def grassmann(points, chordal=False):
    overlaps = _overlaps(np.linalg.qr(points).Q)

    def table(queries):
        products = overlaps(np.linalg.qr(queries).Q)
        if chordal:
            return -np.sum(products**2, axis=(2, 3))
        return np.sum(np.arccos(np.linalg.svd(products, compute_uv=False).clip(max=1)) ** 2, axis=2)

    return table


def _centred(shapes, size=False):
    centred = shapes - shapes.mean(axis=1, keepdims=True)
    return centred if size else centred / np.linalg.norm(centred, axis=(1, 2), keepdims=True)


def kendall(points, size=False):
    shapes = _centred(points, size) @ [1, 1j]
    squares = np.sum(np.abs(shapes) ** 2, axis=1)
    return lambda queries: squares - 2 * np.abs((_centred(queries, size) @ [1, -1j]) @ shapes.T)


def kendall_3d(points):
    overlaps = _overlaps(_centred(points))

    def table(queries):
        products = overlaps(_centred(queries))
        values = np.linalg.svd(products, compute_uv=False)
        return -values[..., :2].sum(axis=2) - np.sign(np.linalg.det(products)) * values[..., 2]

    return table


def rotation(points):
    quaternions = Rotation.from_matrix(points).as_quat()
    return lambda queries: -np.abs(Rotation.from_matrix(queries).as_quat() @ quaternions.T)


def pose(points):
    cosines, places = rotation(points[:, :, :3]), euclidean(points[:, :, 3])
    return lambda q: (2 * np.arccos((-cosines(q[:, :, :3])).clip(max=1))) ** 2 + places(q[:, :, 3])


def by_distance(manifold):
    """For distances that nobody would write themselves."""
    return lambda points: lambda queries: manifold.distance(queries[:, None], points)
