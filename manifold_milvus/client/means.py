"""Means of stored points."""

from tempfile import TemporaryFile
from typing import Any

import numpy as np

from manifold_milvus.arrays import Array, blocks
from manifold_milvus.engine import Scope
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.manifolds.means import as_given, mean_of
from manifold_milvus.progress import progress
from manifold_milvus.search.projection import Projection
from manifold_milvus.search.source import Groups
from manifold_milvus.store.collection import Collection

_MOST_HELD_BYTES = 2**26


def means(collection: Collection, scope: Scope, group_by: str | None) -> dict[Any, Any]:
    """Each group's mean. Rows are read once; a descent goes over them often, from a spool file."""
    manifold, groups, ids = collection.manifold, Groups(), collection.ids(scope)
    form = manifold.prepare(manifold.origin())
    labels: dict[int, Any] = {}
    numbers = [np.empty(0, int)]
    with TemporaryFile() as arrived, TemporaryFile() as gathered:

        def room(file: Any, count: int) -> Array:
            shape = count, *form.shape[1:]
            if count * form.nbytes <= _MOST_HELD_BYTES:
                return np.empty(shape, form.dtype)
            return np.memmap(file, form.dtype, "w+", shape=shape)

        points, count = room(arrived, len(ids)), 0
        with progress("reading", len(ids)) as advance:
            for page in collection.pages(
                Projection(True, (group_by,) if group_by else ()), scope, ids=ids
            ):
                batch = collection.layout.batch(page)
                values = [row.get(group_by or "") for row in batch.metadata]
                if odd := [value for value in values if isinstance(value, list | dict)]:
                    raise InvalidInputError(
                        f"group_by needs single values, and a row has {odd[0]!r:.60}"
                    )
                numbers.append(np.fromiter(map(groups.number, values), int))
                labels.update(zip(numbers[-1].tolist(), values, strict=True))
                points[count : (count := count + len(batch))] = manifold.canonical(batch.points)
                advance(len(batch))
        of_row = np.concatenate(numbers)
        if len(set(labels.values())) < len(labels):
            raise InvalidInputError(
                f"{group_by!r} holds both booleans and 0 or 1, which a dict cannot tell apart; "
                "filter one kind out"
            )
        if len(labels) > 1:  # each group's points come to lie side by side
            order, together = np.argsort(of_row, kind="stable"), room(gathered, count)
            for block in blocks(count, form.size):
                together[block] = points[order[block]]
            points = together
        ends = np.cumsum([0, *np.bincount(of_row)])
        return {
            labels[number]: as_given(
                manifold, mean_of(manifold, np.asarray(points[ends[number] : ends[number + 1]]))
            )
            for number in sorted(labels)
        }
