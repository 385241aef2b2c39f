"""From numbers as files hold them to whole points: triangles, poses and missing landmarks."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

import numpy as np

from manifold_milvus.arrays import Array
from manifold_milvus.descriptors import correlation_matrices
from manifold_milvus.formats import poses
from manifold_milvus.formats.chunks import Chunk, FileError
from manifold_milvus.formats.limits import LARGEST_TEXT_BYTES, checked_chunk_rows, require_size
from manifold_milvus.formats.names import choices, listed
from manifold_milvus.formats.options import Shape, Triangle, WantedPoints

_MISSING_CODES = (9999, -9999, -999, 99999, -99999)


def row_shape(width: int, wanted: WantedPoints) -> Shape | None:
    """The shape of a point that is written as one row of ``width`` numbers."""
    if wanted.triangle:
        n = math.isqrt(2 * width)
        shape = (n + 1, n + 1) if wanted.triangle.endswith("no-diagonal") else (n, n)
        return shape if n * (n + 1) == 2 * width and wanted.fits(shape) else None
    if wanted.euler:
        return wanted.shape if width in (3, 6) else None
    if wanted.has_rotation_matrix and width in (7, 12, 16):
        return 3, 4
    side = math.isqrt(width)
    found = wanted.shape or ((side, side) if wanted.family == "square" else (width,))
    return found if math.prod(found) == width and wanted.fits(found) else None


def from_rows(path: Path, rows: Array, wanted: WantedPoints) -> Array:
    if (shape := row_shape(rows.shape[1], wanted)) is None:
        raise no_points(path, f"has {rows.shape[1]} numbers a row", rows.shape[1], wanted)
    if wanted.triangle:
        return _from_triangles(rows, shape[0], wanted.triangle)
    if wanted.euler:
        return poses.from_angles(path, rows, wanted)
    if wanted.has_rotation_matrix and rows.shape[1] == 7:
        return rows  # ``completed`` reads the quaternion
    if rows.shape[1] > math.prod(shape):  # a pose with its last row
        shape = 4, 4
    return rows.reshape(len(rows), *shape)


def no_points(path: Path, found: str, width: int, wanted: WantedPoints) -> FileError:
    """With the options, if any, under which rows of ``width`` numbers would be points."""
    orders = get_args(Triangle)
    advice = "; check the manifold, and which numbers belong to a point"
    if wanted.family == "square":
        usable = [o for o in orders if row_shape(width, replace(wanted, triangle=o))]
        if usable and width > 1:
            advice = f"; if each is a triangle, row by row, pass {choices('--triangle', usable)}"
    elif wanted.family == "rotation" and width == 4:
        advice = "; for quaternions, pass `--set form=quaternion`"
    elif wanted.family == "pose":
        advice = "; a pose is a position and a quaternion, or a 3 × 4 or 4 × 4 matrix"
    elif wanted.rank == 2 and not wanted.shape:
        shapes = [f"{width // n},{n}" for n in (2, 3) if width % n == 0 and width > n * n]
        if shapes:
            advice = f"; if each row is a point, pass {choices('--shape', shapes)}"
    return FileError(path, f"{found}, which is no set of {wanted}{advice}")


def completed(path: Path, chunk: Chunk, wanted: WantedPoints) -> Chunk:
    if chunk.partitions is not None:  # an export's are whole already
        return chunk
    if wanted.has_rotations:
        return poses.completed_rotations(path, chunk, wanted)
    if chunk.points.ndim != 3:
        return chunk
    if wanted.has_landmarks:
        return with_missing_named(chunk, missing_codes(wanted))
    if wanted.family == "square" and chunk.points.shape[1] == chunk.points.shape[2]:
        return _whole_matrices(chunk, wanted)
    return chunk


def missing_codes(wanted: WantedPoints, *of_the_format: float) -> Sequence[float]:
    return (*_MISSING_CODES, *of_the_format) if wanted.missing is None else [wanted.missing]


def with_missing_named(chunk: Chunk, codes: Sequence[float]) -> Chunk:
    points, problems = chunk.points, dict(chunk.problems)
    coded = np.isin(points[..., 0], codes) & (points == points[..., :1]).all(axis=-1)
    missing = coded | np.isnan(points).any(axis=-1)
    for row in np.flatnonzero(missing.any(axis=1)).tolist():
        problem = f"is missing the landmarks {(np.flatnonzero(missing[row]) + 1).tolist()[:20]}"
        if coded[row].any():
            problem += (
                f", marked {points[row, coded[row].argmax(), 0]:g} (if real: `--missing nan`)"
            )
        problems.setdefault(row, f"{problem}; estimate them or leave the specimen out")
    return replace(chunk, problems=problems)


def _from_triangles(rows: Array, n: int, order: str) -> Array:
    offset = int(order.endswith("no-diagonal") or order == "diagonal-first")
    i, j = np.tril_indices(n, -offset) if order.startswith("lower") else np.triu_indices(n, offset)
    if order == "diagonal-first":
        i, j = (np.append(np.arange(n), side) for side in (i, j))
    matrices = np.ones((len(rows), n, n), np.result_type(rows, np.float32))
    matrices[:, j, i], matrices[:, i, j] = rows.conj(), rows
    return matrices


def _whole_matrices(chunk: Chunk, wanted: WantedPoints) -> Chunk:
    if wanted.unit_diagonal or wanted.fisher_z:
        step = ", as tanh z" if wanted.fisher_z else ""
        points = correlation_matrices(chunk.points, fisher_z=wanted.fisher_z)
        account = f"{chunk.points_from}{step}, with 1 on the diagonal"
        return replace(chunk, points=points, points_from=account)
    chunk = _mirrored(chunk)
    problems = {**chunk.problems, **_blank_diagonals(chunk.points), **_missing_regions(chunk)}
    return replace(chunk, problems=problems)


def _mirrored(chunk: Chunk) -> Chunk:
    """A triangle that is all 0 or NaN takes the values of the other."""
    points, account = chunk.points, chunk.points_from
    lower = np.tri(points.shape[1], k=-1, dtype=bool)
    for side, corner in ((lower, points[:, -1, 0]), (lower.T, points[:, 0, -1])):
        if not ((corner == 0) | np.isnan(corner)).any():
            continue
        blank = (points == 0) | np.isnan(points)
        is_half = blank[:, side].all(axis=1) & ~blank[:, side.T].all(axis=1)
        if is_half.any():
            points = np.where(is_half[:, None, None] & side, points.conj().swapaxes(1, 2), points)
            account += ", with one filled triangle mirrored"
    return replace(chunk, points=points, points_from=account)


def _blank_diagonals(points: Array) -> dict[int, str]:
    diagonals, problems = np.einsum("nii->ni", points), {}
    is_rounding = np.abs(diagonals) < 1e-12 * np.abs(points[:, :1, -1])
    is_blank = ~np.isfinite(diagonals) | (diagonals == 0) | is_rounding
    for row in np.flatnonzero(is_blank.all(axis=1)).tolist():
        others = points[row][np.tril_indices(points.shape[1], -1)]
        if np.isfinite(others).all() and others.any():
            problems[row] = (
                f"has {diagonals[row, 0]:.0f} all over its diagonal; for correlations pass "
                "`--unit-diagonal`, and for their Fisher z `--fisher-z`"
            )
    return problems


def _missing_regions(chunk: Chunk) -> dict[int, str]:
    size, problems = chunk.points.shape[1], {}
    is_absent: Array = np.all(np.isnan(chunk.points) | np.eye(size, dtype=bool), axis=2)
    for row in np.flatnonzero(is_absent.any(axis=1) & ~is_absent.all(axis=1)).tolist():
        names = chunk.labels or [str(place + 1) for place in range(size)]
        absent = listed([names[place] for place in np.flatnonzero(is_absent[row]).tolist()])
        problems[row] = f"is missing the region {absent}; leave it out of every matrix"
    return problems


def stacked(
    path: Path, points: Sequence[Any], *, outlines: bool = False
) -> tuple[Array, dict[int, str]]:
    """One array, and what is wrong with the points that are not of the usual shape.

    A short outline repeats its last vertex, which changes nothing.
    """
    arrays = [np.asarray(point, float) for point in points]
    usual = Counter(array.shape for array in arrays).most_common(1)[0][0]
    if outlines:
        usual = (max(map(len, arrays)), *usual[1:])
    checked_chunk_rows(path, usual)
    require_size(path, 8 * len(arrays) * int(np.prod(usual)), 4 * LARGEST_TEXT_BYTES)
    stack, problems = np.full((len(arrays), *usual), np.nan), {}
    for row, array in enumerate(arrays):
        if outlines and len(array):
            array = array[np.arange(usual[0]).clip(max=len(array) - 1)]
        if array.shape == usual:
            stack[row] = array
        else:
            problems[row] = f"has shape {array.shape}, and most have {usual}; mend or drop it"
    return stack, problems
