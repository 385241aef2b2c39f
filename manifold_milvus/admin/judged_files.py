"""Reading a user's own queries from a file, under the names that their judgements use."""

import os
from collections import Counter
from dataclasses import replace
from typing import Any

from manifold_milvus.admin.importing.inputs import Inputs
from manifold_milvus.formats import FileError, ReadOptions
from manifold_milvus.spectral.pairs import role_of
from manifold_milvus.store.collection import Collection


def named_queries(
    collection: Collection,
    data: str | os.PathLike[str],
    options: ReadOptions,
    skipped: list[dict[str, Any]] | None = None,
) -> Any:
    """The points: by name if the file names them, and by their row if some are ``skipped``."""
    manifold, properties = collection.manifold, collection.properties
    if (first := next(iter(Inputs([data], manifold, options, None, properties)), None)) is None:
        raise FileError(str(data), "has no queries")
    fields = first.metadata[0] if first.metadata else {}
    columns = [name for name in fields if role_of(name) == "query id"]
    if not first.ids:  # a column called query may hold a number or a name, or else the text
        columns += [n for n in fields if role_of(n) == "query" and " " not in str(fields[n])]

    if columns and not options.id_column:
        options = replace(options, id_column=columns[0])
    points, names = Inputs([data], manifold, options, None, properties).points(manifold, skipped)
    if not names:
        raise FileError(str(data), "has no valid queries")
    if not (columns or first.ids or skipped):
        return points
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise FileError(str(data), f"has {count} queries named {name!r}; give each its own name")
    return dict(zip(names, points, strict=True))
