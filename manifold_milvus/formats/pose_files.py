"""The pose formats that are no tables: g2o's graphs and COLMAP's images."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from manifold_milvus.arrays import Array
from manifold_milvus.formats.chunks import Chunk, Refusal
from manifold_milvus.formats.limits import require_size
from manifold_milvus.formats.options import WantedPoints
from manifold_milvus.formats.poses import rotation_matrices
from manifold_milvus.formats.text import Row, is_number, open_text

COLMAP_HEADER = "IMAGE_ID, QW, QX, QY, QZ, TX, TY, TZ"


def read_g2o(path: Path, wanted: WantedPoints) -> Iterator[Chunk]:
    vertices = [
        Row(line, cells[1:])
        for line, cells in _rows(path, wanted)
        if cells[0].upper() == "VERTEX_SE3:QUAT"
    ]
    yield Chunk(
        _seven_numbers(vertices, "line VERTEX_SE3:QUAT"),
        [cells[0] for _, cells in vertices],
        quaternion="xyzw",
        points_from="the lines VERTEX_SE3:QUAT",
        ids_from="the vertices' numbers",
        left_out=["all other lines"],
    )


def read_colmap(path: Path, wanted: WantedPoints) -> Iterator[Chunk]:
    """An image's line is followed by one of its keypoints, which are triples of numbers."""
    if wanted.quaternion not in (None, "wxyz-first"):
        raise Refusal("is COLMAP's, whose order is known; leave --quaternion out")
    images = [
        row for row in _rows(path, wanted) if len(row.cells) % 3 or not is_number(row.cells[-1])
    ]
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
    with open_text(path) as stream:
        for line, text in enumerate(stream, 1):
            if (cells := text.split()) and not cells[0].startswith("#"):
                yield Row(line, cells)


def _seven_numbers(rows: list[Row], what: str) -> Array:
    """Those that follow each row's id."""
    if not rows:
        raise Refusal(f"has no {what}")
    require_size(1024 * len(rows))
    for line, cells in rows:
        if len(cells) < 8 or not all(is_number(cell) and "," not in cell for cell in cells[:8]):
            raise Refusal(f"line {line} needs an id and seven numbers with decimal points")
    return np.array([cells[1:8] for _, cells in rows], float)
