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
_UNIT = re.compile(r"\s*[\[(].*[\])]$")
_AXIS_LAST = re.compile(r"(?P<stem>.*?)[\W_]?(?P<axis>[xyzw\d])")
_AXIS_FIRST = re.compile(r"(?P<axis>[xyzw])[\W_]?(?P<stem>.+)")
_POSITION = re.compile(r"|[tp]([\W_].*)?|(.*[\W_])?(pos(ition)?|trans(lation)?|loc(ation)?)")
_QUATERNION = re.compile(r"q|(.*[\W_])?(quat(ernion)?|rot(ation)?|ori(entation)?)")
_ANGLES = {"x": "roll", "y": "pitch", "z": "yaw"}


def pose_columns(path: Path, names: Mapping[int, str], wanted: WantedPoints) -> list[int] | None:
    """The position's columns and then the rotation's, if their names say which they are."""
    vectors = _named_vectors(names)
    rotation = (
        _euler_columns(path, names, vectors, wanted)
        or _quaternion_columns(path, names, vectors, wanted)
        or _matrix_columns(names)
    )
    if not rotation:
        return None
    triples = {
        stem: [axes[axis] for axis in "xyz"]
        for stem, axes in vectors.items()
        if axes.keys() == set("xyz")
    }
    positions = [columns for stem, columns in triples.items() if _POSITION.fullmatch(stem)]
    if wanted.family == "quaternion" or (wanted.family == "rotation" and len(positions) != 1):
        return rotation
    if not positions and wanted.columns:  # among the user's columns, any x, y and z will do
        positions = list(triples.values())
    if len(positions) == 1 and len(rotation) == 9:
        return list(np.c_[np.reshape(rotation, (3, 3)), positions[0]].ravel().tolist())
    if len(positions) == 1:
        return rotation + positions[0] if _comes_first(wanted) else positions[0] + rotation
    found = positions or list(triples.values())
    spelt = (",".join(names[column] for column in own + rotation) for own in found)
    remedy = f"pass {choices('--columns', spelt)}" if found else "name its columns x, y and z"
    raise FileError(path, f"does not say which columns hold the position; {remedy}")


def _named_vectors(names: Mapping[int, str]) -> dict[str, dict[str, int]]:
    """Columns such as q_x, q_y, … or xRot, yRot, …, by their stem and then their axis."""
    vectors = defaultdict[str, dict[str, int]](dict)
    for column, name in names.items():
        plain = _UNIT.sub("", name)
        if match := _AXIS_LAST.fullmatch(plain) or _AXIS_FIRST.fullmatch(plain):
            vectors[match["stem"]][match["axis"]] = column
    return vectors


def _quaternion_columns(
    path: Path,
    names: Mapping[int, str],
    vectors: Mapping[str, dict[str, int]],
    wanted: WantedPoints,
) -> list[int]:
    lettered = [[a[x] for x in "xyzw"] for a in vectors.values() if a.keys() == set("xyzw")]
    numbered = [
        [axes[digit] for digit in sorted(axes)]
        for stem, axes in vectors.items()
        if axes.keys() in (set("0123"), set("1234")) and _QUATERNION.fullmatch(stem)
    ]
    found = lettered or numbered
    if len(found) > 1:
        first_names = listed([names[columns[0]] for columns in found])
        raise FileError(path, f"has quaternions at {first_names}; choose one with --columns")
    if lettered and wanted.quaternion:
        raise FileError(path, "names its quaternion's parts; leave --quaternion out")
    if numbered and not lettered:
        _require_order(path, wanted)
    return found[0] if found else []


def _euler_columns(
    path: Path,
    names: Mapping[int, str],
    vectors: Mapping[str, dict[str, int]],
    wanted: WantedPoints,
) -> list[int]:
    """In the order of ``wanted.euler``. A quaternion beside them goes first."""
    angles = {
        axis: [c for c, name in names.items() if _is_angle(angle, name)]
        for axis, angle in _ANGLES.items()
    }
    has_quaternion = any(len(axes) == 4 for axes in vectors.values())
    if not wanted.euler and (not all(angles.values()) or has_quaternion):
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


def _require_order(path: Path, wanted: WantedPoints) -> None:
    if not wanted.quaternion:
        options = choices("--quaternion", ["wxyz", "xyzw"])
        raise FileError(path, f"does not say where its quaternion's scalar is; pass {options}")


def _comes_first(wanted: WantedPoints) -> bool:
    return (wanted.quaternion or "").endswith("first")


def _scalar_last(quaternions: Array, wanted: WantedPoints) -> Array:
    is_first = (wanted.quaternion or "").startswith("w")
    return np.roll(quaternions, -1, axis=-1) if is_first else quaternions


def _is_unit(quaternions: Array) -> Array:
    return np.asarray(np.abs(norms(quaternions) - 1) <= _PRINTED)


def from_quaternions(path: Path, rows: Array, wanted: WantedPoints) -> Array:
    """[R | t] from rows of seven numbers."""
    if _comes_first(wanted):
        quaternions, positions, other_end = rows[:, :4], rows[:, 4:], rows[:, 3:]
    else:
        quaternions, positions, other_end = rows[:, 3:], rows[:, :3], rows[:, :4]
    if _is_unit(other_end).mean() > max(0.5, _is_unit(quaternions).mean()):
        orders = ["xyzw", "wxyz"] if _comes_first(wanted) else ["xyzw-first", "wxyz-first"]
        raise FileError(
            path,
            "has numbers that are not of unit length where the quaternion belongs, and such "
            f"numbers at the other end; pass {choices('--quaternion', orders)}",
        )
    return np.dstack([rotation_matrices(_scalar_last(quaternions, wanted)), positions])


def rotation_matrices(quaternions: Array) -> Array:
    """One that is far from unit length keeps its scale, so that it is refused as no rotation."""
    lengths = norms(quaternions.astype(float))
    usable = np.isfinite(lengths) & (lengths > 0)
    matrices = np.tile(np.eye(3), (len(quaternions), 1, 1))
    if usable.any():
        matrices[usable] = Rotation.from_quat(quaternions[usable]).as_matrix()
    return np.asarray(matrices * np.where(_is_unit(quaternions), 1, lengths)[:, None, None])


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


def with_pose(path: Path, record: dict[str, Any], wanted: WantedPoints) -> dict[str, Any]:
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
        _require_order(path, wanted)
        rotation = rotation_matrices(_scalar_last(np.array([rotation], float), wanted))
    is_pose = np.size(rotation) == 9 and np.size(place) == 3
    point = np.c_[np.reshape(rotation, (3, 3)), np.ravel(place)].tolist() if is_pose else []
    return rest | {"point": point}


def completed_rotations(chunk: Chunk, wanted: WantedPoints) -> Chunk:
    points, problems = chunk.points, dict(chunk.problems)
    if wanted.family == "quaternion" and points.shape[1:] == (4,):
        for row in np.flatnonzero(np.abs(norms(points) - 1) > _PRINTED).tolist():
            problems[row] = "is not of unit length; check which numbers are the quaternion"
        return replace(chunk, points=_scalar_last(points, wanted), problems=problems)
    if points.shape[1:] not in ((3, 4), (4, 4)):
        return chunk

    if points.shape[1] == 4:
        for row in np.flatnonzero(~are_rigid(points)).tolist():
            problems[row] = "does not end in the row 0 0 0 1; write the matrix row by row"
    if wanted.family == "pose":
        return replace(chunk, points=points[:, :3], problems=problems)
    left_out = (*chunk.left_out, "the positions")
    return replace(chunk, points=points[:, :3, :3], problems=problems, left_out=left_out)
