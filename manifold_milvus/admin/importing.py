"""Loading files, exports and ordinary collections. Everything is checked before the first write."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from manifold_milvus.admin import labels
from manifold_milvus.admin.inputs import DESCRIPTOR_PROPERTY, chosen_descriptor, open_sources
from manifold_milvus.admin.labels import LabelledSources, Piece
from manifold_milvus.admin.screening import Rows, Screen
from manifold_milvus.admin.survey import Survey, fit_despite_bad_rows
from manifold_milvus.arrays import Array, Id
from manifold_milvus.client import ManifoldClient
from manifold_milvus.errors import (
    CollectionExistsError,
    DuplicateIdError,
    InvalidInputError,
    InvalidPointError,
)
from manifold_milvus.formats.files import StrPath, exported_spec, find_files, reading
from manifold_milvus.formats.source import Chunk, ReadOptions, Source
from manifold_milvus.manifolds import Manifold
from manifold_milvus.manifolds.choice import ManifoldChoice, as_choice
from manifold_milvus.progress import progress
from manifold_milvus.records.batch import Batch
from manifold_milvus.records.ids import as_id_type
from manifold_milvus.records.projection import Projection
from manifold_milvus.service import lifecycle
from manifold_milvus.service.spectral import updates
from manifold_milvus.store import catalog
from manifold_milvus.store.collection import Collection
from manifold_milvus.store.foreign import foreign_id_type, foreign_pages
from manifold_milvus.store.indexes import Index
from manifold_milvus.store.layout import DEFAULT_PARTITION, stored_width
from manifold_milvus.store.spec import Spec
from manifold_milvus.store.spectral import SpectralBuild
from manifold_milvus.store.writer import writing


@dataclass(frozen=True)
class Settings:
    """The keyword arguments of an import. The first four shape a new collection only.

    ``upsert`` replaces stored rows that differ from the file's; without it they stop the import.
    """

    id_type: type[int] | type[str] | str | None = None
    index_type: str | None = None
    index_params: Mapping[str, Any] | None = None
    vector: str = "auto"
    partition: str | None = None
    skip_invalid: bool = False
    upsert: bool = False


def import_files(
    client: ManifoldClient,
    name: str,
    paths: Sequence[StrPath],
    manifold: Manifold | ManifoldChoice | str | None = None,
    *,
    ids: StrPath | None = None,
    metadata: StrPath | None = None,
    descriptor: str | None = None,
    options: ReadOptions | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Stream files and folders into a collection, which is created if needed.

    ``manifold`` may be just a kind, such as "spd"; an export or an existing collection needs none.
    Rows that are stored already are passed over, so running it again finishes an interrupted job.
    """
    options, first = options or ReadOptions(), find_files(paths)[0][0]
    export = None
    with reading(first):
        if stored := exported_spec(first):
            export = Spec.parse(json.dumps(stored["spec"]), str(first)), list(stored["partitions"])
    job = _Import(client, name, manifold, Settings(**settings), export)
    if stored:  # an export's points have been through its descriptor already
        applied, descriptor = None, stored.get("descriptor")
    else:
        applied = descriptor = chosen_descriptor(job.existing, descriptor)
    sources = open_sources(paths, job.choice, options, applied)
    part = json.dumps([options.key, list(options.columns), options.header])
    return job.run(LabelledSources(sources, options, ids, metadata), part, descriptor)


