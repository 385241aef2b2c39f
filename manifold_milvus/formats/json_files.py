"""JSON Lines, and JSON that is a list of records, of points, or 3D Slicer's markups."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from manifold_milvus.formats.chunks import Chunk, FileError, as_file_ids
from manifold_milvus.formats.limits import LARGEST_TEXT_BYTES, checked_chunk_rows, require_size
from manifold_milvus.formats.names import id_name, points_name
from manifold_milvus.formats.options import WantedPoints
from manifold_milvus.formats.points import from_rows, stacked
from manifold_milvus.formats.poses import with_pose
from manifold_milvus.formats.slicer import read_markups
from manifold_milvus.formats.text import open_text


def json_content(path: Path) -> Any:
    """The file's one value, or for JSON Lines an iterator of values."""
    with open_text(path) as stream:
        first = next((line for line in stream if _is_content(line)), "")
        with suppress(ValueError):
            json.loads(first)
            if any(_is_content(line) for line in stream):
                return _lines(path)
    require_size(path, path.stat().st_size, LARGEST_TEXT_BYTES)
    with open_text(path) as stream:
        return json.loads("".join(line for line in stream if _is_content(line)))


def _lines(path: Path) -> Iterator[Any]:
    def parsed(number: int, line: str) -> Any:
        try:
            return json.loads(line)
        except ValueError as error:
            raise FileError(path, f"line {number} is not JSON: {error}") from None

    with open_text(path) as stream:
        yield from (parsed(*pair) for pair in enumerate(stream, 1) if _is_content(pair[1]))


def read_json(path: Path, wanted: WantedPoints) -> Iterator[Chunk]:
    content = json_content(path)
    if isinstance(content, dict) and "markups" in content:
        return read_markups(path, content["markups"])
    return _records(path, content if isinstance(content, list | Iterator) else [content], wanted)


def _records(path: Path, values: Iterable[Any], wanted: WantedPoints) -> Iterator[Chunk]:
    rows: Iterator[dict[str, Any]] = (
        row if isinstance(row, dict) else {"point": row} for row in values
    )
    if wanted.has_rotation_matrix and not wanted.key:
        rows = (with_pose(path, row, wanted) for row in rows)
    if (first := next(rows, None)) is None:
        raise FileError(path, "is empty")
    lists = [key for key, value in first.items() if isinstance(value, list) and _has_numbers(value)]
    name = points_name(path, list(first), lists, wanted)
    key = id_name(path, list(first), wanted)
    rows, step = chain([first], rows), checked_chunk_rows(path, (np.size(first[name]),))
    start = 0
    while block := list(islice(rows, step // 8 + 1)):
        for number, row in enumerate(block, start):
            if key and row.get(key) is None:
                raise FileError(path, f"row {number} has no {key!r}; give it one")
        given = [row.pop(name, None) for row in block]
        points, problems = stacked(path, [point if _has_numbers(point) else [] for point in given])
        yield Chunk(
            from_rows(path, points, wanted) if points.ndim == 2 else points,
            as_file_ids([row.pop(key) for row in block]) if key else None,
            block,
            problems=problems,
            points_from=f"the key {name}",
            ids_from=f"the key {key}",
        )
        start += len(block)


def _is_content(line: str) -> bool:
    """Neither empty nor a comment."""
    text = line.lstrip()
    return bool(text) and not text.startswith(("#", "/"))


def _has_numbers(value: Any) -> bool:
    try:
        return isinstance(value, list) and bool(value) and np.asarray(value, float).size > 0
    except (ValueError, TypeError):  # it is ragged, or holds other things
        return False
