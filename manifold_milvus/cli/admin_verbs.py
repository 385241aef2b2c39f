"""The verbs that inspect, tune and drop collections."""

import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option, Typer

from manifold_milvus import admin
from manifold_milvus.cli import options as o
from manifold_milvus.cli.output import print_json, show, show_table
from manifold_milvus.engine import DEFAULT_TIMEOUT
from manifold_milvus.errors import CollectionError, DamagedDataError, InvalidInputError
from manifold_milvus.store.swap import locate

app = Typer()


@app.command("list")
def list_(
    uri: o.Uri = o.DEFAULT_URI,
    database: o.Database = None,
    timeout: o.Timeout = DEFAULT_TIMEOUT,
    as_json: o.Json = False,
) -> None:
    """Name the manifold collections. This loads none of them."""
    with o.connect(uri, database, timeout) as client:
        names = client.list_collections()
    if as_json:
        print_json(names)
    else:
        show_table([{"collection": name} for name in names], empty="no manifold collections")


@app.command()
def describe(
    name: o.Name,
    uri: o.Uri = o.DEFAULT_URI,
    database: o.Database = None,
    timeout: o.Timeout = DEFAULT_TIMEOUT,
    as_json: o.Json = False,
) -> None:
    """Show the manifold, vector, index, size and spectral build."""
    with o.connect(uri, database, timeout) as client:
        show(client.describe_collection(name), as_json)


@app.command()
def drop(
    name: o.Name,
    yes: Annotated[bool, Option("--yes", "-y", help="Do not ask.")] = False,
    uri: o.Uri = o.DEFAULT_URI,
    database: o.Database = None,
    timeout: o.Timeout = DEFAULT_TIMEOUT,
    as_json: o.Json = False,
) -> None:
    """Delete a collection with its spectral build. Asks first."""
    with o.connect(uri, database, timeout) as client:
        with suppress(DamagedDataError):
            locate(client.catalog.engine, name)
        if not yes:
            print(f"Drop {name} and all its rows? [y/N] ", end="", file=sys.stderr, flush=True)
            if sys.stdin.readline().strip().lower() not in ("y", "yes"):
                raise InvalidInputError("nothing was dropped; answer y, or pass --yes")
        client.drop_collection(name)
    show({"dropped": name}, as_json)


@app.command()
def attach(
    name: o.Name,
    *,
    vector_field: Annotated[str | None, Option(help="If there are several.")] = None,
    kind: o.Kind = None,
    shape: o.Shape = None,
    uri: o.Uri = o.DEFAULT_URI,
    database: o.Database = None,
    timeout: o.Timeout = DEFAULT_TIMEOUT,
    as_json: o.Json = False,
) -> None:
    """Make an ordinary collection searchable where it is. Its schema and rows never change."""
    if shape and not kind:
        raise InvalidInputError("--shape needs --manifold")
    with o.connect(uri, database, timeout) as client:
        manifold = o.manifold_choice(kind, o.parse_shape(shape))
        show(client.attach(name, vector_field=vector_field, manifold=manifold), as_json)


@app.command()
def detach(
    name: o.Name,
    uri: o.Uri = o.DEFAULT_URI,
    database: o.Database = None,
    timeout: o.Timeout = DEFAULT_TIMEOUT,
    as_json: o.Json = False,
) -> None:
    """Remove what attach and build-spectral added to a collection."""
    with o.connect(uri, database, timeout) as client:
        locate(client.catalog.engine, name)
        client.detach(name)
    show({"detached": name}, as_json)


@app.command()
def build_spectral(
    name: o.Name,
    *,
    rank: Annotated[int | None, Option(help="By default, as many as the graph needs.")] = None,
    alpha: Annotated[float | None, Option(help="0.99, unless --label finds a better one.")] = None,
    label: Annotated[
        str | None, Option(help="A field of labels to choose the settings by.")
    ] = None,
    partition_by: Annotated[str | None, Option(help="The field that names a row's tenant.")] = None,
    candidates: Annotated[int | None, Option(help="The most geodesics a row or query.")] = None,
    neighbours: Annotated[int | None, Option(help="Of each node; 10 to 20, by size.")] = None,
    group_by: Annotated[str | None, Option(help="The metadata that names a row's item.")] = None,
    pooling: Literal["sum", "gmp"] = "gmp",
    uri: o.Uri = o.DEFAULT_URI,
    database: o.Database = None,
    timeout: o.Timeout = DEFAULT_TIMEOUT,
    as_json: o.Json = False,
) -> None:
    """Build the graph for --rerank spectral. Searches and writes go on meanwhile."""
    with o.connect(uri, database, timeout) as client:
        report = client.build_spectral(
            name,
            rank,
            alpha=alpha,
            label=label,
            partition_by=partition_by,
            candidates=candidates,
            neighbours=neighbours,
            group_by=group_by,
            pooling=pooling,
        )
    show(report, as_json)


