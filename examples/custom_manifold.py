"""A manifold of your own: the flat torus, for tuples of angles such as a molecule's dihedrals."""

import tempfile

import numpy as np

from manifold_milvus import Manifold, ManifoldClient
from manifold_milvus.testing import check_manifold


def wrap(angles):
    return (angles + np.pi) % (2 * np.pi) - np.pi


class Torus(Manifold):
    kind = "torus"  # the name under which collections store it
    n: int

    @property
    def point_shape(self):
        return (self.n,)

    @property
    def dim(self):
        return self.n

    def origin(self):
        return np.zeros(self.n)

    def log(self, base, x):
        return wrap(x - base)

    def exp(self, base, coords):
        return wrap(base + coords)

    def distance(self, x, y):
        return np.linalg.norm(wrap(x - y), axis=-1)

    def search_radius(self, distance, query_norm):
        # Until a path can cross the seam at ±π the log map is an isometry. Past it, two vectors
        # are still no further apart than the way through the pole.
        return np.where(query_norm + distance < np.pi, distance, 2 * query_norm + distance)


def main():
    torus = Torus(n=3)
    check_manifold(torus)
    angles = np.random.default_rng(0).vonmises(3.0, 2.0, size=(2000, 3))
    with tempfile.TemporaryDirectory() as folder, ManifoldClient(f"{folder}/torus.db") as client:
        client.create_collection("angles", torus, sample=angles)
        client.insert("angles", angles, ids=range(len(angles)))
        print(client.search("angles", [3.1, -3.1, 3.0], limit=3))


if __name__ == "__main__":
    main()
