"""Rebuilding a collection from its raw points, and swapping the result in under the same name.

Readers and writers go on while a copy is filled and checked. Writers then wait while the last
changes are copied and two renames swap the pair. Other tools do not wait, so the original is
compared with what was copied once more, and only then dropped.
"""

import logging
import secrets
import time
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from manifold_milvus.adapters.fitting import sample_size, usable_vectors
from manifold_milvus.admin.lost_spec import stand_in_spec
from manifold_milvus.admin.mirror import Mirror
from manifold_milvus.client import ManifoldClient
from manifold_milvus.engine import Engine
from manifold_milvus.errors import (
    CollectionBusyError,
    CollectionError,
    CollectionNotFoundError,
    InvalidInputError,
    InvalidPointError,
    RefusedError,
    StaleError,
    StoreError,
)
from manifold_milvus.manifolds import Manifold
from manifold_milvus.manifolds.choice import ManifoldChoice, as_choice
from manifold_milvus.reports import CollectionDescription
from manifold_milvus.search.batch import Batch
from manifold_milvus.search.ids import RESERVED_PREFIX
from manifold_milvus.store import catalog, creation, helpers, names, swap
from manifold_milvus.store.blueprint import TIMES_PROPERTY
from manifold_milvus.store.build_table import table_in_service
from manifold_milvus.store.collection import Collection
from manifold_milvus.store.spec import Spec
from manifold_milvus.store.spec_storage import SPEC_PROPERTY

logger = logging.getLogger(__name__)

# Writers wait for the last round, so rounds go on until one is this short or no longer shrinks.
_FEW_CHANGES = 2000
_HEARTBEAT_SECONDS = 1.0
_OUSTED = "another reindex, or an abort, took over; this one changed nothing"
_OUSTED_LATE = (
    "another reindex, or an abort, took over before the last comparison; repeat any write that "
    "plain pymilvus made at the end of this one"
)
_NOT_INHERITED = (SPEC_PROPERTY, TIMES_PROPERTY, swap.LOCK_PROPERTY, creation.UNFINISHED_PROPERTY)


def reindex(
    client: ManifoldClient,
    name: str,
    manifold: Manifold | ManifoldChoice | str | None = None,
    *,
    vector: str | None = None,
    index_type: str | None = None,
    index_params: Mapping[str, Any] | None = None,
) -> CollectionDescription:
    """Fit a new pole and vector on the stored points, and describe the collection as it is then.

    Whatever is not named stays as it was. Searches and writes go on meanwhile. If another reindex,
    or an abort, takes over, it raises ``CollectionBusyError``.

    Parameters
    ----------
    manifold : Manifold or str, optional
        Changes the metric or shrinkage, and is needed if the spec is damaged.
    vector, index_type, index_params : optional
        As in ``create_collection``.
    """
    old = _open(client, name, manifold)
    chosen = _changed(old.manifold, manifold)
    index = old.index.changed(index_type, index_params)
    sample = _sample(old, chosen)
    if vector is None:
        named = old.spec.named_vector
        vector = named if named in usable_vectors(chosen, index.use) else "auto"
    capabilities, id_type = old.engine.capabilities, old.spec.id_type
    try:
        points = sample.points if len(sample) else None
        spec = creation.plan_spec(
            capabilities, chosen, points, vector=vector, id_type=id_type, index=index
        )
    except InvalidPointError as error:
        id_ = sample.ids.item(error.index)
        raise InvalidInputError(f"the stored point of id {id_!r} {error.problem}") from None
    _Rebuild(_taken_over(old)).run(spec)
    is_same_space = bool(old.layout.text) and spec.adapter.manifold == old.manifold
    if table_in_service(old.properties) and not is_same_space:
        client.build_spectral(old.name)  # the former graph serves until then
    return client.describe_collection(old.name) | {"collection_name": name}


def set_index(
    client: ManifoldClient,
    name: str,
    index_type: str,
    index_params: Mapping[str, Any] | None = None,
) -> CollectionDescription:
    """Change the index and keep the pole. It is a ``reindex``, so searches and writes go on."""
    old = _open(client, name)
    sample = _sample(old, old.manifold).points
    index = old.index.changed(index_type, index_params)
    spec = old.spec.moved(index, old.engine.capabilities, sample if len(sample) else None)
    _Rebuild(_taken_over(old)).run(spec)
    return client.describe_collection(old.name) | {"collection_name": name}


