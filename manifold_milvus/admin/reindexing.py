"""Rebuilding a collection from its raw points, and swapping the result in under the same name.

The old collection is frozen, copied, and compared with its copy. Only then do two renames swap
them. It serves reads throughout, and is dropped last, so a crash at any point loses nothing.
"""

import hashlib
import json
import logging
import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from manifold_milvus.adapters.fitting import sample_size
from manifold_milvus.admin.salvage import open_despite_damage
from manifold_milvus.admin.verification import checkable_pages, row_damage
from manifold_milvus.arrays import Array
from manifold_milvus.client import ManifoldClient
from manifold_milvus.errors import (
    CollectionBusyError,
    DamagedSpecError,
    InvalidInputError,
    StoreError,
)
from manifold_milvus.manifolds import Manifold
from manifold_milvus.manifolds.choice import ManifoldChoice, as_choice
from manifold_milvus.progress import progress
from manifold_milvus.records.ids import ID
from manifold_milvus.records.projection import Projection
from manifold_milvus.service import lifecycle
from manifold_milvus.store import catalog
from manifold_milvus.store.collection import FROZEN_PROPERTY, SPECTRAL_PROPERTY, Collection
from manifold_milvus.store.indexes import Index
from manifold_milvus.store.layout import DEFAULT_PARTITION, PARTITION, metadata_of
from manifold_milvus.store.spec import Spec
from manifold_milvus.store.spectral import SpectralBuild, table_prefix
from manifold_milvus.store.swap import REPLACES_PROPERTY, recover, swap
from manifold_milvus.store.table import Row
from manifold_milvus.store.writer import writing

logger = logging.getLogger(__name__)


