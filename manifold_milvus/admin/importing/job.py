"""Loading files, exports and ordinary collections. Everything is checked before the first write."""

import json
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any, NamedTuple

import numpy as np
import pandas as pd

from manifold_milvus import errors
from manifold_milvus.admin.importing.companions import Companions
from manifold_milvus.admin.importing.inputs import Inputs
from manifold_milvus.admin.importing.numbering import Numbering, counted_ranges
from manifold_milvus.admin.importing.pages import Pages
from manifold_milvus.admin.importing.plan import Plan
from manifold_milvus.admin.importing.rows import RowWriter
from manifold_milvus.client import ManifoldClient
from manifold_milvus.engine import Capabilities
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.formats.chunks import Chunk, reading
from manifold_milvus.formats.files import StrPath, exported_spec, find_files
from manifold_milvus.formats.options import ReadOptions
from manifold_milvus.manifolds import Manifold
from manifold_milvus.manifolds.choice import ManifoldChoice, as_choice
from manifold_milvus.progress import progress
from manifold_milvus.reports import ImportReport
from manifold_milvus.search.ids import as_id_type
from manifold_milvus.store import creation, swap
from manifold_milvus.store.blueprint import Blueprint
from manifold_milvus.store.collection import Collection
from manifold_milvus.store.indexes import Index
from manifold_milvus.store.names import DESCRIPTOR_PROPERTY, LABELS_PROPERTY, check_name
from manifold_milvus.store.spec import Spec
from manifold_milvus.store.writer import Writer


class _Origin(NamedTuple):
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
    """Stream files and folders into the collection ``name``, which is created if needed.

    Rows that are stored already are passed over, so running it again finishes an interrupted job.
    If a file cannot be read, or can be read in two ways, nothing is written.

    Parameters
    ----------
    manifold : Manifold or str, optional
        A manifold, or a kind such as "spd" whose sizes come from the data. An export or an existing
        collection needs none.
    ids : str or path, optional
        A ``.npy`` vector, or text with one id a line.
    metadata : str or path, optional
        A table, joined by id or by order.
    descriptor : {"affine-shape", "elastic-shape"}, optional
        Turns landmarks or outlines into points.
    options : ReadOptions, optional
        What settles an ambiguous file.
    **settings
        How a new collection is made, as in ``create_collection``; ``partition``, ``skip_invalid``,
        ``upsert``, ``append`` and ``dry_run``, as in the command; and ``on_plan``, which is called
        with the plan before anything is written.
    """
    if isinstance(paths, str | Path) or not paths:
        raise InvalidInputError("paths is a list of files and folders, with at least one")
    options = options or ReadOptions()
    companions = Companions(ids, metadata, options)
    first_file = find_files(paths[:1], companions.paths)[0][0]
    origin = _origin_of(client.catalog.engine.capabilities, first_file.path)
    job = _Import(client, name, manifold, origin, **settings)
    stored = job.existing.properties if job.existing else {}
    # An export's points have been through its descriptor already.
    descriptor = "none" if origin.spec else descriptor
    inputs = Inputs(paths, job.choice, options, descriptor, stored, companions)
    inputs.labels = inputs.labels or origin.labels
    # Only an export, or ids that the user lists, may name a row that was counted for a file.
    protected = [] if ids or origin.spec else counted_ranges(stored)
    with TemporaryFile() as spool:
        has_text = any(file.format.is_text for file in inputs.files)
        return job.run(_Spooled(inputs, spool) if has_text else inputs, inputs, protected)


class _Spooled:
    """Text is slow to parse, so its chunks wait in a temporary file for the later passes."""

    def __init__(self, chunks: Iterable[Chunk], spool: IO[bytes]) -> None:
        self._unread, self._spool, self._count = iter(chunks), spool, 0

    def __iter__(self) -> Iterator[Chunk]:
        self._spool.seek(0)
        for _ in range(self._count):
            yield pickle.load(self._spool)
        for chunk in self._unread:
            pickle.dump(chunk, self._spool)
            self._count += 1
            yield chunk


