"""Reading a user's own queries, and the ids of their relevant rows, from files."""

import json
import os
from pathlib import Path
from typing import Any

from manifold_milvus.admin.importing.inputs import read_queries
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.formats import ReadOptions
from manifold_milvus.formats.files import reading
from manifold_milvus.formats.table import Table
from manifold_milvus.formats.text import open_text, text_rows
from manifold_milvus.search.ids import converted
from manifold_milvus.store.collection import Collection

_FORMS = "a JSON list of lists, a JSON object by query, or a CSV file with the columns query,id"


def read_judged(collection: Collection, data: Any, relevant: Any) -> tuple[Any, Any]:
    """Both as they are, or read if they are paths.

    A file names a query by its id in the file of queries, or else by its number from 0.
    """
    manifold, names = collection.manifold, None
    if isinstance(data, str | os.PathLike):
        data, names, _ = read_queries(collection, [data], ReadOptions())
    if data is None or not isinstance(relevant, str | os.PathLike):
        return data, relevant

    lists = _read_lists(Path(relevant))
    if isinstance(lists, dict):
        queries = [str(name) for name in names or range(len(manifold.stack(data)))]
        if unknown := lists.keys() - set(queries):
            raise InvalidInputError(
                f"{relevant} names the query {min(unknown)!r}, and the queries go from "
                f"{queries[0]!r} to {queries[-1]!r}"
            )
        lists = [lists.get(query, []) for query in queries]
    if not isinstance(lists, list) or not all(isinstance(ids, list) for ids in lists):
        raise InvalidInputError(f"{relevant} must be {_FORMS}")
    return data, [converted(ids, collection.spec.id_type) for ids in lists]


def _read_lists(path: Path) -> Any:
    with reading(path):
        if path.suffix.lower() != ".json":
            return _read_pairs(path)
        with open_text(path) as stream:
            return json.load(stream)


def _read_pairs(path: Path) -> dict[str, list[str]]:
    options = ReadOptions(header=True)
    table = Table(path, text_rows(path, options, of_labels=True)[0], options)
    names = [name.casefold() for name in table.names or ()]
    # Any other column might say that a pair is not relevant.
    if sorted(filter(None, names)) != ["id", "query"]:
        raise InvalidInputError(f"{path} must be {_FORMS}, and no others")
    rows = table.all_rows()
    queries, ids = table.ids(rows, names.index("query")), table.ids(rows, names.index("id"))
    lists: dict[str, list[str]] = {}
    for query, id_ in zip(queries, ids, strict=True):
        lists.setdefault(query, []).append(id_)
    return lists