def reindex(
    client: ManifoldClient,
    name: str,
    manifold: Manifold | ManifoldChoice | str | None = None,
    *,
    vector: str = "auto",
    index_type: str | None = None,
    index_params: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Fit a new pole and vector on the stored points, and return the new description.

    ``manifold`` changes the metric or shrinkage, and is needed if the spec is damaged. Searches go
    on meanwhile; writes are refused with ``CollectionBusyError``.
    """
    real_name = recover(client.catalog.connection, name)
    try:
        old = client.catalog.open(real_name)
        chosen, keeps_spectral = _changed(old.manifold, manifold), True
    except DamagedSpecError:
        if manifold is None:
            raise
        old = open_despite_damage(client.catalog.connection, real_name, as_choice(manifold))
        chosen, keeps_spectral = old.manifold, False
    index = _index(old, index_type, index_params)
    sample = old.strongly().sample(sample_size(chosen.point_shape))
    if problems := _sample_problems(chosen, sample.points):
        row, problem = next(iter(problems.items()))
        raise InvalidInputError(f"the stored point of id {sample.ids.tolist()[row]!r} {problem}")
    spec = lifecycle.plan(
        old.connection,
        chosen,
        sample.points if len(sample) else None,
        vector=vector,
        id_type=old.spec.id_type,
        index_type=index.type,
        index_params=index.params,
    )
    _rebuild(client, old, spec, keeps_spectral and spec.adapter.manifold == old.manifold)
    return client.describe_collection(name)


def set_index(
    client: ManifoldClient,
    name: str,
    index_type: str,
    index_params: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Change the index and keep the pole. It is a reindex, so searches never stop."""
    index = Index.of(index_type, index_params)
    old = client.catalog.open(recover(client.catalog.connection, name))
    _rebuild(client, old, old.spec.moved(index, old.connection), keeps_spectral=True)
    return client.describe_collection(name)


def abort_reindex(client: ManifoldClient, name: str) -> None:
    """Let a collection take writes again after a reindex was killed, without finishing it."""
    connection = client.catalog.connection
    real_name = recover(connection, name)
    connection.call("alter_collection_properties", real_name, {FROZEN_PROPERTY: ""})
    catalog.drop_helpers(connection, catalog.helper_prefix("next", real_name))


def _changed(current: Manifold, wanted: Manifold | ManifoldChoice | str | None) -> Manifold:
    if wanted is None:
        return current
    chosen = as_choice(wanted).sized(current.point_shape)
    if chosen.point_shape != current.point_shape:
        raise InvalidInputError(
            f"the points have shape {current.point_shape}, which {chosen!r} does not take"
        )
    return chosen


def _sample_problems(manifold: Manifold, points: Array) -> dict[int, str]:
    with suppress(InvalidInputError):
        manifold = manifold.fit(points)
    return manifold.problems(points)


def _index(old: Collection, index_type: str | None, params: Mapping[str, Any] | None) -> Index:
    if index_type is not None:
        return Index.of(index_type, params)
    return Index.of(old.spec.index.type, old.spec.index.params | dict(params or {}))


def _rebuild(client: ManifoldClient, old: Collection, spec: Spec, keeps_spectral: bool) -> None:
    connection, name, token = old.connection, old.name, secrets.token_hex(4)
    staging = f"{catalog.helper_prefix('next', name)}_{token}"

    def properties() -> dict[str, str]:
        return dict(connection.call("describe_collection", name)["properties"])

    try:
        catalog.create_physical(connection, staging, spec)
        new = catalog.Catalog(connection).open(staging)
        with connection.lock(old.layout.fields.checksum):
            old.set_properties({FROZEN_PROPERTY: token})
        catalog.drop_helpers(connection, catalog.helper_prefix("next", name), keep=staging.__eq__)
        _copy(old.strongly(), new)

        inherited = properties()
        if inherited.pop(FROZEN_PROPERTY, None) != token:
            raise CollectionBusyError(
                "another reindex, or an abort, took over; this one changed nothing"
            )
        build = SpectralBuild.in_service(inherited)
        if not keeps_spectral:
            inherited.pop(SPECTRAL_PROPERTY, None)
        inherited[REPLACES_PROPERTY] = old.layout.fields.checksum
        new.set_properties(inherited)
    except BaseException:
        with suppress(StoreError):
            if properties().get(FROZEN_PROPERTY) == token:
                old.set_properties({FROZEN_PROPERTY: ""})
            connection.call("drop_collection", staging)
        raise

    swap(connection, name, staging)
    client.catalog.forget(name)
    kept = build.tables if build and keeps_spectral else []
    for prefix in (table_prefix(old.layout.fields.checksum), *(build.tables if build else ())):
        catalog.drop_helpers(connection, prefix, keep=kept.__contains__)
    logger.info("%r is reindexed", name)


def _copy(old: Collection, new: Collection) -> None:
    for partition in set(old.partitions()) - {DEFAULT_PARTITION}:
        new.connection.call("create_partition", new.name, partition)
    copied, total = 0, old.count()
    with progress("copying", total) as advance:
        for rows in old.pages(Projection(point=True, keys=None)):
            batch = old.batch(rows)
            for row, problem in new.manifold.problems(batch.points).items():
                raise InvalidInputError(f"the stored point of id {rows[row][ID]!r} {problem}")
            with writing(new, more_to_come=True) as writer:
                writer.put(batch, [row[PARTITION] for row in rows])
            copied += _fingerprint(new, batch.points, rows)
            advance(len(rows))
    new.flush()
    with progress("checking the copy", total) as advance:
        for rows in checkable_pages(new.strongly()):
            for id_, problem in row_damage(new, rows):
                raise StoreError(f"in the copy, id {id_!r} {problem}. The original is unchanged")
            copied -= _fingerprint(new, new.layout.points(rows), rows)
            advance(len(rows))
    if copied:
        raise StoreError(
            "the copy differs from the original, which is unchanged; run reindex again"
        )


def _fingerprint(collection: Collection, points: Array, rows: Sequence[Row]) -> int:
    """A sum of hashes, which does not depend on the order of the rows."""
    total = 0
    for packed, row in zip(collection.manifold.pack(points), rows, strict=True):
        labels = json.dumps([row[ID], row[PARTITION], metadata_of(row)], sort_keys=True).encode()
        total += int.from_bytes(hashlib.blake2b(packed.tobytes() + labels, digest_size=16).digest())
    return total
