"""JSON Lines, and JSON that holds records, points, points by id, or 3D Slicer's markups."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from manifold_milvus.formats.chunks import Chunk, FileError, as_file_ids
from manifold_milvus.formats.limits import LARGEST_TEXT_BYTES, checked_chunk_rows, require_size
from manifold_milvus.formats.names import find_name, id_name, points_name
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
    while isinstance(content, dict) and (name := _way_in(path, content, wanted)):
        content = content[name]
        wanted = replace(wanted, key=(wanted.key or "")[len(name) + 1 :] or None)
    if _is_by_id(content):
        by_id = ({"id": id_, "point": point} for id_, point in content.items())
        key = None if find_name(content, wanted.key) else wanted.key
        return _records(path, by_id, replace(wanted, key=key))
    return _records(path, content if isinstance(content, list | Iterator) else [content], wanted)


def _way_in(path: Path, content: dict[str, Any], wanted: WantedPoints) -> str | None:
    """The key under which the points lie deeper, unless this object holds them itself."""
    if wanted.key:
        name = find_name(content, wanted.key, wanted.key.partition(".")[0])
        return name if name and not _has_numbers(content[name]) else None
    if not (nested := [name for name, value in content.items() if _holds_points(value)]):
        return None
    own = [name for name, value in content.items() if _has_numbers(value)]
    name = points_name(path, list(content), nested + own, wanted)
    return name if name in nested else None


def _holds_points(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return _is_by_id(value) or (isinstance(first, dict) and any(map(_has_numbers, first.values())))


def _is_by_id(value: Any) -> bool:
    """Whether it is an object of lists alone, the first two of which are points of one shape."""
    if not isinstance(value, dict):
        return False
    shapes = [np.shape(point) for point in islice(value.values(), 2) if _has_numbers(point)]
    are_lists = all(isinstance(point, list) for point in value.values())
    return are_lists and len(shapes) == 2 and shapes[0] == shapes[1]


def _records(path: Path, values: Iterable[Any], wanted: WantedPoints) -> Iterator[Chunk]:
    rows: Iterator[dict[str, Any]] = (
        row if isinstance(row, dict) else {"point": row} for row in values
    )
    if wanted.has_rotation_matrix and not wanted.key:
        rows = (with_pose(row) for row in rows)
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
