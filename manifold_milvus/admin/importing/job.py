"""Loading files, exports and ordinary collections. Everything is checked before the first write."""

import json
import pickle
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

import numpy as np

from manifold_milvus.admin.importing import numbering
from manifold_milvus.admin.importing.checking import Piece, RowCheck
from manifold_milvus.admin.importing.inputs import Inputs, chosen_descriptor
from manifold_milvus.admin.importing.pages import Pages
from manifold_milvus.admin.importing.plan import Plan, fit_despite_bad_rows
from manifold_milvus.admin.importing.settings import Settings
from manifold_milvus.admin.importing.writing import RowWriter
from manifold_milvus.arrays import Id
from manifold_milvus.client import ManifoldClient
from manifold_milvus.errors import (
    CollectionExistsError,
    DuplicateIdError,
    InvalidInputError,
    InvalidPointError,
    StoreError,
)
from manifold_milvus.formats.files import StrPath, exported_spec, find_files, reading
from manifold_milvus.formats.options import ReadOptions
from manifold_milvus.manifolds import Manifold
from manifold_milvus.manifolds.choice import ManifoldChoice, as_choice
from manifold_milvus.progress import progress
from manifold_milvus.reports import ImportReport
from manifold_milvus.search.ids import IdType, as_id_type, converted
from manifold_milvus.store import creation, swap
from manifold_milvus.store.blueprint import Blueprint
from manifold_milvus.store.collection import Collection
from manifold_milvus.store.creation import plan_spec
from manifold_milvus.store.indexes import Index
from manifold_milvus.store.layout import stored_width
from manifold_milvus.store.names import DESCRIPTOR_PROPERTY, LABELS_PROPERTY, check_name
from manifold_milvus.store.spec import Spec


@dataclass(frozen=True)
class _Origin:
    """What the source knows of the collection that its rows come from."""

    spec: Spec | None = None
    blueprint: Blueprint | None = None
    partitions: Sequence[str] = ()
    descriptor: str | None = None
    labels: Sequence[str] | None = None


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
) -> ImportReport:
    """Stream files and folders into a collection, which is created if needed.

    Rows that are stored already are passed over, so running it again finishes an interrupted job.

    Parameters
    ----------
    client : ManifoldClient
        An open client.
    name : str
        The collection's name, or an alias.
    paths : list of str or path
        Files and folders.
    manifold : Manifold or str, optional
        A manifold, or a kind such as "spd" whose sizes come from the data. An export or an existing
        collection needs none.
    ids : str or path, optional
        A ``.npy`` vector, or text with one id a line.
    metadata : str or path, optional
        A table, joined by id or by order.
    descriptor : str, optional
        "affine-shape" or "elastic-shape".
        Turns landmarks or outlines into points.
    options : ReadOptions, optional
        What settles an ambiguous file.
    **settings
        How a new collection is made, as in ``create_collection``; and ``partition``,
        ``skip_invalid``, ``upsert``, ``append``, ``dry_run`` and ``on_plan``.

    Returns
    -------
    ImportReport
        The plan, and the counts.

    Raises
    ------
    InvalidInputError
        If a file cannot be read, or can be read in two ways. Nothing is written.
    """
    if isinstance(paths, str | Path) or not paths:
        raise InvalidInputError("paths is a list of files and folders, with at least one")
    origin = _origin_of(client, paths[0], [Path(own) for own in (ids, metadata) if own])
    job = _Import(client, name, manifold, Settings(**settings), origin)
    if origin.spec:  # an export's points have been through its descriptor already
        to_apply, to_record = None, origin.descriptor
    else:
        to_apply = to_record = chosen_descriptor(job.existing, descriptor)
    options = options or ReadOptions()
    inputs = Inputs.of(paths, job.choice, options, to_apply, job.existing, ids, metadata)
    inputs.labels = inputs.labels or origin.labels
    # Only an export, or ids that the user lists, may name a row that was counted for a file.
    if job.existing and not (ids or origin.spec):
        job.writer = replace(job.writer, counted=numbering.counted_ranges(job.existing.properties))
    with job.noting_what_is_stored(), TemporaryFile() as spool:
        has_text = any(file.format.is_text for file in inputs.files)
        pieces = _Spooled(inputs, spool) if has_text else inputs
        plan = job.plan(pieces)
        labels = json.dumps(inputs.labels) if inputs.labels else ""
        # Too many labels for a property are a numbered series, which needs none.
        properties = {
            DESCRIPTOR_PROPERTY: to_record,
            LABELS_PROPERTY: labels if len(labels) < 2**16 else None,
        }
        part = json.dumps([options.key, list(options.columns), options.header])
        return job.run(pieces, plan, part, properties, inputs.files_left_out)


class _Spooled:
    """Text is slow to parse, so its pieces wait in a temporary file for the later passes."""

    def __init__(self, pieces: Iterable[Piece], spool: IO[bytes]) -> None:
        self._unread, self._spool, self._count = iter(pieces), spool, 0

    def __iter__(self) -> Iterator[Piece]:
        self._spool.seek(0)
        for _ in range(self._count):
            yield pickle.load(self._spool)
        for piece in self._unread:
            pickle.dump(piece, self._spool)
            self._count += 1
            yield piece


