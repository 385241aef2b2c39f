"""Reading a user's own queries from a file, under the names that their judgements use."""

import os
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from manifold_milvus.admin.importing.inputs import Inputs, chosen_descriptor, read_queries
from manifold_milvus.formats import FileError, ReadOptions
from manifold_milvus.formats.pairs import role_of
from manifold_milvus.manifolds.choice import as_choice
from manifold_milvus.store.collection import Collection


def named_queries(
    collection: Collection,
    data: str | os.PathLike[str],
    options: ReadOptions,
    skipped: list[dict[str, Any]] | None = None,
) -> Any:
    """The points: by name if the file names them, and by their row if some are ``skipped``."""
    choice, descriptor = as_choice(collection.manifold), chosen_descriptor(collection, None)
    inputs = Inputs.of([data], choice, options, descriptor, collection)
    first = next((piece.chunk for piece in inputs), None)
    if first is None:
        raise FileError(Path(data), "has no queries")
    fields = first.metadata[0] if first.metadata else {}
    columns = [name for name in fields if role_of(name) == "query id"]
    if not first.ids:  # a column called query may hold a number or a name, or else the text
        columns += [n for n in fields if role_of(n) == "query" and " " not in str(fields[n])]

    if columns and not options.id_column:
        options = replace(options, id_column=columns[0])
    points, names, _ = read_queries(collection, [data], options, skipped=skipped)
    if not names:
        raise FileError(Path(data), "has no valid queries")
    if not (columns or first.ids or skipped):
        return points
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise FileError(Path(data), f"has {count} queries named {name!r}; give each its own name")
    return dict(zip(names, points, strict=True))
