"""The .pts format, and the lines of coordinates that all landmark formats have.

No library reads these formats.
"""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from manifold_milvus.formats.chunks import Chunk, FileError
from manifold_milvus.formats.limits import LARGEST_TEXT_BYTES, require_size
from manifold_milvus.formats.options import WantedPoints
from manifold_milvus.formats.points import stacked
from manifold_milvus.formats.text import open_text

NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)(e[+-]?\d+)?|nan?", re.IGNORECASE | re.ASCII)
_PTS_COUNT = re.compile(r"n_points\s*:\s*(\d{1,9})", re.IGNORECASE | re.ASCII)

Coordinates = list[float]
Line = tuple[int, str]


def read_pts(path: Path, wanted: WantedPoints) -> Iterator[Chunk]:
    """Coordinates between braces after ``n_points: N``, or Landmark Editor's named ones."""
    lines, labels = read_lines(path), None
    texts = [text for _, text in lines]
    promised = next((int(match[1]) for match in map(_PTS_COUNT.fullmatch, texts) if match), None)
    versions = [place for place, text in enumerate(texts) if re.match(r"(?i)version +\d", text)]
    if "{" in texts or not versions:
        lines = _between_braces(path, lines)
    else:
        lines = lines[versions[0] + 1 :]
        if lines and re.fullmatch("[0-9]{1,9}", lines[0][1]):
            promised = int(lines.pop(0)[1])
        labels = [text.split()[0] for _, text in lines]
        lines = [(number, re.sub(r"^\S+\s*", "", text)) for number, text in lines]

    if not lines:
        raise FileError(
            path, "has no coordinates between a line '{' and a line '}'; is it cut short?"
        )
    if promised not in (None, len(lines)):
        raise FileError(path, f"promises {promised} landmarks but lists {len(lines)}; correct that")
    yield one_shape(path, parse_shape(path, lines), labels)


def _between_braces(path: Path, lines: list[Line]) -> list[Line]:
    texts = [text for _, text in lines]
    if "{" not in texts or "}" not in texts:
        return []
    start, end = texts.index("{"), texts.index("}")
    if end + 1 < len(lines):
        number = lines[end + 1][0]
        raise FileError(path, f"line {number} follows the closing brace; keep one shape a file")
    return lines[start + 1 : end]


def one_shape(path: Path, landmarks: Any, labels: list[str] | None, note: str = "") -> Chunk:
    points = stacked(path, [landmarks])[0]
    return Chunk(points, labels=labels, single=True, points_from=f"the landmarks {note}".strip())


def read_lines(path: Path) -> list[Line]:
    require_size(path, path.stat().st_size, LARGEST_TEXT_BYTES)
    with open_text(path) as stream:  # DOS programs end a file with 0x1A
        lines = enumerate((line.replace("\x1a", "").strip() for line in stream), 1)
        return [(number, text) for number, text in lines if text and not text.startswith("```")]


def parse_shape(path: Path, lines: Sequence[Line], n_dims: int = 0) -> list[Coordinates]:
    """Commas are decimal marks between spaces or semicolons, and separators otherwise."""
    points = []
    for number, line in lines:
        cells = re.split(r",\s+|[\s;]+", line.replace("−", "-"))
        if len(cells) == 1 and "." in line:
            cells = line.split(",")
        has_usual_length = len(cells) == n_dims if n_dims else len(cells) in (2, 3)
        if not has_usual_length or not all(map(NUMBER.fullmatch, cells)):
            expected = f"{n_dims or '2 or 3'} numbers with spaces between"
            raise FileError(path, f"line {number}, {line[:40]!r}, is not {expected}")
        points.append(list(map(parse_number, cells)))
        n_dims = len(cells)
    return points


def parse_number(text: str) -> float:
    return np.nan if text[0] in "nN" else float(text.replace(",", "."))