def _origin_of(client: ManifoldClient, path: StrPath, companions: list[Path]) -> _Origin:
    """What the first file of points says of itself, if it is an export."""
    (first, *_), _ = find_files([path], [own for own in companions if own.exists()])
    with reading(first.path):
        if not (stored := exported_spec(first.path)):
            return _Origin()
        return _Origin(
            Spec.parse(json.dumps(stored["spec"]), str(first.path)),
            Blueprint(**stored.get("schema", {})).moved(client.catalog.engine.capabilities),
            stored["partitions"],
            stored.get("descriptor"),
            stored.get("labels"),
        )


def import_collection(
    client: ManifoldClient,
    name: str,
    source: str,
    manifold: Manifold | ManifoldChoice | str | None = None,
    *,
    vector_field: str | None = None,
    **settings: Any,
) -> ImportReport:
    """Copy an ordinary collection's vectors, keys and fields, as "sphere" or "euclidean" points.

    ``source`` is its name, and ``vector_field`` picks among several dense vectors. The other
    arguments and the report are those of `import_files`.
    """
    pages = Pages(client.catalog, source, vector_field)
    settings["id_type"] = settings.get("id_type") or pages.source.spec.id_type
    job = _Import(client, name, manifold, Settings(**settings), _Origin(None, pages.blueprint))
    with job.noting_what_is_stored():
        return job.run(pages, job.plan(pages))