def abort_reindex(client: ManifoldClient, name: str) -> None:
    """End a reindex that is running or was killed, and remove its unfinished copy."""
    _clear_earlier(client.catalog.engine, name)


def _clear_earlier(engine: Engine, name: str) -> None:
    found = swap.locate(engine, name)
    creation.require_fields(found)
    own = swap.own_name(engine, found, name)
    helpers.drop_helpers(engine, names.helper_prefix("next", own))
    swap.finish(engine, own)
    if lock := swap.ReindexLock.on(swap.locate(engine, own)):
        swap.release(engine, own, lock.token)
    helpers.drop_orphans(engine, own)


def _open(
    client: ManifoldClient, name: str, manifold: Manifold | ManifoldChoice | str | None = None
) -> Collection:
    engine = client.catalog.engine
    engine.capabilities.require_renames()
    own = client.catalog.afresh()
    if manifold is not None:
        own.lost_spec = partial(stand_in_spec, engine, as_choice(manifold))
    creation.require_fields(swap.locate(engine, name))
    collection = own.open(name)
    collection.load()
    return collection


def _sample(collection: Collection, manifold: Manifold) -> Batch:
    size = sample_size(manifold.point_shape)
    return collection.run(lambda current: current.strongly().sample(size))


def _taken_over(planned_for: Collection) -> Collection:
    """This ends any other reindex, so it waits until all arguments are known to be good."""
    _clear_earlier(planned_for.engine, planned_for.name)
    collection = planned_for.reopened()
    if collection.checksum != planned_for.checksum:
        raise CollectionBusyError(_OUSTED)
    collection.load()
    return collection


def _changed(current: Manifold, wanted: Manifold | ManifoldChoice | str | None) -> Manifold:
    if wanted is None:
        return current
    if isinstance(wanted, Manifold):
        chosen = wanted
    else:
        chosen = as_choice(wanted).over(current).sized(current.point_shape)
    if chosen.point_shape != current.point_shape:
        raise InvalidInputError(
            f"the points have shape {current.point_shape}, which {chosen!r} does not take"
        )
    return chosen


