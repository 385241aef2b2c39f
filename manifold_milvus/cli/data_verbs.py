"""The verbs that move or read rows: import, export and search."""

import sys
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any, Literal

from typer import Argument, Option, Typer

from manifold_milvus import admin
from manifold_milvus.admin.importing.inputs import Inputs, chosen_descriptor, named_points
from manifold_milvus.admin.importing.numbering import converted
from manifold_milvus.cli import options as o
from manifold_milvus.cli.output import print_json, printable, show, show_table
from manifold_milvus.engine import DEFAULT_TIMEOUT
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.formats import ReadOptions
from manifold_milvus.manifolds.choice import as_choice

app = Typer()
Files = Annotated[list[Path] | None, Argument(metavar="[FILE]...", show_default=False)]


@app.command("import")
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
    id_type: Annotated[
        Literal["int", "str"] | None, Option(help="By default, as the ids are.")
    ] = None,
    partition: Annotated[str | None, Option(help="Created if needed.")] = None,
    skip_invalid: o.SkipInvalid = False,
    upsert: Annotated[bool, Option("--upsert", help="Replace stored rows that differ.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Plan and check; write nothing.")] = False,
    renumber: o.Renumber = False,
    index_type: o.IndexType = None,
    index_params: o.IndexParams = None,
    vector: o.Vector = None,
    fields: o.Fields = None,
    partition_key: o.PartitionKey = None,
    ttl: o.Ttl = None,
    shards: o.Shards = None,
    replicas: o.Replicas = None,
    mmap: o.Mmap = False,
    kind: o.Kind = None,
    metric: o.Metric = None,
    shrinkage: o.Shrinkage = None,
    reflections: o.Reflections = None,
    others: o.Settings = None,
    shape: o.Shape = None,
    key: o.Key = None,
    columns: o.Columns = None,
    id_column: o.IdColumn = None,
    header: o.Header = None,
    decimal: o.Decimal = None,
    curves: o.Curves = False,
    missing: o.Missing = None,
    triangle: o.TriangleOrder = None,
    unit_diagonal: o.UnitDiagonal = False,
    fisher_z: o.FisherZ = False,
    ignore_labels: o.IgnoreLabels = False,
    descriptor: o.Descriptor = None,
    uri: o.Uri = o.DEFAULT_URI,
    database: o.Database = None,
    timeout: o.Timeout = DEFAULT_TIMEOUT,
    as_json: o.Json = False,
) -> None:
    """Load files, folders or an export. Safe to run again after an interruption."""
    if bool(files) == bool(from_collection):
        raise InvalidInputError("give either files or --from-collection")
    reading = o.read_options(locals())
    is_for_files = ids or metadata or descriptor or reading != ReadOptions(key=key)
    if from_collection and is_for_files:
        raise InvalidInputError("of the options for files, only --key applies to a collection")
    sizes = None if descriptor else reading.shape
    manifold = o.manifold_choice(
        kind, sizes, others, metric=metric, shrinkage=shrinkage, reflections=reflections
    )
    settings = {
        "id_type": id_type,
        "index_type": index_type,
        "index_params": o.key_values(index_params),
        "vector": vector or "auto",
        "fields": o.key_values(fields),
        "partition_key": partition_key,
        "ttl": ttl,
        "num_shards": shards,
        "replica_number": replicas,
        "mmap": mmap,
        "partition": partition,
        "skip_invalid": skip_invalid,
        "upsert": upsert,
        "dry_run": dry_run,
        "on_plan": None if as_json else partial(show, as_json=False),
    }
    with ExitStack() as stack:
        if dry_run and uri.endswith(".db") and not Path(uri).expanduser().exists():
            uri, database = f"{stack.enter_context(TemporaryDirectory())}/dry.db", None
        client = stack.enter_context(o.connect(uri, database, timeout, may_create=True))
        if from_collection:
            report = admin.import_collection(
                client, name, from_collection, manifold, vector_field=key, **settings
            )
        else:
            report = admin.import_files(
                client,
                name,
                files or (),
                manifold,
                ids=ids,
                metadata=metadata,
                descriptor=descriptor,
                options=reading,
                **settings,
            )
    told = () if as_json else ("plan", "files_left_out")
    show({part: value for part, value in report.items() if part not in told}, as_json)


@app.command()
def export(
    name: o.Name,
    file: Annotated[Path, Argument(help="Ends in .npz or .parquet.", show_default=False)],
    *,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace the file if it exists.")
    ] = False,
    uri: o.Uri = o.DEFAULT_URI,
    database: o.Database = None,
    timeout: o.Timeout = DEFAULT_TIMEOUT,
    as_json: o.Json = False,
) -> None:
    """Write a collection to one file, which import restores bit for bit."""
    with o.connect(uri, database, timeout) as client:
        show(admin.export_collection(client, name, file, overwrite=overwrite), as_json)


@app.command()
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
    rerank: Literal["geodesic", "spectral", "fsr", "diffusion"] = "geodesic",
    filter: Annotated[str, Option(help="A Milvus expression, such as 'subject != 3'.")] = "",
    fields: Annotated[
        list[str] | None, Option("--field", help="Metadata to show; '*' for all.")
    ] = None,
    partitions: Annotated[list[str] | None, Option("--partition")] = None,
    skip_invalid: o.SkipInvalid = False,
    shape: o.Shape = None,
    key: o.Key = None,
    columns: o.Columns = None,
    id_column: o.IdColumn = None,
    header: o.Header = None,
    decimal: o.Decimal = None,
    curves: o.Curves = False,
    missing: o.Missing = None,
    triangle: o.TriangleOrder = None,
    unit_diagonal: o.UnitDiagonal = False,
    fisher_z: o.FisherZ = False,
    ignore_labels: o.IgnoreLabels = False,
    descriptor: o.Descriptor = None,
    uri: o.Uri = o.DEFAULT_URI,
    database: o.Database = None,
    timeout: o.Timeout = DEFAULT_TIMEOUT,
    as_json: o.Json = False,
) -> None:
    """Find the nearest rows to the points in some files, or to stored rows."""
    if bool(files) == bool(ids):
        raise InvalidInputError("give either files of query points or --id")
    reading = o.read_options(locals())
    if ids and (descriptor or skip_invalid or reading != ReadOptions()):
        raise InvalidInputError("the options for reading files do not apply to --id")
    skipped, left_out = list[dict[str, Any]](), list[str]()
    with o.connect(uri, database, timeout) as client:
        collection = client.catalog.open(name)
        points, queries = None, converted(ids or (), collection.spec.id_type)
        if files:
            descriptor = chosen_descriptor(collection, descriptor)
            choice = as_choice(collection.manifold)
            with closing(Inputs.of(files, choice, reading, descriptor, collection)) as inputs:
                bad = skipped if skip_invalid else None
                points, queries = named_points(inputs, collection.manifold, bad)
            left_out = inputs.files_left_out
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
    for file in left_out:
        print(printable(f"left out: {file}"), file=sys.stderr)
    for line in skipped:
        print(printable("skipped: row {row} of {file} {problem}".format_map(line)), file=sys.stderr)
    if as_json:
        values = queries, results, results.certified, results.n_geodesics
        names = "query", "hits", "certified", "n_geodesics"
        print_json([dict(zip(names, line, strict=True)) for line in zip(*values, strict=True)])
    else:
        lines = results.to_dataframe().drop(columns="point", errors="ignore").to_dict("records")
        show_table([line | {"query": queries[line["query"]]} for line in lines])