def _origin_of(capabilities: Capabilities, path: Path) -> _Origin:
    with reading(path):
        if not (stored := exported_spec(path)):
            return _Origin()
        return _Origin(
            Spec.parse(json.dumps(stored["spec"]), str(path)),
            Blueprint.model_validate(stored.get("schema", {})).moved(capabilities),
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
    return _Import(client, name, manifold, _Origin(None, pages.blueprint), **settings).run(pages)


@dataclass
class _Import:
    """The fields after ``origin`` are the keyword arguments of an import."""

    client: ManifoldClient
    name: str
    manifold: Manifold | ManifoldChoice | str | None
    origin: _Origin
    id_type: type[int] | type[str] | str | None = None
    index_type: str | None = None
    index_params: Mapping[str, Any] | None = None
    vector: str = "auto"
    fields: Mapping[str, Any] | Sequence[Any] | None = None
    partition_key: str | None = None
    ttl: float | timedelta | None = None
    num_shards: int | None = None
    replica_number: int | None = None
    mmap: bool = False
    partition: str | None = None
    skip_invalid: bool = False
    upsert: bool = False
    append: bool = False
    dry_run: bool = False
    on_plan: Callable[[dict[str, str]], object] | None = None

    def __post_init__(self) -> None:
        name, self._note = self.name, "This import has stored nothing"
        self.existing = _existing(self.client, name)
        known = self.existing or self.origin
        self._spec = spec = known.spec
        schema = self.fields, self.partition_key, self.ttl, self.num_shards, self.replica_number
        self._blueprint = Blueprint.declared(*schema, self.mmap, known.blueprint)
        if self.existing and self._blueprint != known.blueprint:
            raise InvalidInputError(f"{name!r} exists with other fields or options; leave them out")
        has_partition_key = any(field.partition_key for field in self._blueprint.fields)
        if has_partition_key and (self.partition or self.origin.partitions):
            raise InvalidInputError("a collection with a partition key has no named partitions")
        if self.upsert and self.append:
            raise InvalidInputError("--upsert replaces rows and --append keeps them; choose one")
        check_name(name)
        if self.partition:
            check_name(self.partition, "partition")
        index = spec.index if spec else Index.of("FLAT")
        self._index = index.changed(self.index_type or None, self.index_params)
        if spec:
            self._refuse_other_settings(spec)
        if (manifold := spec.adapter.manifold if spec else self.manifold) is None:
            raise InvalidInputError(f"{name!r} does not exist yet, so say --manifold, such as spd")
        self.choice = as_choice(manifold)

    def _refuse_other_settings(self, spec: Spec) -> None:
        manifold, index = spec.adapter.manifold, self._index if self.existing else spec.index
        if self.manifold is not None and not as_choice(self.manifold).describes(manifold):
            raise InvalidInputError(f"the manifold is {manifold!r} already; leave --manifold out")
        for option, held, given in (
            ("--id-type", spec.id_type, as_id_type(self.id_type or spec.id_type)),
            ("--vector", spec.adapter.name, self.vector),
            ("--index", spec.index.type, index.type),
            ("--param", spec.index.params, index.params),
        ):
            if given not in (held, "auto"):
                raise InvalidInputError(f"{option} is {held} already; leave it out, or reindex")

    def run(
        self, chunks: Iterable[Chunk], inputs: Inputs | None = None, protected: Sequence[range] = ()
    ) -> ImportReport:
        """It reads the ``chunks`` three times: to plan, to check and to write."""
        left_out, collection = inputs.files_left_out if inputs else [], self.existing
        imported = already_stored = 0
        try:
            plan = Plan(chunks, left_out, sampled=self._spec is None)
            if self.on_plan:
                self.on_plan(plan.lines)
            spec = collection.spec if collection else self._new_spec(plan)
            part = inputs.part if inputs else ""
            numbering = Numbering(plan.unnamed, part, plan.first_free_id, self.append)
            scalars, counted = self._blueprint.scalars, numbering.planned(collection)
            writer = RowWriter(spec, scalars, self.partition, self.upsert, counted, protected)
            skipped = self._check(chunks, writer, plan.rows)
            if not self.dry_run:
                collection = collection or self._create(spec)
                if inputs:
                    self._remember(collection, inputs)
                writer.counted = numbering.reserved(collection)
                total = plan.rows - len(skipped)
                collection, imported = self._fill(collection, chunks, writer, total)
                already_stored = total - imported
            count = collection.strongly().count() if collection else 0
        except (KeyboardInterrupt, errors.StoreError) as error:
            error.add_note(self._note)
            raise
        return {
            "collection": self.name,
            "manifold": repr(spec.adapter.manifold),
            "plan": plan.lines,
            "created": self.existing is None and not self.dry_run,
            "imported": imported,
            "already_stored": already_stored,
            "count": count,
            "skipped": skipped,
            "files_left_out": left_out,
        }

    def _new_spec(self, plan: Plan) -> Spec:
        capabilities = self.client.catalog.engine.capabilities
        if self._spec:
            return self._spec.moved(self._index, capabilities)
        manifold, sample = plan.fitted(self.choice)
        return creation.plan_spec(
            capabilities,
            manifold,
            sample if len(sample) else None,
            vector=self.vector,
            id_type=self.id_type or ("int" if plan.all_whole else "str"),
            index=self._index,
        )

    def _check(self, chunks: Iterable[Chunk], writer: RowWriter, total: int) -> list[Any]:
        """It gives the rows that will be skipped."""
        skipped, ids = list[Any](), [np.empty(0, int)]
        with progress("checking", total) as advance:
            for rows in writer.batches(chunks, skipped if self.skip_invalid else None):
                ids.append(rows.batch.ids[rows.named])
                if self.existing:
                    writer.new_rows(rows, self.existing)
                advance(len(rows.batch))
        if (every := pd.Index(np.concatenate(ids))).has_duplicates:
            _refuse_repeat(chunks, every[every.duplicated()].tolist()[0])
        if total and len(skipped) == total:
            problem = "of {file} {problem}; no row is valid".format_map(skipped[0])
            raise errors.InvalidPointError(skipped[0]["row"], problem)
        return skipped

    def _create(self, spec: Spec) -> Collection:
        try:
            creation.create(self.client.catalog.engine, self.name, spec, self._blueprint)
        except errors.CollectionExistsError:  # another import was a moment faster
            theirs = self.client.catalog.open(self.name)
            theirs.require_own()
            if theirs.manifold != spec.adapter.manifold or theirs.spec.id_type != spec.id_type:
                raise
        return self.client.catalog.open(self.name)

    def _remember(self, collection: Collection, inputs: Inputs) -> None:
        """Too many labels for a property are a numbered series, which needs none."""
        labels = json.dumps(inputs.labels) if inputs.labels else ""
        properties = {
            DESCRIPTOR_PROPERTY: inputs.descriptor or self.origin.descriptor,
            LABELS_PROPERTY: labels if len(labels) < 2**16 else None,
        }
        if new := {k: v for k, v in properties.items() if v and k not in collection.properties}:
            collection.set_properties(new)

    def _fill(
        self, collection: Collection, chunks: Iterable[Chunk], writer: RowWriter, total: int
    ) -> tuple[Collection, int]:
        """The collection as it is afterwards, and how many rows were new to it."""
        for partition in self.origin.partitions:
            self.client.create_partition(collection.name, partition)
        written = stored = 0
        with progress("importing", total) as advance:
            for rows in writer.batches(chunks, []):
                self._note = (
                    f"At least {stored:,} of the {total:,} rows are stored in {self.name!r}; "
                    "run the same import again to add the rest"
                )
                collection = collection.reopened()
                written += collection.run(partial(writer.write, rows))
                stored += len(rows.batch)
                advance(len(rows.batch))
        collection = collection.reopened()
        if collection.backlog.is_due(collection.engine.capabilities):
            Writer(collection).flush(wait=False)
        return collection, written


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


def _refuse_repeat(chunks: Iterable[Chunk], id_: int | str) -> None:
    first, second, *_ = (
        f"row {row} of {chunk.source}"
        for chunk in chunks
        for row, own in enumerate(chunk.ids or (), chunk.start)
        if str(own) == str(id_)
    )
    problem = f"the id {id_!r} comes twice, in {first} and {second}"
    raise errors.DuplicateIdError(f"{problem}; keep one, or pass `--renumber`")