class _Rebuild:
    def __init__(self, old: Collection) -> None:
        self._old, self._engine = old, old.engine
        # The one that bears the lock: the original, and after the swap its successor.
        self._locked = old
        self._lock, self._last_heartbeat = swap.ReindexLock(secrets.token_hex(4), old.name), 0.0
        self._copy = names.copy_name(old.name, self._lock.token)
        self._has_copy = False

    def run(self, spec: Spec) -> None:
        engine, old, token = self._engine, self._old, self._lock.token
        running = old.memory.stores.process.reindexes
        running.add(token)
        try:
            self._catch_up(*self._swap_in(spec))
            swap.release(engine, old.name, token)
        finally:
            running.discard(token)
        current = helpers.helper_prefixes(swap.locate(engine, old.name))
        former = helpers.helper_prefixes(self._old.description)
        helpers.drop_helpers(engine, former, keep=lambda helper: helper.startswith(current))
        logger.info("%r is reindexed", old.name)

    def _swap_in(self, spec: Spec) -> tuple[Mirror, Collection]:
        engine, old, token = self._engine, self._old, self._lock.token
        try:
            copy = self._create_copy(spec)
            mirror = self._fill(copy)
            swap.swap(engine, old.description, token)
        except BaseException as error:
            try:
                lost_something = RefusedError | StaleError | CollectionNotFoundError
                is_ousted = isinstance(error, lost_something) and self._is_ousted()
                swap.release(engine, old.name, token)
                helpers.drop_orphans(engine, old.name)
            except StoreError as later:
                error.add_note(f"Its copy is left until the next reindex or abort: {later}")
            else:
                if is_ousted:
                    raise CollectionBusyError(_OUSTED) from error
            raise
        return mirror, copy

    def _is_ousted(self) -> bool:
        """Whether someone else has dropped the copy."""
        if not self._has_copy or self._engine.describe(self._copy):
            return False
        current = swap.find(self._engine, self._old.name)
        return not (current and swap.replaces(current, self._old.description))

    def _create_copy(self, spec: Spec) -> Collection:
        engine, old = self._engine, self._old
        vectors = [field.name for field in old.description.fields if field.is_vector]
        for name in (*old.description.functions, *vectors):
            if not name.startswith(RESERVED_PREFIX):
                raise CollectionError(
                    f"a copy of {old.name!r} would lack {name!r}; drop that first"
                )
        old.require_no_strays()
        engine.grants(old.name)  # so that a missing privilege stops it before the work
        replicas = engine.replicas(old.name)
        try:
            creation.create(engine, self._copy, spec, old.blueprint, replicas, owner=old.name)
        except RefusedError as error:
            if error.code == error.COLLECTION_NOT_FOUND:
                raise CollectionBusyError(_OUSTED) from error
            raise
        self._has_copy = True
        return catalog.Catalog(old.memory.stores).open(self._copy)

    def _fill(self, copy: Collection) -> Mirror:
        mirror = Mirror(copy, self._heartbeat)
        self._announce(self._lock)
        changes = mirror.follow(self._old)
        copy.flush()
        self._match_partitions()
        while changes > _FEW_CHANGES:
            changes, before = mirror.follow(self._old), changes
            if changes > 0.8 * before:
                break
        self._announce(self._lock._replace(frozen=True))
        mirror.finish(self._old)
        self._hand_over(copy)
        self._require_lock()
        return mirror

    def _catch_up(self, mirror: Mirror, copy: Collection) -> None:
        """Our own writers still wait, since the successor may lack some edits until then."""
        try:
            found, self._locked = self._engine.describe(self._copy), self._old.reopened()
            is_ours = self._locked.checksum == copy.checksum and self._locked.lock == self._lock
            if not (found and is_ours):
                logger.warning("%r is reindexed, but %s", self._old.name, _OUSTED_LATE)
                return
            found = replace(found, fields=self._old.description.fields)
            original = replace(self._old, description=found)
            original.load()
            self._locked.load()
            mirror.catch_up(original, self._locked)
        except BaseException as error:
            error.add_note(
                f"The collection is reindexed, but may lack the last writes of other tools. Until "
                f"the next write, reindex or abort, the original is kept as {self._copy!r}."
            )
            raise

    def _announce(self, lock: swap.ReindexLock) -> None:
        if lock.frozen:
            self._require_lock()
        self._set_lock(lock)
        time.sleep(self._engine.capabilities.lease_seconds)
        self._require_lock()

    def _set_lock(self, lock: swap.ReindexLock) -> None:
        self._lock = lock
        self._locked.set_properties(lock.as_property())

    def _heartbeat(self) -> None:
        """Show waiting writers that this reindex lives."""
        if self._lock.frozen and time.monotonic() - self._last_heartbeat > _HEARTBEAT_SECONDS:
            self._require_lock()
            self._set_lock(self._lock._replace(heartbeat=self._lock.heartbeat + 1))
            self._last_heartbeat = time.monotonic()

    def _require_lock(self) -> None:
        current, is_swapped = self._locked.reopened(), self._locked.checksum != self._old.checksum
        if current.lock != self._lock or current.checksum != self._locked.checksum:
            raise CollectionBusyError(_OUSTED_LATE if is_swapped else _OUSTED)
        self._locked = current
        if is_swapped:
            return
        if current.description.fields != self._old.description.fields:
            raise CollectionBusyError("the schema changed meanwhile; run the reindex again")
        self._old = current

    def _match_partitions(self) -> None:
        if not self._old.description.partition_key:
            wanted, present = set(self._old.partitions), set(self._engine.partitions(self._copy))
            for partition in wanted - present:
                self._engine.create_partition(self._copy, partition)
            for partition in present - wanted:
                self._engine.drop_partition(self._copy, partition)

    def _hand_over(self, copy: Collection) -> None:
        """Give the copy all else that the original has by now."""
        engine, old = self._engine, self._old
        self._match_partitions()
        for grant in engine.grants(old.name):
            engine.grant(self._copy, grant)
        indexed = {index.field for index in engine.indexes(self._copy)}
        for index in old.blueprint.scalar_indexes(engine.capabilities):
            if index.field not in indexed:
                engine.create_index(self._copy, index)
        inherited = {
            key: value
            for key, value in old.properties.items()
            if key not in _NOT_INHERITED and copy.properties.get(key) != value
        }
        lineage = {
            swap.REPLACES_PROPERTY: old.checksum,
            swap.ORIGIN_PROPERTY: swap.origin(old.description),
        }
        # With the lock, the copy takes no write for as long as the original could come back.
        copy.set_properties(inherited | lineage | self._lock.as_property())
