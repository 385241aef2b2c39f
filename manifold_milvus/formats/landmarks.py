"""The two landmark formats for which no library reader exists: .pts and .tps."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from manifold_milvus.formats.source import (
    LARGEST_TEXT_BYTES,
    Chunk,
    FileError,
    ReadOptions,
    Source,
    checked_chunk_rows,
    require_size,
    whole_file,
)

_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)(e[+-]?\d+)?|nan?", re.IGNORECASE | re.ASCII)
_PTS_COUNT = re.compile(r"n_points\s*:\s*(\d{1,9})", re.IGNORECASE | re.ASCII)
_TPS_FIELD = re.compile(r"([a-z]\w*)\s*=(.*)", re.IGNORECASE | re.ASCII)

Coordinates = list[float]


def read_pts(path: Path, options: ReadOptions) -> Source:
    """``n_points: N``, then N lines of coordinates between braces."""
    promised, points, state = None, list[Coordinates](), "before"
    for number, line in _lines(path):
        if state == "before":
            promised = int(match[1]) if (match := _PTS_COUNT.fullmatch(line)) else promised
            state = "inside" if line == "{" else state
        elif state == "after":
            raise FileError(path, f"line {number} follows the closing brace; keep one shape a file")
        elif line == "}":
            state = "after"
        else:
            points.append(_coordinates(path, number, line, len(points[0]) if points else None))
    if state != "after" or not points:
        raise FileError(
            path, "has no coordinates between a line '{' and a line '}'; is it cut short?"
        )
    if promised not in (None, len(points)):
        raise FileError(
            path, f"says n_points: {promised} but lists {len(points)}; correct one of them"
        )
    checked_chunk_rows(path, (len(points), len(points[0])))
    return whole_file(path, Chunk(np.array([points])), single=True)


@dataclass
class _Specimen:
    line: int
    n_dims: int
    landmarks: list[Coordinates] = field(default_factory=list)
    curves: list[Coordinates] = field(default_factory=list)
    fields: dict[str, Any] = field(default_factory=dict)


def read_tps(path: Path, options: ReadOptions) -> Source:
    """Coordinates stay as digitised. SCALE, IMAGE and other fields become metadata."""
    specimens = _parse_tps(path)
    shapes = [s.landmarks + s.curves if options.curves else s.landmarks for s in specimens]
    if options.outlines:
        longest = max(map(len, shapes))
        require_size(path, 8 * len(shapes) * longest, LARGEST_TEXT_BYTES)
        shapes = [shape + shape[-1:] * (longest - len(shape)) for shape in shapes]
    sizes = [(len(shape), s.n_dims) for shape, s in zip(shapes, specimens, strict=True)]
    usual = Counter(sizes).most_common(1)[0][0]
    if not usual[0]:
        raise FileError(path, "has no landmarks; pass --curves to read the points of its curves")
    checked_chunk_rows(path, usual)
    require_size(path, 8 * len(shapes) * usual[0] * usual[1], 4 * LARGEST_TEXT_BYTES)

    points, problems = np.full((len(shapes), *usual), np.nan), {}
    for row, (specimen, shape) in enumerate(zip(specimens, shapes, strict=True)):
        if sizes[row] != usual:
            problems[row] = f"(line {specimen.line}) has shape {sizes[row]}, and most have {usual}"
            continue
        points[row] = shape
        marked = np.isnan(points[row]).any(axis=1) | (points[row] == -1).all(axis=1)
        if len(missing := np.flatnonzero(marked)):
            problems[row] = (
                f"(line {specimen.line}) is missing the landmarks {(missing + 1).tolist()}, marked "
                "-1 or NaN; estimate them or leave the specimen out"
            )

    names = [specimen.fields.get("id", "") for specimen in specimens]
    # tpsDig numbers specimens from 0 in each file, and such numbers name nothing.
    named = all(names) and len(set(names)) == len(names) and names != ["0"]
    metadata = [
        {
            "specimen" if key == "id" else key: value
            for key, value in s.fields.items()
            if key != "id" or not named
        }
        for s in specimens
    ]
    chunk = Chunk(points, names if named else None, metadata, problems=problems)
    return whole_file(path, chunk, single=len(points) == 1)


def _parse_tps(path: Path) -> list[_Specimen]:
    specimens: list[_Specimen] = []
    target: list[Coordinates] = []
    owed, promise = 0, ""
    for number, line in _lines(path):
        match = _TPS_FIELD.fullmatch(line)
        key, value = (match[1].lower(), match[2].strip()) if match else ("", "")
        if owed and match:
            raise FileError(path, f"line {number} comes {owed} points too early for {promise}")
        if key in ("lm", "lm3"):
            specimens.append(_Specimen(number, 3 if key == "lm3" else 2))
        if not specimens:
            if _NUMBER.fullmatch(line.split()[0]) and _NUMBER.fullmatch(line.split()[-1]):
                raise FileError(path, f"line {number} has coordinates before any LM= line")
            continue  # a title
        specimen = specimens[-1]
        if key in ("lm", "lm3", "points"):
            if not re.fullmatch(r"[0-9]{1,9}", value):
                raise FileError(path, f"line {number} needs a count, not {value[:40]!r}")
            owed, promise = int(value), f"{line} on line {number}"
            target = specimen.curves if key == "points" else specimen.landmarks
        elif not match:
            if not owed:
                raise FileError(path, f"line {number}, {line[:40]!r}, is past the end of {promise}")
            target.append(_coordinates(path, number, line, specimen.n_dims))
            owed -= 1
        elif value and key not in ("curves", "outlines"):
            is_number = key == "scale" and _NUMBER.fullmatch(value) and np.isfinite(_number(value))
            specimen.fields[key] = _number(value) if is_number else value
    if owed or not specimens:
        raise FileError(
            path, f"ends {owed} points short of {promise}" if owed else "has no LM= line"
        )
    return specimens


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    require_size(path, path.stat().st_size, LARGEST_TEXT_BYTES)
    for number, line in enumerate(path.read_text(encoding="utf-8-sig").split("\n"), 1):
        if text := line.replace("\x1a", "").strip():  # DOS programs end a file with 0x1A
            yield number, text


def _coordinates(path: Path, number: int, line: str, n_dims: int | None) -> Coordinates:
    """Commas are decimal marks between spaces or semicolons, and separators otherwise."""
    cells = re.split(r",\s+|[\s;]+", line.replace("−", "-"))
    if len(cells) == 1 and "." in line:
        cells = line.split(",")
    allowed = (n_dims,) if n_dims else (2, 3)
    if len(cells) not in allowed or not all(map(_NUMBER.fullmatch, cells)):
        wanted = n_dims or "2 or 3"
        raise FileError(
            path, f"line {number}, {line[:40]!r}, is not {wanted} numbers with spaces between"
        )
    return [_number(cell) for cell in cells]


def _number(text: str) -> float:
    return np.nan if text[0] in "nN" else float(text.replace(",", "."))
