"""JSON Lines, and JSON that holds records, points, points by id, or 3D Slicer's markups."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from manifold_milvus.formats.chunks import Chunk, Refusal, as_file_ids
from manifold_milvus.formats.landmarks import read_markups
from manifold_milvus.formats.limits import LARGEST_TEXT_BYTES, require_size, rows_per_chunk
from manifold_milvus.formats.names import ID_NAMES, find_name, id_name, points_name
from manifold_milvus.formats.options import WantedPoints
from manifold_milvus.formats.points import stacked
from manifold_milvus.formats.poses import with_pose
from manifold_milvus.formats.text import open_text
from manifold_milvus.search.ids import is_whole

_TOP_RECORDS = 16


def json_content(path: Path) -> Any:
    """The file's one value, or for JSON Lines an iterator of values."""
    if len(top := list(islice(_lines(path), 2))) == 2:
        with suppress(Refusal):
            _parsed(*top[0])
            return (_parsed(*line) for line in _lines(path))
    require_size(path.stat().st_size, LARGEST_TEXT_BYTES)
    return json.loads("".join(text for _, text in _lines(path)), object_pairs_hook=_object)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        again = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise Refusal(f"has the key {again!r} twice in one object; keep one")
    return found


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    """Those that are neither empty nor a comment, with their numbers."""
    with open_text(path) as stream:
        for number, text in enumerate(stream, 1):
            if text.lstrip()[:1] not in ("", "#", "/"):
                yield number, text


def _parsed(number: int, line: str) -> Any:
    try:
        return json.loads(line)
    except ValueError as error:
        raise Refusal(f"line {number} is not JSON: {error}") from None


def read_json(path: Path, wanted: WantedPoints) -> Iterator[Chunk]:
    content = json_content(path)
    if isinstance(content, dict) and "markups" in content:
        return read_markups(content["markups"])
    # Two lists alone, such as a mean and a spread, are one record.
    is_record = isinstance(content, dict) and len(content) == 2
    beside: dict[str, Any] = {}
    while isinstance(content, dict) and (name := _way_in(content, wanted)):
        beside |= {key: value for key, value in content.items() if key != name}
        content, is_record = content[name], False
        wanted = replace(wanted, key=(wanted.key or "")[len(name) + 1 :] or None)
    if _is_by_id(content) and not is_record:
        wanted = replace(wanted, key=None if find_name(content, wanted.key) else wanted.key)
        # As a data frame writes its other columns.
        alike = [k for k, v in beside.items() if isinstance(v, dict) and v.keys() == content.keys()]
        content = _by_id(content, {name: beside.pop(name) for name in alike})
    chunks = _records(content if isinstance(content, list | Iterator) else [content], wanted)
    return (replace(chunk, left_out=[f"the key {name}" for name in beside]) for chunk in chunks)


def _by_id(points: dict[str, Any], columns: dict[str, Any]) -> Iterator[dict[str, Any]]:
    if (key := find_name(points, *ID_NAMES)) and all(map(is_whole, points[key])):
        raise Refusal("has a list for each column; save it with a record for each point")
    for id_, point in points.items():
        yield {"id": id_} | {name: own[id_] for name, own in columns.items()} | {"point": point}


def _way_in(content: dict[str, Any], wanted: WantedPoints) -> str | None:
    """The key under which the points lie deeper, unless this object holds them itself."""
    if wanted.key:
        name = find_name(content, wanted.key, wanted.key.partition(".")[0])
        return name if name and not _has_numbers(content[name]) else None
    if not (nested := [name for name, value in content.items() if _holds_points(value)]):
        return None
    own = [name for name, value in content.items() if _has_numbers(value)]
    name = points_name(list(content), nested + own, wanted)
    return name if name in nested else None


def _holds_points(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return _is_by_id(value) or (isinstance(first, dict) and any(map(_has_numbers, first.values())))


def _is_by_id(value: Any) -> bool:
    """Whether it is an object of lists alone, the first two of which are points of one shape."""
    if not isinstance(value, dict) or not all(isinstance(own, list) for own in value.values()):
        return False
    shapes = [np.shape(point) for point in islice(value.values(), 2) if _has_numbers(point)]
    return len(shapes) == 2 and shapes[0] == shapes[1]


def _records(values: Iterable[Any], wanted: WantedPoints) -> Iterator[Chunk]:
    rows: Iterator[Any] = (row if isinstance(row, dict) else {"point": row} for row in values)
    if wanted.has_rotation_matrix and not wanted.key:
        rows = map(with_pose, rows)
    if not (top := list(islice(rows, _TOP_RECORDS))):
        raise Refusal("is empty")
    # Each key's first value that is not empty, since a record may lack its point.
    first: dict[str, Any] = {
        key: next((row[key] for row in top if row.get(key)), []) for key in top[0]
    }
    name = points_name(list(first), [key for key in first if _has_numbers(first[key])], wanted)
    key, step = id_name(list(first), wanted), rows_per_chunk((np.size(first[name]),)) // 8 + 1
    rows, start = chain(top, rows), 0
    while block := list(islice(rows, step)):
        ids = [row.pop(key, None) for row in block] if key else []
        if None in ids:
            raise Refusal(f"row {start + ids.index(None)} has no {key!r}; give it one")
        given = [row.pop(name, None) for row in block]
        points, problems = stacked([point if _has_numbers(point) else [] for point in given])
        account: dict[str, Any] = {"points_from": f"the key {name}", "ids_from": f"the key {key}"}
        yield Chunk(points, as_file_ids(ids) or None, block, problems=problems, **account)
        start += len(block)


def _has_numbers(value: Any) -> bool:
    try:
        return isinstance(value, list) and np.asarray(value, float).size > 0
    except (ValueError, TypeError):  # it is ragged, or holds other things
        return False
