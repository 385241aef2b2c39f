"""Means of stored points."""

from collections.abc import Mapping, Sequence
from tempfile import TemporaryFile
from typing import IO, Any

import numpy as np

from manifold_milvus.arrays import Array, blocks
from manifold_milvus.client.base import Connected, scope_of
from manifold_milvus.engine import Scope
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.manifolds.means import as_given, group_means
from manifold_milvus.search.groups import Groups
from manifold_milvus.search.projection import Projection
from manifold_milvus.search.request import group_key
from manifold_milvus.search.source import require_group_key
from manifold_milvus.store.collection import Collection
from manifold_milvus.store.corpus import StoredCorpus
from manifold_milvus.telemetry import observed

_MOST_HELD_BYTES = 2**26


class MeanVerbs(Connected):
    @observed
    def mean(
        self,
        collection_name: str,
        filter: str = "",
        *,
        group_by: str | None = None,
        filter_params: Mapping[str, Any] | None = None,
        partition_names: Sequence[str] | None = None,
        consistency_level: str | None = None,
        timeout: float | None = None,
    ) -> Any:
        """The Karcher mean of the matching rows, of which there must be at least one.

        With ``group_by``, a metadata key, it gives a dict with the mean for each of its values.
        Memory stays bounded: many points are spooled to a temporary file.
        """
        scope, key = scope_of(filter, filter_params, partition_names), group_key(group_by)
        found = self.catalog.read(
            collection_name, lambda c: _means(c, scope(c), key), timeout, consistency_level
        )
        if not found and not group_by:
            raise InvalidInputError("no row passes the filter, and a mean needs at least one")
        return found if group_by else found[None]


def _means(collection: Collection, scope: Scope, group_by: str | None) -> dict[Any, Any]:
    """Each group's mean. Rows are read once, and a descent goes over them many times."""
    manifold = collection.manifold
    with TemporaryFile() as as_read, TemporaryFile() as by_group:
        points, values = _read(collection, scope, group_by, as_read)
        if group_by and set(values) == {None}:
            require_group_key(StoredCorpus(collection), group_by)
        groups = Groups().numbers(values)
        labels = dict(zip(groups.tolist(), values, strict=True))
        if len(set(labels.values())) < len(labels):
            raise InvalidInputError(
                f"{group_by!r} holds both booleans and 0 or 1, which a dict cannot tell apart; "
                "filter one kind out"
            )

        if len(labels) > 1:  # each group's points come to lie side by side
            order = np.argsort(groups, kind="stable")
            together = _allocate(by_group, len(points), points)
            for block in blocks(len(points), points[0].size):
                together[block] = points[order[block]]
            points = together
        parts = np.split(np.asarray(points), np.cumsum(np.bincount(groups))[:-1])
        means = list(group_means(manifold, parts)) if labels else []
        return {labels[number]: as_given(manifold, mean) for number, mean in enumerate(means)}


def _read(
    collection: Collection, scope: Scope, key: str | None, spool: IO[bytes]
) -> tuple[Array, list[Any]]:
    """The rows' canonical points, and their values of ``key``."""
    manifold, ids, values = collection.manifold, collection.ids(scope), list[Any]()
    points = _allocate(spool, len(ids), manifold.prepare(manifold.origin()))
    for page in collection.pages(Projection(True, (key,) if key else ()), scope, ids=ids):
        batch, start = collection.layout.batch(page), len(values)
        values += [row.get(key) if key else None for row in batch.metadata]
        if odd := [value for value in values[start:] if isinstance(value, list | dict)]:
            raise InvalidInputError(f"group_by needs single values, and a row has {odd[0]!r:.60}")
        points[start : len(values)] = manifold.canonical(batch.points)
    return points[: len(values)], values


def _allocate(spool: IO[bytes], count: int, like: Array) -> Array:
    """For ``count`` points: in memory if they are few, and otherwise in a file."""
    shape = count, *like.shape[1:]
    if count * like[0].nbytes <= _MOST_HELD_BYTES:
        return np.empty(shape, like.dtype)
    return np.memmap(spool, like.dtype, "w+", shape=shape)
