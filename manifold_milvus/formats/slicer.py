"""3D Slicer's fiducials and markups."""

import csv
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from manifold_milvus.arrays import Array
from manifold_milvus.formats.chunks import Chunk, FileError
from manifold_milvus.formats.landmarks import (
    one_shape,
    parse_shape,
    read_lines,
)
from manifold_milvus.formats.options import WantedPoints

RAS_TO_LPS = np.array([-1, -1, 1])


def read_fcsv(path: Path, wanted: WantedPoints) -> Iterator[Chunk]:
    """3D Slicer's fiducials, in LPS. A file that does not say is in RAS, as is one that says 0."""
    lines = read_lines(path)
    is_lps = any(re.match(r"(?i)\W*coordinatesystem *= *(lps|1)", text) for _, text in lines)
    lines = [(number, text) for number, text in lines if text.lstrip('"')[:1] != "#"]
    rows = [next(csv.reader([text])) for _, text in lines]
    if not rows:
        raise FileError(path, "has no landmarks")
    places = [
        (n, " ".join(c.strip() or "nan" for c in row[1:4]))
        for (n, _), row in zip(lines, rows, strict=True)
    ]
    points = np.array(parse_shape(path, places, 3)) * (1 if is_lps else RAS_TO_LPS)
    yield one_shape(path, points, ["".join(row[11:12]) for row in rows], "in LPS")


def read_markups(path: Path, markups: Any) -> Iterator[Chunk]:
    """3D Slicer's markups JSON, in LPS. Its lists of points follow each other."""
    points, labels = list[Array](), list[str]()
    for markup in markups:
        signs = RAS_TO_LPS if markup.get("coordinateSystem", "LPS").upper() == "RAS" else 1
        for point in markup.get("controlPoints", ()):
            is_placed = not re.match("(?i)undefined|missing", str(point.get("positionStatus")))
            place = point.get("position") if is_placed else [np.nan] * 3
            is_triple = isinstance(place, list) and len(place) == 3
            if not is_triple or not all(type(number) in (int, float) for number in place):
                raise FileError(
                    path, f"has no three numbers for its control point {len(points) + 1}"
                )
            points.append(signs * np.array(place, float))
            labels.append(str(point.get("label", "")))
    if not points:
        raise FileError(path, "has no control points")
    yield one_shape(path, points, labels, "in LPS")
