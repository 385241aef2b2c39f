"""A list in each row of where its JSON holds None or an empty container.

A server's ``exists`` cannot be trusted there: it is true of null before Milvus 2.6, and false of
``[]``, ``{}`` and ``[null]`` from 2.6.4. So filters ask this list too.
"""

import json
from collections.abc import Mapping
from typing import Any

from manifold_milvus.schema import METADATA, Columns, Description, objects

NULL_PATHS = "_mm_null"

Path = tuple[str | int, ...]


def null_mark(path: Path) -> str:
    return json.dumps(path)


def empty_mark(path: Path) -> str:
    return f"empty {json.dumps(path)}"


def marked(metadata: Mapping[str, Any], declared: Mapping[str, Any]) -> Mapping[str, Any]:
    """A row's metadata with its list, which also covers the ``declared`` JSON fields."""
    marks: list[str] = []
    for key, value in (*metadata.items(), *declared.items()):
        _collect(value, (key,), marks)
    return {**metadata, NULL_PATHS: marks} if marks else metadata


def marked_columns(collection: Description, columns: Columns) -> Columns:
    """Whole rows, each with its list."""
    if METADATA not in columns:
        return columns
    declared = [field.name for field in collection.fields if field.type == "JSON"]
    if not declared and not any(columns[METADATA]):
        return columns
    rows = [
        marked(metadata, {name: columns[name][row] for name in declared})
        for row, metadata in enumerate(columns[METADATA])
    ]
    return columns | {METADATA: objects(rows)}


def _collect(value: Any, path: Path, marks: list[str]) -> bool:
    """Add the marks within ``value``, and say whether it holds any number, text or boolean."""
    if value is None:
        marks.append(null_mark(path))
        return False
    if not isinstance(value, dict | list):
        return True
    items = value.items() if isinstance(value, dict) else enumerate(value)
    filled = [_collect(item, (*path, step), marks) for step, item in items]
    if not any(filled):
        marks.append(empty_mark(path))
    return any(filled)
