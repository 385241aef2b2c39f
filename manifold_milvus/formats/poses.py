"""Poses and rotations in files: found by their names, and checked by their geometry."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from manifold_milvus.arrays import Array, norms
from manifold_milvus.formats.chunks import Chunk, FileError
from manifold_milvus.formats.names import choices, find_name, listed
from manifold_milvus.formats.options import WantedPoints
from manifold_milvus.manifolds.rotation import are_rigid

# A quaternion that was printed with two digits stays within this of unit length.
_PRINTED = 0.02
# A first number above this is a time in seconds since 1970, and no place.
_EARLIEST_TIME = 1e9
_UNIT = re.compile(r"\s*[\[(].*[\])]$")
_AXIS_LAST = re.compile(r"(?P<stem>.*?)[\W_]?(?P<axis>[xyzw\d])")
_AXIS_FIRST = re.compile(r"(?P<axis>[xyzw])[\W_]?(?P<stem>.+)")
_POSITION = re.compile(r"|[tp]([\W_].*)?|(.*[\W_])?(pos(ition)?|trans(lation)?|loc(ation)?)")
_QUATERNION = re.compile(r"q|(.*[\W_])?(quat(ernion)?|rot(ation)?|ori(entation)?)")
_ANGLES = {"x": "roll", "y": "pitch", "z": "yaw"}


def pose_columns(
    path: Path, names: Mapping[int, str], wanted: WantedPoints
) -> tuple[list[int], str | None]:
    """The position's columns and then the rotation's, if their names say which they are.

    With them comes the order of a quaternion whose parts are named by letter.
    """
    vectors = _named_vectors(names)
    lettered = [[a[x] for x in "xyzw"] for a in vectors.values() if a.keys() == set("xyzw")]
    numbered = [
        [axes[digit] for digit in sorted(axes)]
        for stem, axes in vectors.items()
        if axes.keys() in (set("0123"), set("1234")) and _QUATERNION.fullmatch(stem)
    ]
    quaternions, order = lettered or numbered, "xyzw" if lettered else None
    triples = {stem: [a[x] for x in "xyz"] for stem, a in vectors.items() if a.keys() == set("xyz")}
    positions = [
        own for stem, own in triples.items() if wanted.columns or _POSITION.fullmatch(stem)
    ]
    needs_position = wanted.family == "pose" or (
        wanted.family == "rotation" and len(positions) == 1
    )
    if wanted.euler or not quaternions:
        rotation, order = _euler_columns(path, names, wanted) or _matrix_columns(names), None
    elif len(quaternions) > 1:
        position = positions[0] if positions and needs_position else []
        options = _column_choices(names, [position + own for own in quaternions])
        raise FileError(path, f"has several quaternions; pass {options}")
    else:
        rotation = quaternions[0]

    if not rotation or not needs_position:
        return rotation, order
    if len(positions) != 1:
        options = _column_choices(names, [own + rotation for own in triples.values()])
        remedy = f"pass {options}" if options else "name its columns x, y and z"
        raise FileError(path, f"does not say which columns hold the position; {remedy}")
    if len(rotation) == 9:
        return np.c_[np.reshape(rotation, (3, 3)), positions[0]].ravel().tolist(), None
    return positions[0] + rotation, order


def _column_choices(names: Mapping[int, str], readings: list[list[int]]) -> str:
    return choices("--columns", (",".join(names[column] for column in own) for own in readings))


def _named_vectors(names: Mapping[int, str]) -> dict[str, dict[str, int]]:
    """Columns such as q_x, q_y, … or xRot, yRot, …, by their stem and then their axis."""
    vectors = defaultdict[str, dict[str, int]](dict)
    for column, name in names.items():
        plain = _UNIT.sub("", name)
        if match := _AXIS_LAST.fullmatch(plain) or _AXIS_FIRST.fullmatch(plain):
            vectors[match["stem"]][match["axis"]] = column
    return vectors


def _euler_columns(path: Path, names: Mapping[int, str], wanted: WantedPoints) -> list[int]:
    """In the order of ``wanted.euler``."""
    angles = {
        axis: [c for c, name in names.items() if _is_angle(angle, name)]
        for axis, angle in _ANGLES.items()
    }
    if not wanted.euler and not all(angles.values()):
        return []
    if not wanted.euler:
        raise FileError(
            path,
            "has Euler angles, whose order it does not say; for turns about the fixed x, y and z, "
            "as in ROS, pass `--euler xyz`, and about the moving ones `--euler XYZ`",
        )
    if sorted(wanted.euler) not in (list("xyz"), list("XYZ")) or not all(angles.values()):
        raise FileError(path, "--euler takes an order such as xyz, and columns roll, pitch and yaw")
    columns = [column for axis in wanted.euler.lower() for column in angles[axis]]
    if len(columns) > 3:
        found = listed([names[column] for column in columns])
        raise FileError(path, f"has the angles {found}; choose three with --columns")
    if not wanted.degrees and "deg" in names[columns[0]]:
        raise FileError(path, "has its angles in degrees; pass `--degrees`")
    return columns


def _is_angle(angle: str, name: str) -> bool:
    """Such as "roll", "imu.roll [deg]" or "roll_rad", but not "roll_rate"."""
    return re.fullmatch(rf"(.*[\W_])?{angle}([\W_](deg|rad)\w*)?", _UNIT.sub("", name)) is not None


def _matrix_columns(names: Mapping[int, str]) -> list[int]:
    """Columns r11 to r33, or r00 to r22, row by row."""
    columns = [column for column, name in names.items() if re.fullmatch(r"r_?\d_?\d", name)]
    return sorted(columns, key=names.__getitem__) if len(columns) == 9 else []


def _is_unit(quaternions: Array) -> Array:
    return np.asarray(np.abs(norms(quaternions) - 1) <= _PRINTED)


def _from_quaternions(path: Path, chunk: Chunk, wanted: WantedPoints) -> Chunk:
    """From rows of four numbers, or of seven with a position."""
    rows, order = chunk.points, chunk.quaternion or wanted.quaternion
    if chunk.quaternion and wanted.quaternion not in (None, chunk.quaternion):
        raise FileError(path, "says the order of its quaternion; leave --quaternion out")
    if not chunk.quaternion and (rows[:, 0] > _EARLIEST_TIME).all():
        raise FileError(path, "has a time in column 1 of its poses; is a coordinate missing?")
    ends = {"": rows[:, -4:], "-first": rows[:, :4]} if rows.shape[1] == 7 else {"": rows}
    usable = [o + end for end in ends if _is_unit(ends[end]).mean() > 0.5 for o in ("xyzw", "wxyz")]
    if not chunk.quaternion and usable and order not in usable:
        problem = (
            f"has no unit quaternion as {order}" if order else "does not say its quaternion's order"
        )
        raise FileError(path, f"{problem}; pass {choices('--quaternion', usable)}")
    if not order:
        raise FileError(path, "has no four numbers of unit length to be a quaternion")

    if order.endswith("first"):
        rows = np.roll(rows, -4, axis=1)
    points = np.roll(rows[:, -4:], -1 if order.startswith("w") else 0, axis=1)
    problem = "is no rotation, as its quaternion is not of unit length"
    problems = dict.fromkeys(np.flatnonzero(~_is_unit(points)).tolist(), problem)
    if wanted.family != "quaternion":
        points = np.dstack([rotation_matrices(points), rows[:, :3]])
    account = f"{chunk.points_from}, with the quaternion as {order}"
    return replace(
        chunk, points=points, problems=problems | dict(chunk.problems), points_from=account
    )


def rotation_matrices(quaternions: Array) -> Array:
    """One that is far from unit length keeps its scale, so that it is refused as no rotation."""
    lengths = norms(quaternions.astype(float))
    usable = np.isfinite(lengths) & (lengths > 0)
    matrices = np.tile(np.eye(3), (len(quaternions), 1, 1))
    if usable.any():
        matrices[usable] = Rotation.from_quat(quaternions[usable]).as_matrix()
    scales = np.where(_is_unit(quaternions), 1, np.where(usable, lengths, 0))
    return np.asarray(matrices * scales[:, None, None])


def from_angles(path: Path, rows: Array, wanted: WantedPoints) -> Array:
    """From rows that end in three Euler angles, after a position if one is wanted."""
    angles, usable = rows[:, -3:], np.asarray(np.isfinite(rows).all(axis=1))
    if not wanted.degrees and (np.abs(angles) > 2.001 * np.pi).any():
        raise FileError(path, "has angles beyond 2π; if they are degrees, pass `--degrees`")
    rotations = Rotation.from_euler(wanted.euler, np.nan_to_num(angles), wanted.degrees)
    if wanted.family == "quaternion":
        return np.where(usable[:, None], rotations.as_quat(), np.nan)
    matrices = np.where(usable[:, None, None], rotations.as_matrix(), np.nan)
    return np.dstack([matrices, rows[:, :3]]) if rows.shape[1] == 6 else matrices


def with_pose(record: dict[str, Any]) -> dict[str, Any]:
    """A JSON record, with a rotation and a position that stand side by side joined as its point."""
    rotation_key = find_name(record, "rotation", "orientation", "quaternion", "R", "q")
    place_key = find_name(record, "position", "translation", "t")
    if not (rotation_key and place_key) or find_name(record, "point", "points"):
        return record
    rest = dict(record)
    rotation, place = rest.pop(rotation_key), rest.pop(place_key)
    if isinstance(place, dict):
        place = [place[axis] for axis in "xyz"]
    if isinstance(rotation, dict):
        rotation = rotation_matrices(np.array([[rotation[axis] for axis in "xyzw"]], float))
    elif np.shape(rotation) == (4,):
        return rest | {"point": [*place, *rotation]}
    is_pose = np.size(rotation) == 9 and np.size(place) == 3
    point = np.c_[np.reshape(rotation, (3, 3)), np.ravel(place)].tolist() if is_pose else []
    return rest | {"point": point}


def completed_rotations(path: Path, chunk: Chunk, wanted: WantedPoints) -> Chunk:
    if chunk.points.shape[1:] == (4 if wanted.family == "quaternion" else 7,) and not wanted.euler:
        chunk = _from_quaternions(path, chunk, wanted)
    points, problems = chunk.points, dict(chunk.problems)
    if points.shape[1:] not in ((3, 4), (4, 4)):
        return chunk

    if points.shape[1] == 4:
        for row in np.flatnonzero(~are_rigid(points)).tolist():
            problems[row] = "does not end in the row 0 0 0 1; write the matrix row by row"
    if wanted.family == "pose":
        return replace(chunk, points=points[:, :3], problems=problems)
    left_out = (*chunk.left_out, "the positions")
    return replace(chunk, points=points[:, :3, :3], problems=problems, left_out=left_out)
