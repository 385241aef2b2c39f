"""Rotations and rigid poses in three dimensions. Canonical rotations are unit quaternions."""

from typing import Any, Literal

import numpy as np
from pydantic import Field
from scipy.spatial import transform

from manifold_milvus.arrays import Array, norms
from manifold_milvus.kernels.dispatch import call, compiled
from manifold_milvus.kernels.symmetric import adjoint
from manifold_milvus.manifolds.base import Manifold
from manifold_milvus.manifolds.bounds import chords
from manifold_milvus.manifolds.canonical import on_canonical
from manifold_milvus.manifolds.sphere import unit_vectors
from manifold_milvus.manifolds.validation import as_numbers, refuse

# Matrices that were printed with three or four digits stay within this.
_PRINTED = 5e-3
_IDENTITY = np.eye(3)


class Rotation(Manifold):
    """Rotations as (3, 3) matrices or, with ``form="quaternion"``, as SciPy's (x, y, z, w).

    The distance is the angle of the rotation from one to the other, so q equals −q. SciPy's
    ``Rotation`` objects are taken too.
    """

    kind = "rotation"
    form: Literal["matrix", "quaternion"] = "matrix"

    @property
    def point_shape(self) -> tuple[int, ...]:
        return (3, 3) if self.form == "matrix" else (4,)

    @property
    def dim(self) -> int:
        return 3

    def origin(self) -> Array:
        return np.eye(3) if self.form == "matrix" else np.array([0.0, 0, 0, 1])

    @on_canonical
    def log(self, base: Array, x: Array) -> Array:
        return _turns(base, x)

    @on_canonical
    def exp(self, base: Array, coords: Array) -> Array:
        return _turned(base, coords)

    @on_canonical
    def distance(self, x: Array, y: Array) -> Array:
        return _angles(x, y)

    def vector_names(self) -> tuple[str, ...]:
        return ("chordal",)

    def embed(self, x: Array) -> Array:
        return _chordal(x)

    def embedding_radius(self, distance: Array) -> Array:
        return chords(distance)

    def stretch(self, vector: str) -> float:
        return 1.0

    def facing(self, base: Array, x: Array) -> Array:
        return np.where(x @ base[:, None] < 0, -x, x)

    def recentred(self, points: Array, mean: Array) -> Array:
        return self.from_canonical(_seen_from(mean, points))

    def stack(self, points: Any) -> Array:
        method = "as_matrix" if self.form == "matrix" else "as_quat"
        return super().stack(_from_scipy(points, method))

    def check(self, points: Array, rounding: float) -> None:
        if self.form == "matrix":
            _check_matrices(points)
        else:
            refuse(~points.any(axis=-1), "is the zero quaternion, which is no rotation; drop it")

    def canonical(self, points: Array) -> Array:
        return _quaternions(points) if self.form == "matrix" else unit_vectors(points)

    def from_canonical(self, points: Array) -> Array:
        return _matrices(points) if self.form == "matrix" else points


