"""Poses and rotations: in tables, JSON, g2o and COLMAP files. Their geometry checks them."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from manifold_milvus.arrays import Array, norms
from manifold_milvus.formats.chunks import Chunk, Refusal, question
from manifold_milvus.formats.limits import require_size
from manifold_milvus.formats.names import find_name
from manifold_milvus.formats.options import WantedPoints
from manifold_milvus.formats.text import Row, is_number, plain_rows
from manifold_milvus.manifolds.rotation import are_rigid

# A quaternion that was printed with two digits stays within this of unit length.
_PRINTED = 0.02
# A first number above this is a time in seconds since 1970, and no place.
_EARLIEST_TIME = 1e9
_UNIT = re.compile(r"\s*[\[(].*[\])]$")
_AXIS_LAST = re.compile(r"(?P<stem>.*?)[\W_]?(?P<axis>[xyzw]|\d(_?\d)?)")
_AXIS_FIRST = re.compile(r"(?P<axis>[xyzw])[\W_]?(?P<stem>.+)")
# Such as "roll", "imu.roll" or "roll_rad", but not "roll_rate".
_ANGLE = re.compile(r"(.*[\W_])?(?P<axis>roll|pitch|yaw)([\W_](deg|rad)\w*)?")
_POSITION = r"|[tp]([\W_].*)?|(.*[\W_])?(pos(ition)?|trans(lation)?|loc(ation)?)"
_QUATERNION = r"q|(.*[\W_])?(quat(ernion)?|rot(ation)?|ori(entation)?)"
_ANGLES = {"x": "roll", "y": "pitch", "z": "yaw"}
G2O_VERTEX = "VERTEX_SE3:QUAT"
COLMAP_HEADER = "IMAGE_ID, QW, QX, QY, QZ, TX, TY, TZ"


def pose_columns(names: Mapping[int, str], wanted: WantedPoints) -> tuple[list[int], str | None]:
    """The position's columns and then the rotation's, if their names say which they are.

    With them comes the order of a quaternion whose parts are named by letter.
    """
    by_stem = defaultdict[str, dict[str, int]](dict)
    for column, name in names.items():
        plain = _UNIT.sub("", name)
        if match := _ANGLE.fullmatch(plain):
            by_stem[name.replace(match["axis"], "angle")][match["axis"]] = column
        elif match := _AXIS_LAST.fullmatch(plain) or _AXIS_FIRST.fullmatch(plain):
            by_stem[match["stem"]][match["axis"].replace("_", "")] = column

    def named(stems: str, *axes: str) -> list[list[int]]:
        """The columns of each group, such as q_x, q_y, …, that has just these axes."""
        groups = (own for stem, own in by_stem.items() if re.fullmatch(stems, stem))
        return [[own[axis] for axis in axes] for own in groups if own.keys() == set(axes)]

    order = None
    if wanted.euler:
        is_order = sorted(wanted.euler) in (list("xyz"), list("XYZ"))
        rotations = named(".*", *map(_ANGLES.__getitem__, wanted.euler.lower())) if is_order else []
        if not rotations:
            raise Refusal("--euler takes an order such as xyz, and columns roll, pitch and yaw")
        if not wanted.degrees and "deg" in names[rotations[0][0]]:
            raise Refusal("has its angles in degrees; pass `--degrees`")
    elif rotations := named(".*", *"xyzw"):
        order = "xyzw"
    elif not (rotations := named(_QUATERNION, *"0123") + named(_QUATERNION, *"1234")):
        if named(".*", *_ANGLES.values()):
            raise Refusal(
                "has Euler angles, whose order it does not say; for turns about the fixed x, y and "
                "z, as in ROS, pass `--euler xyz`, and about the moving ones `--euler XYZ`"
            )
        entries = (map("".join, product(digits, digits)) for digits in ("123", "012"))
        if not (rotations := [columns for own in entries for columns in named("r", *own)]):
            return [], None

    positions = named(".*" if wanted.columns else _POSITION, *"xyz")
    if wanted.family == "quaternion" or (wanted.family == "rotation" and len(positions) != 1):
        positions = [[]]
    if len(positions) != 1 or len(rotations) != 1:
        problem = "does not say which columns hold the position"
        if len(rotations) > 1:
            problem = "has several rotations"
        if not (readings := list(product(positions or named(".*", *"xyz"), rotations))):
            raise Refusal(f"{problem}; name the position's x, y and z")
        offers = (",".join(names[column] for column in place + turn) for place, turn in readings)
        raise question(problem, "--columns", offers)
    if positions[0] and len(rotations[0]) == 9:
        return np.c_[np.reshape(rotations, (3, 3)), positions[0]].ravel().tolist(), None
    return positions[0] + rotations[0], order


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


def completed_rotations(chunk: Chunk, wanted: WantedPoints) -> Chunk:
    if wanted.euler and chunk.points.ndim == 2:
        chunk = _from_angles(chunk, wanted)
    elif chunk.points.ndim == 2:
        chunk = _from_quaternions(chunk, wanted)
    points, problems = chunk.points, dict(chunk.problems)
    if points.shape[1:] not in ((3, 4), (4, 4)):
        return chunk

    if points.shape[1] == 4:
        for row in np.flatnonzero(~are_rigid(points)).tolist():
            problems[row] = "does not end in the row 0 0 0 1; write the matrix row by row"
    if wanted.family == "pose":
        return replace(chunk, points=points[:, :3], problems=problems)
    return chunk.changed(points[:, :3, :3], "without the positions", problems=problems)


def _from_angles(chunk: Chunk, wanted: WantedPoints) -> Chunk:
    """From rows that end in three Euler angles, after a position if one is wanted."""
    rows, is_quaternion = chunk.points, wanted.family == "quaternion"
    if not wanted.degrees and (np.abs(rows[:, -3:]) > 2.001 * np.pi).any():
        raise Refusal("has angles beyond 2π; if they are degrees, pass `--degrees`")
    rotations = Rotation.from_euler(wanted.euler, np.nan_to_num(rows[:, -3:]), wanted.degrees)
    points = rotations.as_quat() if is_quaternion else rotations.as_matrix()
    points[~np.isfinite(rows).all(axis=1)] = np.nan
    if rows.shape[1] == 6 and not is_quaternion:
        points = np.dstack([points, rows[:, :3]])
    return chunk.changed(points, f"with the angles as {wanted.euler}")


def _from_quaternions(chunk: Chunk, wanted: WantedPoints) -> Chunk:
    """From rows of four numbers, or of seven with a position."""
    rows, order = chunk.points, chunk.quaternion or wanted.quaternion
    if wanted.quaternion not in (None, order):
        raise Refusal("says the order of its quaternion; leave --quaternion out")
    if not chunk.quaternion and (rows[:, 0] > _EARLIEST_TIME).all():
        raise Refusal("has a time in column 1 of its poses; is a coordinate missing?")
    ends = {"": rows[:, -4:], "-first": rows[:, :4]} if rows.shape[1] == 7 else {"": rows}
    usable = [o + end for end in ends if _is_unit(ends[end]).mean() > 0.5 for o in ("xyzw", "wxyz")]
    if not order and not usable:
        raise Refusal("has no four numbers of unit length to be a quaternion")
    if not order:
        raise question("does not say its quaternion's order", "--quaternion", usable)
    if not chunk.quaternion and usable and order not in usable:
        raise question(f"has no unit quaternion as {order}", "--quaternion", usable)

    if order.endswith("first"):
        rows = np.roll(rows, -4, axis=1)
    points = np.roll(rows[:, -4:], -1 if order.startswith("w") else 0, axis=1)
    problem = "is no rotation, as its quaternion is not of unit length"
    problems = dict.fromkeys(np.flatnonzero(~_is_unit(points)).tolist(), problem)
    if wanted.family != "quaternion":
        points = np.dstack([rotation_matrices(points), rows[:, :3]])
    how = f"with the quaternion as {order}"
    return chunk.changed(points, how, problems=problems | dict(chunk.problems))


def rotation_matrices(quaternions: Array) -> Array:
    """One that is far from unit length gives zeros, which are refused as no rotation."""
    matrices = np.zeros((len(quaternions), 3, 3))
    if (is_unit := _is_unit(quaternions)).any():
        matrices[is_unit] = Rotation.from_quat(quaternions[is_unit]).as_matrix()
    return matrices


def _is_unit(quaternions: Array) -> Array:
    return np.asarray(np.abs(norms(quaternions) - 1) <= _PRINTED)


def read_g2o(path: Path, wanted: WantedPoints) -> Iterator[Chunk]:
    rows = _rows(path, wanted)
    vertices = [Row(line, cells[1:]) for line, cells in rows if cells[0].upper() == G2O_VERTEX]
    yield Chunk(
        _seven_numbers(vertices, f"line {G2O_VERTEX}"),
        [cells[0] for _, cells in vertices],
        quaternion="xyzw",
        points_from=f"the lines {G2O_VERTEX}",
        ids_from="the vertices' numbers",
        left_out=["all other lines"],
    )


def read_colmap(path: Path, wanted: WantedPoints) -> Iterator[Chunk]:
    """An image's line is followed by one of its keypoints, which are triples of numbers."""
    if wanted.quaternion not in (None, "wxyz-first"):
        raise Refusal("is COLMAP's, whose order is known; leave --quaternion out")
    rows = _rows(path, wanted)
    images = [row for row in rows if len(row.cells) % 3 or not is_number(row.cells[-1])]
    numbers = _seven_numbers(images, "image")
    if short := [line for line, cells in images if len(cells) < 10]:
        raise Refusal(f"line {short[0]} lacks its camera or its name; add them")
    # The file maps the world to the camera, and a pose maps the camera to the world.
    turns = rotation_matrices(np.roll(numbers[:, :4], -1, axis=1)).mT
    yield Chunk(
        np.dstack([turns, -turns @ numbers[:, 4:, None]]),
        [cells[0] for _, cells in images],
        [{"camera_id": int(cells[8]), "name": " ".join(cells[9:])} for _, cells in images],
        points_from="QW to TZ, inverted to map the camera to the world",
        ids_from="IMAGE_ID",
        left_out=["the keypoints"],
    )


def _rows(path: Path, wanted: WantedPoints) -> Iterator[Row]:
    if not wanted.has_rotation_matrix:
        raise Refusal("holds poses; pass `--manifold pose` or `--manifold rotation`")
    return (row for row in plain_rows(path, " ") if not row.cells[0].startswith("#"))


def _seven_numbers(rows: list[Row], what: str) -> Array:
    """Those that follow each row's id."""
    if not rows:
        raise Refusal(f"has no {what}")
    require_size(1024 * len(rows))
    for line, cells in rows:
        if len(cells) < 8 or not all(is_number(cell) and "," not in cell for cell in cells[:8]):
            raise Refusal(f"line {line} needs an id and seven numbers with decimal points")
    return np.array([cells[1:8] for _, cells in rows], float)