@app.command()
def set_index(
    name: o.Name,
    index_type: Annotated[
        str, Argument(help="FLAT, LSH, or another that Milvus has.", show_default=False)
    ],
    index_params: o.IndexParams = None,
    uri: o.Uri = o.DEFAULT_URI,
    database: o.Database = None,
    timeout: o.Timeout = DEFAULT_TIMEOUT,
    as_json: o.Json = False,
) -> None:
    """Change the index. Searches and writes go on meanwhile."""
    with o.connect(uri, database, timeout) as client:
        show(admin.set_index(client, name, index_type, o.key_values(index_params)), as_json)


@app.command()
def reindex(
    name: o.Name,
    *,
    abort: Annotated[bool, Option("--abort", help="Only end a running or killed one.")] = False,
    vector: o.Vector = None,
    index_type: o.IndexType = None,
    index_params: o.IndexParams = None,
    kind: o.Kind = None,
    metric: o.Metric = None,
    shrinkage: o.Shrinkage = None,
    reflections: o.Reflections = None,
    others: o.Settings = None,
    shape: o.Shape = None,
    uri: o.Uri = o.DEFAULT_URI,
    database: o.Database = None,
    timeout: o.Timeout = DEFAULT_TIMEOUT,
    as_json: o.Json = False,
) -> None:
    """Refit the pole and vector from the stored points. Searches and writes go on meanwhile."""
    options = {"metric": metric, "shrinkage": shrinkage, "reflections": reflections}
    is_changed = shape or others or any(value is not None for value in options.values())
    if abort and (is_changed or kind or vector or index_type or index_params):
        raise InvalidInputError("--abort changes nothing; leave the other options out")
    with o.connect(uri, database, timeout) as client:
        if is_changed and not kind:
            kind = client.get_manifold(name).kind
        manifold = o.manifold_choice(kind, o.parse_shape(shape), others, **options)
        if abort:
            admin.abort_reindex(client, name)
            report = client.describe_collection(name)
        else:
            report = admin.reindex(
                client,
                name,
                manifold,
                vector=vector,
                index_type=index_type,
                index_params=o.key_values(index_params),
            )
    show(report, as_json)


@app.command()
def verify(
    name: o.Name,
    uri: o.Uri = o.DEFAULT_URI,
    database: o.Database = None,
    timeout: o.Timeout = DEFAULT_TIMEOUT,
    as_json: o.Json = False,
) -> None:
    """Recompute every vector, check the spec and the spectral build, and name the damaged rows."""
    with o.connect(uri, database, timeout) as client:
        report = admin.verify(client, name)
    show(report, as_json)
    if not report["ok"]:
        rows = [f"{len(report['damaged'])} damaged rows"] * bool(report["damaged"])
        raise CollectionError("; ".join([*rows, *report["problems"]]))


@app.command()
def check(
    uri: o.Uri = o.DEFAULT_URI,
    database: o.Database = None,
    timeout: o.Timeout = DEFAULT_TIMEOUT,
    as_json: o.Json = False,
) -> None:
    """Test this Milvus in scratch collections, against brute force. It takes about a minute."""
    with o.connect(uri, database, timeout, may_create=True) as client:
        report = admin.check(client)
    show(report, as_json)
    if not report["ok"]:
        failed = (
            line["check"] for line in report["checks"] if line["status"] in ("failed", "denied")
        )
        raise CollectionError(f"these checks did not pass: {', '.join(failed)}")


@app.command()
def evaluate(
    name: o.Name,
    *,
    limit: Annotated[int, Option("--limit", "-k")] = 10,
    queries: int = 50,
    label: Annotated[str | None, Option(help="A field to judge spectral ranking by.")] = None,
    picture: Annotated[
        Path | None, Option("--plot", help="Save recall against candidates.")
    ] = None,
    uri: o.Uri = o.DEFAULT_URI,
    database: o.Database = None,
    timeout: o.Timeout = DEFAULT_TIMEOUT,
    as_json: o.Json = False,
) -> None:
    """Measure recall, geodesics, latency and the pole's drift, and recommend."""
    if picture:
        from manifold_milvus import plot  # first, so that a missing extra is told at once
    with o.connect(uri, database, timeout) as client:
        report = admin.evaluate(client, name, limit=limit, queries=queries, label=label)
    show(report, as_json)
    if picture:
        plot.save(plot.recall(report), picture)