class Pose(Manifold):
    """Rigid poses as (3, 4) matrices [R | t], with d² = (rotation_weight·angle)² + ‖Δt‖².

    ``rotation_weight``, by default 1, is the length in the unit of t that counts as much as one
    radian. (4, 4) matrices and SciPy's ``RigidTransform`` objects are taken too.
    """

    kind = "pose"
    axes = (3, 4)
    rotation_weight: float = Field(default=1.0, gt=0, lt=1e50)

    @property
    def dim(self) -> int:
        return 6

    def origin(self) -> Array:
        return np.eye(3, 4)

    @on_canonical
    def log(self, base: Array, x: Array) -> Array:
        return np.hstack([self.rotation_weight * _turns(base[:4], x[:, :4]), x[:, 4:] - base[4:]])

    @on_canonical
    def exp(self, base: Array, coords: Array) -> Array:
        turned = _turned(base[:4], coords[:, :3] / self.rotation_weight)
        return np.hstack([turned, base[4:] + coords[:, 3:]])

    @on_canonical
    def distance(self, x: Array, y: Array) -> Array:
        turns = self.rotation_weight * _angles(x[..., :4], y[..., :4])
        return np.asarray(np.hypot(turns, norms(x[..., 4:] - y[..., 4:])))

    def vector_names(self) -> tuple[str, ...]:
        return ("chordal",)

    def embed(self, x: Array) -> Array:
        return np.concatenate([self.rotation_weight * _chordal(x[:, :4]), x[:, 4:]], axis=1)

    def embedding_radius(self, distance: Array) -> Array:
        return distance

    def stretch(self, vector: str) -> float:
        return 1.0

    def recentred(self, points: Array, mean: Array) -> Array:
        positions = (points[:, 4:] - mean[4:]) @ _matrices(mean[None, :4])[0]
        return self.from_canonical(np.hstack([_seen_from(mean[:4], points[:, :4]), positions]))

    def stack(self, points: Any) -> Array:
        matrices = as_numbers(_from_scipy(points, "as_matrix"), self.point_shape)
        if matrices.shape[-2:] == (4, 4):
            refuse(
                ~are_rigid(matrices.reshape(-1, 4, 4)),
                "does not end in the row 0 0 0 1; if the position is in that row, transpose it",
            )
            matrices = matrices[..., :3, :]
        return super().stack(matrices)

    def check(self, points: Array, rounding: float) -> None:
        _check_matrices(points[:, :, :3])

    def canonical(self, points: Array) -> Array:
        return np.concatenate([_quaternions(points[:, :, :3]), points[:, :, 3]], axis=1)

    def from_canonical(self, points: Array) -> Array:
        return np.dstack([_matrices(points[:, :4]), points[:, 4:]])


def are_rigid(matrices: Array) -> Array:
    """Which of some (4, 4) matrices end in the row 0 0 0 1."""
    return np.asarray((np.abs(matrices[:, 3] - [0, 0, 0, 1]) <= _PRINTED).all(axis=1))


def _from_scipy(points: Any, method: str) -> Any:
    """One of SciPy's objects, or a list of them, as what their ``method`` gives."""
    if hasattr(points, method):
        return getattr(points, method)()
    if isinstance(points, list | tuple):
        return [getattr(one, method)() if hasattr(one, method) else one for one in points]
    return points


def _seen_from(frame: Array, quaternions: Array) -> Array:
    return np.asarray((_rotations(frame).inv() * _rotations(quaternions)).as_quat())


def _check_matrices(matrices: Array) -> None:
    errors = np.abs(adjoint(matrices) @ matrices - _IDENTITY).max(axis=(-2, -1))
    refuse(
        errors > _PRINTED,
        lambda row: (
            f"is no rotation: RᵀR is {errors[row]:.2g} away from the identity; check the order of "
            "its numbers, and take out any scale"
        ),
    )
    refuse(np.linalg.det(matrices) < 0, "is a reflection, not a rotation; flip one of its axes")


def _quaternions(matrices: Array) -> Array:
    return np.asarray(call(compiled("small").quaternions, np.ascontiguousarray(matrices, float)))


def _matrices(quaternions: Array) -> Array:
    return np.asarray(call(compiled("small").rotation_matrices, np.ascontiguousarray(quaternions)))


def _rotations(quaternions: Array) -> transform.Rotation:
    return transform.Rotation.from_quat(np.array(quaternions))  # SciPy wants it writable


def _chordal(quaternions: Array) -> Array:
    """Two such vectors are 2·sin(θ/2) apart."""
    return np.asarray(_matrices(quaternions).reshape(-1, 9) / 2**0.5)


def _angles(x: Array, y: Array) -> Array:
    apart, together = norms(x - y), norms(x + y)
    return np.asarray(4 * np.arctan2(np.minimum(apart, together), np.maximum(apart, together)))


def _turns(base: Array, x: Array) -> Array:
    return np.asarray((_rotations(base).inv() * _rotations(x)).as_rotvec())


def _turned(base: Array, turns: Array) -> Array:
    return np.asarray((_rotations(base) * transform.Rotation.from_rotvec(turns)).as_quat())