class _Import:
    def __init__(
        self,
        client: ManifoldClient,
        name: str,
        manifold: Manifold | ManifoldChoice | str | None,
        settings: Settings,
        origin: _Origin,
    ) -> None:
        self._client, self._name, self._settings, self._origin = client, name, settings, origin
        self.writer = RowWriter(settings.upsert)
        # Once writing has begun: how many rows are known to be stored, and how many there are.
        self._progress: tuple[int, int] | None = None
        self.existing = _existing(client, name)
        self._spec = self.existing.spec if self.existing else origin.spec
        held = self.existing.blueprint if self.existing else origin.blueprint
        self._blueprint = settings.blueprint(held)
        if self.existing and self._blueprint != held:
            raise InvalidInputError(
                f"{name!r} exists with other fields or options than those given; leave them out"
            )
        if self._blueprint.has_partition_key and (settings.partition or origin.partitions):
            raise InvalidInputError("a collection with a partition key has no named partitions")
        if settings.upsert and settings.append:
            raise InvalidInputError("--upsert replaces rows and --append keeps them; choose one")
        check_name(name)
        if settings.partition:
            check_name(settings.partition, "partition")
        # So that a bad index is refused before the files are read.
        self._index_over(self._spec.index if self._spec else Index.of("FLAT"))
        if self._spec:
            known = self._spec.adapter.manifold
            if manifold is not None and not as_choice(manifold).describes(known):
                raise InvalidInputError(f"the manifold is {known!r} already; leave --manifold out")
            self._refuse_other_settings(self._spec)
            manifold = known
        if manifold is None:
            raise InvalidInputError(f"{name!r} does not exist yet, so say --manifold, such as spd")
        self.choice = as_choice(manifold)

    @contextmanager
    def noting_what_is_stored(self) -> Iterator[None]:
        try:
            yield
        except (KeyboardInterrupt, StoreError) as error:
            if self._progress is None:
                error.add_note("This import has stored nothing")
            else:
                stored, total = self._progress
                error.add_note(
                    f"At least {stored:,} of the {total:,} rows are stored in {self._name!r}; "
                    "run the same import again to add the rest"
                )
            raise

    def plan(self, pieces: Iterable[Piece]) -> Plan:
        return Plan.of(pieces, sampled=self._spec is None)

    def run(
        self,
        pieces: Iterable[Piece],
        plan: Plan,
        part: str = "",
        properties: Mapping[str, str | None] | None = None,
        files_left_out: Sequence[str] = (),
    ) -> ImportReport:
        """``part`` says which part of each file is read, and so tells its ranges of ids apart."""
        settings = self._settings
        lines = plan.lines(files_left_out)
        if settings.on_plan:
            settings.on_plan(lines)
        spec = self.existing.spec if self.existing else self._new_spec(plan)
        counter = numbering.Numbering(plan.unnamed, part, plan.first_free_id, settings.append)
        scalars, counted = self._blueprint.scalars, counter.planned(self.existing)
        checking = RowCheck(spec, settings.skip_invalid, settings.partition, scalars, counted)
        self._check(pieces, checking, plan.rows)

        collection = self.existing
        imported = already_stored = 0
        if not settings.dry_run:
            collection = collection or self._create(spec)
            known = collection.properties
            if new := {k: v for k, v in (properties or {}).items() if v and k not in known}:
                collection.set_properties(new)
            checking.counted_ids = counter.reserved(collection)
            imported, already_stored = self._fill(collection, pieces, plan, checking)
            collection = collection.reopened()
        return {
            "collection": self._name,
            "manifold": repr(spec.adapter.manifold),
            "plan": lines,
            "created": self.existing is None and not settings.dry_run,
            "imported": imported,
            "already_stored": already_stored,
            "count": collection.strongly().count() if collection else 0,
            "skipped": checking.skipped,
            "files_left_out": list(files_left_out),
        }

    def _fill(
        self, collection: Collection, pieces: Iterable[Piece], plan: Plan, checking: RowCheck
    ) -> tuple[int, int]:
        """How many rows were written, and how many were there already."""
        for partition in self._origin.partitions:
            self._client.create_partition(collection.name, partition)
        written = present = 0
        total = plan.rows - len(checking.skipped)
        self._progress = 0, total
        with progress("importing", plan.rows) as advance:
            for rows in replace(checking, skipped=[]).batches(pieces):
                collection = collection.reopened()
                fresh = collection.run(partial(self.writer.write, rows))
                written += fresh
                present += len(rows.batch) - fresh
                self._progress = written + present, total
                advance(len(rows.batch))
        return written, present

    def _index_over(self, index: Index) -> Index:
        return index.changed(self._settings.index_type or None, self._settings.index_params)

    def _new_spec(self, plan: Plan) -> Spec:
        settings, capabilities = self._settings, self._client.catalog.engine.capabilities
        if self._spec:
            index = self._index_over(self._spec.index)
            return self._spec.moved(index, capabilities)
        if not plan.rows:
            raise InvalidInputError("there are no points to import")
        shape = plan.shapes.most_common(1)[0][0]
        try:
            manifold = self.choice.sized(shape)
        except InvalidInputError as error:
            raise InvalidInputError(f"{error} (the points have shape {shape})") from None
        stored_width(manifold)  # it refuses points that are too large, before the fit
        manifold, sample = fit_despite_bad_rows(manifold, plan.samples[shape][1])
        return plan_spec(
            capabilities,
            manifold,
            sample if len(sample) else None,
            vector=settings.vector,
            id_type=settings.id_type or ("int" if plan.all_whole else "str"),
            index=Index.of(settings.index_type or "FLAT", settings.index_params),
        )

    def _check(self, pieces: Iterable[Piece], check: RowCheck, total: int) -> None:
        hashes = [np.empty(0, int)]
        with progress("checking", total) as advance:
            for rows in check.batches(pieces):
                hashes.append(np.fromiter(map(hash, rows.batch.ids[rows.named].tolist()), int))
                if self.existing:
                    self.writer.new_rows(self.existing, rows)
                advance(len(rows.batch))
        ordered = np.sort(np.concatenate(hashes))
        if suspects := set(ordered[1:][np.diff(ordered) == 0].tolist()):
            _refuse_repeats(pieces, suspects, check.spec.id_type)
        if total and len(check.skipped) == total:
            first = check.skipped[0]
            raise InvalidPointError(
                first["row"], f"of {first['file']} {first['problem']}; no row is valid"
            )

    def _refuse_other_settings(self, spec: Spec) -> None:
        settings = self._settings
        if settings.id_type:
            _require_same("--id-type", spec.id_type, as_id_type(settings.id_type))
        if settings.vector != "auto":
            _require_same("--vector", spec.adapter.name, settings.vector)
        if self.existing:
            index = self._index_over(spec.index)
            _require_same("--index", spec.index.type, index.type)
            _require_same("--param", spec.index.params, index.params)

    def _create(self, spec: Spec) -> Collection:
        try:
            creation.create(self._client.catalog.engine, self._name, spec, self._blueprint)
        except CollectionExistsError:  # another import was a moment faster
            theirs = self._client.catalog.open(self._name)
            theirs.require_own()
            if theirs.manifold != spec.adapter.manifold or theirs.spec.id_type != spec.id_type:
                raise
        return self._client.catalog.open(self._name)


def _require_same(option: str, held: object, wanted: object) -> None:
    if wanted != held:
        raise InvalidInputError(f"{option} is {held} already; leave it out, or reindex")


def _existing(client: ManifoldClient, name: str) -> Collection | None:
    """The collection of this name, which must be ours to write."""
    if (found := swap.find(client.catalog.engine, name)) is None:
        return None
    creation.require_fields(found)
    return client.catalog.read(name, _readable)


def _readable(collection: Collection) -> Collection:
    """A first read has it loaded, if it was released."""
    collection.count()
    return collection


def _refuse_repeats(pieces: Iterable[Piece], hashes: set[int], id_type: IdType) -> None:
    seen: dict[Id, str] = {}
    for piece in pieces:
        for row, id_ in enumerate(converted(piece.chunk.ids or (), id_type), piece.start):
            place = f"row {row} of {piece.source}"
            if hash(id_) in hashes and seen.setdefault(id_, place) != place:
                raise DuplicateIdError(
                    f"the id {id_!r} comes twice, in {seen[id_]} and {place}; keep one, or pass "
                    "`--renumber`"
                )
