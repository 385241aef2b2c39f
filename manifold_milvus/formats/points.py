"""From numbers as files hold them to whole points: triangles, poses and missing landmarks."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, get_args

import numpy as np

from manifold_milvus.arrays import Array
from manifold_milvus.descriptors import correlation_matrices
from manifold_milvus.formats import poses
from manifold_milvus.formats.chunks import Chunk, Refusal, question
from manifold_milvus.formats.limits import LARGEST_TEXT_BYTES, require_size, rows_per_chunk
from manifold_milvus.formats.names import listed
from manifold_milvus.formats.options import Shape, Triangle, WantedPoints

_MISSING_CODES = (9999, -9999, -999, 99999, -99999)


def completed(chunk: Chunk, wanted: WantedPoints) -> Chunk:
    """What a reader has found, as points of the manifold."""
    if chunk.points.dtype.kind not in "biufc":
        raise Refusal(f"holds {chunk.points.dtype} values, not numbers")
    if chunk.points.ndim == 2:
        chunk = from_rows(chunk, wanted)
    shape = chunk.points.shape[1:]
    if chunk.partitions is not None:  # an export's are whole already
        return chunk
    if wanted.has_rotations:
        return poses.completed_rotations(chunk, wanted)
    if wanted.has_landmarks and len(shape) == 2:
        return with_missing_named(chunk, wanted)
    if wanted.family == "square" and len(shape) == 2 and shape[0] == shape[1]:
        return _whole_matrices(chunk, wanted)
    return chunk


def row_shape(width: int, wanted: WantedPoints) -> Shape | None:
    """The shape of a point that is written as one row of ``width`` numbers."""
    if wanted.triangle:
        n = math.isqrt(2 * width)
        shape = (n + 1, n + 1) if wanted.triangle.endswith("no-diagonal") else (n, n)
        return shape if n * (n + 1) == 2 * width and wanted.fits(shape) else None
    if wanted.euler:
        return (width,) if width in (3, 6) else None
    if wanted.has_rotation_matrix and width in (7, 12, 16):
        return (7,) if width == 7 else (width // 4, 4)
    side = math.isqrt(width)
    found = wanted.shape or ((side, side) if wanted.family == "square" else (width,))
    return found if math.prod(found) == width and wanted.fits(found) else None


def from_rows(chunk: Chunk, wanted: WantedPoints) -> Chunk:
    rows, order = chunk.points, wanted.triangle
    if (shape := row_shape(rows.shape[1], wanted)) is None:
        raise no_points(f"has {rows.shape[1]} numbers a row", rows.shape[1], wanted)
    if not order:
        return replace(chunk, points=rows.reshape(len(rows), *shape))

    n, offset = shape[0], int("diagonal" in order)
    i, j = np.tril_indices(n, -offset) if order.startswith("lower") else np.triu_indices(n, offset)
    if order == "diagonal-first":
        i, j = (np.append(np.arange(n), side) for side in (i, j))
    matrices = np.ones((len(rows), n, n), np.result_type(rows, np.float32))
    matrices[:, j, i], matrices[:, i, j] = rows.conj(), rows
    return chunk.changed(matrices, f"as the triangle {order}")


def no_points(found: str, width: int, wanted: WantedPoints) -> Refusal:
    """With the options, if any, under which rows of ``width`` numbers would be points."""
    problem = f"{found}, which is no set of {wanted}"
    orders = [o for o in get_args(Triangle) if row_shape(width, replace(wanted, triangle=o))]
    shapes = [f"{width // n},{n}" for n in (2, 3) if width % n == 0 and width > n * n]
    if wanted.family == "square" and orders and width > 1:
        return question(f"{problem}, but each may be a triangle, row by row", "--triangle", orders)
    if wanted.family == "rotation" and width == 4:
        return Refusal(f"{problem}; for quaternions, pass `--set form=quaternion`")
    if wanted.family == "pose":
        return Refusal(f"{problem}; give a position and a quaternion, or a 3 × 4 or 4 × 4 matrix")
    if wanted.family != "square" and wanted.rank == 2 and not wanted.shape and shapes:
        return question(f"{problem}, but each row may be a point", "--shape", shapes)
    return Refusal(f"{problem}; check the manifold, and which numbers belong to a point")


def with_missing_named(chunk: Chunk, wanted: WantedPoints, *codes_of_the_format: float) -> Chunk:
    codes = (*_MISSING_CODES, *codes_of_the_format) if wanted.missing is None else wanted.missing
    points, problems = chunk.points, dict(chunk.problems)
    coded = np.isin(points[..., 0], codes) & (points == points[..., :1]).all(axis=-1)
    missing = coded | np.isnan(points).any(axis=-1)
    for row in np.flatnonzero(missing.any(axis=1)).tolist():
        problem = f"is missing the landmarks {(np.flatnonzero(missing[row]) + 1).tolist()[:20]}"
        if coded[row].any():
            problem += f", marked {points[row, coded[row]][0, 0]:g} (if real: `--missing nan`)"
        problems.setdefault(row, f"{problem}; estimate them or leave the specimen out")
    return replace(chunk, problems=problems)


def _whole_matrices(chunk: Chunk, wanted: WantedPoints) -> Chunk:
    size, whole = chunk.points.shape[1], chunk.points
    if chunk.single and not (wanted.shape or wanted.triangle) and (flat := row_shape(size, wanted)):
        rows = whole.reshape(size, *flat)
        if np.allclose(rows, rows.mT.conj(), atol=0) and not np.allclose(whole, whole.mT, atol=0):
            raise question("has a whole matrix in each row", "--shape", [f"{flat[0]},{flat[1]}"])
    if wanted.unit_diagonal or wanted.fisher_z:
        points = correlation_matrices(chunk.points, fisher_z=wanted.fisher_z)
        step = "as tanh z, " if wanted.fisher_z else ""
        return chunk.changed(points, f"{step}with 1 on the diagonal")
    chunk = _mirrored(chunk)
    problems = {**chunk.problems, **_blank_diagonals(chunk.points), **_missing_regions(chunk)}
    return replace(chunk, problems=problems)


def _mirrored(chunk: Chunk) -> Chunk:
    """A triangle that is all 0 or NaN takes the values of the other."""
    lower = np.tri(chunk.points.shape[1], k=-1, dtype=bool)
    for side, corner in ((lower, chunk.points[:, -1, 0]), (lower.T, chunk.points[:, 0, -1])):
        if np.nan_to_num(corner).all():
            continue
        blank = (chunk.points == 0) | np.isnan(chunk.points)
        is_half = blank[:, side].all(axis=1) & ~blank[:, side.T].all(axis=1)
        if is_half.any():
            points = np.where(is_half[:, None, None] & side, chunk.points.mT.conj(), chunk.points)
            chunk = chunk.changed(points, "with one filled triangle mirrored")
    return chunk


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
        absent = np.array(chunk.labels or range(1, size + 1), str)[is_absent[row]].tolist()
        problems[row] = f"is missing the region {listed(absent)}; leave it out of every matrix"
    return problems


def stacked(points: Sequence[Any], *, outlines: bool = False) -> tuple[Array, dict[int, str]]:
    """One array, and what is wrong with the points that are not of the usual shape."""
    arrays = [np.asarray(point, float) for point in points]
    usual = Counter(array.shape for array in arrays).most_common(1)[0][0]
    if outlines:
        usual = (max(map(len, arrays)), *usual[1:])
    rows_per_chunk(usual)  # it refuses a point that is empty or too large
    require_size(8 * len(arrays) * math.prod(usual), 4 * LARGEST_TEXT_BYTES)
    stack, problems = np.full((len(arrays), *usual), np.nan), {}
    for row, array in enumerate(arrays):
        if outlines and len(array):  # a short one repeats its last vertex, which changes nothing
            array = array[np.arange(usual[0]).clip(max=len(array) - 1)]
        if array.shape == usual:
            stack[row] = array
        else:
            problems[row] = f"has shape {array.shape}, and most have {usual}; mend or drop it"
    return stack, problems
