"""The verbs that move or read rows: import, export, search and duplicates."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option, Typer

from manifold_milvus.cli import options as o
from manifold_milvus.cli.output import tell_skipped
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.uris import lacks_folder

if TYPE_CHECKING:
    from manifold_milvus.search.results import SearchResults

app = Typer()
Files = Annotated[list[Path] | None, Argument(metavar="[FILE]...", show_default=False)]


@o.verb(app)
def import_(
    name: o.Name,
    files: Files = None,
    *,
    from_collection: Annotated[
        str | None, Option(help="Copy this ordinary collection instead.")
    ] = None,
    ids: Annotated[Path | None, Option(help="A .npy file, or text with one id a line.")] = None,
    metadata: Annotated[
        Path | None, Option(help="A CSV or Parquet table, joined by id or order.")
    ] = None,
    partition: Annotated[str | None, Option(help="Created if needed.")] = None,
    skip_invalid: o.SkipInvalid = False,
    upsert: Annotated[bool, Option("--upsert", help="Replace stored rows that differ.")] = False,
    append: Annotated[
        bool, Option("--append", help="Store a changed file without ids as new rows.")
    ] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Plan and check; write nothing.")] = False,
    renumber: o.Renumber = False,
    collection: o.NewCollection,
    geometry: o.Geometry,
    reading: o.Reading,
    descriptor: o.Descriptor = None,
    session: o.Session,
) -> None:
    """Load files, folders or an export. Safe to run again after an interruption."""
    from manifold_milvus import admin

    if bool(files) == bool(from_collection):
        raise InvalidInputError("give either files or --from-collection")
    is_for_files = (
        ids or metadata or descriptor or renumber or append or reading != o.Reading(key=reading.key)
    )
    if from_collection and is_for_files:
        raise InvalidInputError("of the options for files, only --key applies to a collection")
    options = reading.options(renumber=renumber)
    manifold = geometry.choice(None if descriptor else options.shape)
    settings: dict[str, Any] = collection.arguments | {
        "partition": partition,
        "skip_invalid": skip_invalid,
        "upsert": upsert,
        "append": append,
        "dry_run": dry_run,
        "on_plan": None if session.as_json else session.show,
    }
    with ExitStack() as stack:
        if dry_run and lacks_folder(session.uri):
            folder = stack.enter_context(TemporaryDirectory())
            session = replace(session, uri=f"{folder}/dry.db", database=None)
        client = stack.enter_context(session.open(may_create=True))
        if from_collection:
            report = admin.import_collection(
                client, name, from_collection, manifold, vector_field=reading.key, **settings
            )
        else:
            settings |= {"ids": ids, "metadata": metadata, "descriptor": descriptor}
            report = admin.import_files(
                client, name, files or (), manifold, options=options, **settings
            )
    told = () if session.as_json else ("plan", "files_left_out")
    session.show({part: value for part, value in report.items() if part not in told})


@o.verb(app)
def export(
    name: o.Name,
    file: Annotated[Path, Argument(help="Ends in .npz or .parquet.", show_default=False)],
    *,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace the file if it exists.")
    ] = False,
    session: o.Session,
) -> None:
    """Write a manifold collection to one file, which import restores bit for bit."""
    from manifold_milvus import admin

    with session.open() as client:
        session.show(admin.export_collection(client, name, file, overwrite=overwrite))


@o.verb(app)
def search(
    name: o.Name,
    files: Files = None,
    *,
    ids: Annotated[
        list[str] | None, Option("--id", help="Search from a stored row instead.")
    ] = None,
    limit: Annotated[
        int | None, Option("--limit", "-k", help="10, or all within --radius.")
    ] = None,
    offset: Annotated[int, Option(help="Pass over this many hits.")] = 0,
    group_by: Annotated[str | None, Option(help="One hit for each value of this field.")] = None,
    radius: Annotated[float | None, Option(help="A geodesic distance.")] = None,
    candidates: Annotated[int | None, Option(help="Fix the shortlist.")] = None,
    rerank: Annotated[
        Literal["geodesic", "spectral", "local", "fsr", "diffusion"],
        Option(help="spectral uses a build if there is one, local never; the last two need one."),
    ] = "geodesic",
    filter: Annotated[str, Option(help="A Milvus expression, such as 'subject != 3'.")] = "",
    fields: Annotated[
        list[str] | None, Option("--field", help="Metadata to show; '*' for all.")
    ] = None,
    partitions: Annotated[list[str] | None, Option("--partition")] = None,
    skip_invalid: o.SkipInvalid = False,
    reading: o.Reading,
    descriptor: o.Descriptor = None,
    session: o.Session,
) -> None:
    """Find the nearest rows to the points in some files, or to stored rows, in any collection."""
    from manifold_milvus.search.ids import converted

    if bool(files) == bool(ids):
        raise InvalidInputError("give either files of query points or --id")
    if ids and (descriptor or skip_invalid or reading != o.Reading()):
        raise InvalidInputError("the options for reading files do not apply to --id")
    with session.open() as client:
        collection = client.catalog.open(name)
        points, queries = None, converted(ids or (), collection.spec.id_type)
        if files:
            from manifold_milvus.admin.importing.inputs import Inputs

            manifold, skipped = collection.manifold, list[Any]()
            inputs = Inputs(files, manifold, reading.options(), descriptor, collection.properties)
            points, queries = inputs.points(manifold, skipped if skip_invalid else None)
            tell_skipped(skipped, inputs.files_left_out)
        results = client.search(
            name,
            points,
            filter,
            limit,
            fields,
            ids=queries if ids else None,
            offset=offset,
            group_by_field=group_by,
            radius=radius,
            candidates=candidates,
            rerank=rerank,
            partition_names=partitions,
        )
    values = queries, results, results.certified, results.n_geodesics
    names = "query", "hits", "certified", "n_geodesics"
    answers = [dict(zip(names, line, strict=True)) for line in zip(*values, strict=True)]
    session.show_list(answers, _table_lines(queries, results), "no hits")


@o.verb(app)
def duplicates(
    name: o.Name,
    *,
    radius: Annotated[float, Option(help="Rows within this distance are near copies.")] = 0.0,
    filter: Annotated[str, Option(help="A Milvus expression, such as 'subject != 3'.")] = "",
    partitions: Annotated[list[str] | None, Option("--partition")] = None,
    session: o.Session,
) -> None:
    """List the sets of rows that are copies, or near copies, of each other."""
    with session.open() as client:
        sets = client.duplicates(name, radius, filter=filter, partition_names=partitions)
    session.show_list(sets, ({"rows": len(ids), "ids": ids} for ids in sets), "no duplicates")


def _table_lines(queries: list[Any], results: "SearchResults") -> Iterator[dict[str, Any]]:
    """The columns of ``to_dataframe``, which would turn a field with gaps into floats."""
    for query, hits, certified in zip(queries, results, results.certified.tolist(), strict=True):
        for rank, hit in enumerate(hits):
            measures = {key: value for key, value in hit.items() if key != "entity"}
            line = {"query": query, "rank": rank, **measures, "certified": certified}
            fields = {key: value for key, value in hit["entity"].items() if key != "point"}
            yield line | {f"entity.{k}" if k in line else k: value for k, value in fields.items()}