def import_collection(
    client: ManifoldClient,
    name: str,
    source: str,
    manifold: Manifold | ManifoldChoice | str | None = None,
    *,
    vector_field: str | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Copy an ordinary collection's vectors, keys and fields, as "sphere" or "euclidean" points."""
    connection = client.catalog.connection

    def chunks() -> Iterator[Chunk]:
        return (Chunk(*page) for page in foreign_pages(connection, source, vector_field))

    settings["id_type"] = settings.get("id_type") or foreign_id_type(connection, source)
    job = _Import(client, name, manifold, Settings(**settings), None)
    return job.run(LabelledSources([Source(f"collection {source}", chunks)], ReadOptions()))


class _Import:
    def __init__(
        self,
        client: ManifoldClient,
        name: str,
        manifold: Manifold | ManifoldChoice | str | None,
        settings: Settings,
        export: tuple[Spec, list[str]] | None,
    ) -> None:
        self._client, self._name, self._settings, self._export = client, name, settings, export
        self.existing = client.catalog.open(name) if client.has_collection(name) else None
        self._spec = self.existing.spec if self.existing else export[0] if export else None
        catalog.check_name(name)
        if settings.partition:
            catalog.check_name(settings.partition, "partition")
        Index.of(settings.index_type or "FLAT", settings.index_params)
        if self._spec:
            known = self._spec.adapter.manifold
            if manifold is not None and not as_choice(manifold).describes(known):
                raise InvalidInputError(f"the manifold is {known!r} already; leave --manifold out")
            self._refuse_other_settings(self._spec)
            manifold = known
        if manifold is None:
            raise InvalidInputError(f"{name!r} does not exist yet, so say --manifold, such as spd")
        self.choice = as_choice(manifold)

    def run(
        self, pieces: LabelledSources, part: str = "", descriptor: str | None = None
    ) -> dict[str, Any]:
        """``part`` says which part of each file is read, and so tells its ranges of ids apart."""
        settings, survey = self._settings, Survey.of(pieces, sampled=self._spec is None)
        spec = self.existing.spec if self.existing else self._plan(survey)
        checking = Screen(spec, settings.skip_invalid, settings.partition)
        self._check(pieces, checking, survey.rows)

        collection = self.existing or self._create(spec)
        if descriptor and DESCRIPTOR_PROPERTY not in collection.properties:
            collection.set_properties({DESCRIPTOR_PROPERTY: descriptor})
        for partition in self._export[1] if self._export else ():
            self._client.create_partition(self._name, partition)
        first_ids = labels.reserve_ids(collection, survey.unnamed, part, survey.first_free_id)
        written = present = 0
        with progress("importing", survey.rows) as advance:
            for rows in replace(checking, first_ids=first_ids, skipped=[]).batches(pieces):
                fresh = self._client.catalog.run(self._name, partial(self._write, rows))
                written, present = written + fresh, present + len(rows.batch) - fresh
                advance(len(rows.batch))
        collection = self._client.catalog.open(self._name)
        if present and (build := SpectralBuild.in_service(collection.properties)):
            updates.catch_up(collection, build)  # the last run may have died between two writes
        collection.table().settle(written, is_flat=collection.index_type == "FLAT")
        collection.table().wait_for_writes()
        return {
            "collection": self._name,
            "manifold": repr(collection.manifold),
            "created": self.existing is None,
            "imported": written,
            "already_stored": present,
            "count": collection.count(),
            "skipped": checking.skipped,
        }

    def _plan(self, survey: Survey) -> Spec:
        settings, connection = self._settings, self._client.catalog.connection
        if self._spec:
            index = self._spec.index
            if settings.index_type:
                index = Index.of(settings.index_type, settings.index_params)
            return self._spec.moved(index, connection)
        if not survey.rows:
            raise InvalidInputError("there are no points to import")
        shape = survey.shapes.most_common(1)[0][0]
        manifold = self.choice.sized(shape)
        stored_width(manifold)
        manifold, sample = fit_despite_bad_rows(manifold, survey.samples[shape][1])
        return lifecycle.plan(
            connection,
            manifold,
            sample if len(sample) else None,
            vector=settings.vector,
            id_type=settings.id_type or ("int" if survey.all_whole else "str"),
            index_type=settings.index_type or "FLAT",
            index_params=settings.index_params,
        )

    def _check(self, pieces: Iterable[Piece], screen: Screen, total: int) -> None:
        seen: set[Id] = set()
        with progress("checking", total) as advance:
            for rows in screen.batches(pieces):
                named = rows.batch.take(np.flatnonzero(rows.named))
                for id_ in named.ids.tolist():
                    if id_ in seen:
                        raise DuplicateIdError(f"the id {id_!r} comes twice in the input; keep one")
                    seen.add(id_)
                if self.existing:
                    self._new_rows(self.existing, named)
                advance(len(rows.batch))
        if total and len(screen.skipped) == total:
            first = screen.skipped[0]
            raise InvalidPointError(
                first["row"], f"of {first['file']} {first['problem']}; no row is valid"
            )

    def _refuse_other_settings(self, spec: Spec) -> None:
        settings = self._settings
        held = {"--id-type": spec.id_type, "--vector": spec.adapter.name}
        wanted = {
            "--id-type": settings.id_type and as_id_type(settings.id_type),
            "--vector": settings.vector != "auto" and settings.vector,
        }
        if self.existing:
            held["--index"] = spec.index.type
            wanted["--index"] = settings.index_type and settings.index_type.upper()
        for option, value in wanted.items():
            if value and value != held[option]:
                raise InvalidInputError(
                    f"{option} is {held[option]} already; leave it out, or reindex"
                )

    def _create(self, spec: Spec) -> Collection:
        try:
            return self._client.catalog.create(self._client.catalog.connection, self._name, spec)
        except CollectionExistsError:  # another import was a moment faster
            theirs = self._client.catalog.open(self._name)
            if theirs.manifold != spec.adapter.manifold or theirs.spec.id_type != spec.id_type:
                raise
            return theirs

    def _new_rows(self, collection: Collection, batch: Batch) -> Array:
        """The rows that are not yet stored as they are."""
        latest, manifold = collection.strongly(), collection.manifold
        homes = latest.existing(batch.ids.tolist())
        stored = collection.batch(collection.fetch(list(homes), Projection(point=True, keys=None)))
        held, fresh = dict(_contents(manifold, stored)), []
        for row, (id_, content) in enumerate(_contents(manifold, batch)):
            in_place = self._settings.partition in (None, homes.get(id_))
            if in_place and held.get(id_) == content:
                continue
            if id_ in held and not self._settings.upsert:
                raise DuplicateIdError(
                    f"the id {id_!r} is stored with another point, metadata or partition; "
                    "pass --upsert to replace such rows"
                )
            fresh.append(row)
        return np.array(fresh, int)

    def _write(self, rows: Rows, collection: Collection) -> int:
        batch, partitions = rows.batch, rows.partitions
        with writing(collection, more_to_come=True) as writer:
            fresh = self._new_rows(collection, batch)
            for partition in dict.fromkeys(partitions):
                if partition != DEFAULT_PARTITION:
                    lifecycle.create_partition(collection, partition)
                part = batch.take(fresh[partitions[fresh] == partition])
                with updates.embedding(collection, writer, part):
                    if self._settings.upsert:
                        writer.upsert(part, None if partition == DEFAULT_PARTITION else partition)
                    else:
                        writer.insert(part, partition, check_ids=False)
        return len(fresh)


def _contents(manifold: Manifold, batch: Batch) -> Iterator[tuple[Id, tuple[bytes, Any]]]:
    """Each id with its point and metadata, in a form that compares exactly."""
    points = map(np.ndarray.tobytes, manifold.pack(batch.points))
    return zip(batch.ids.tolist(), zip(points, batch.metadata, strict=True), strict=True)
