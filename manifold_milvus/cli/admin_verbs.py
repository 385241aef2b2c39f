"""The verbs that inspect, tune and drop collections."""

import sys
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option, Typer

from manifold_milvus import admin
from manifold_milvus.cli import options as o
from manifold_milvus.cli.output import print_json, show, show_table
from manifold_milvus.errors import CollectionError, InvalidInputError
from manifold_milvus.store.catalog import locate
from manifold_milvus.store.connection import DEFAULT_TIMEOUT

app = Typer()


@app.command("list")
def list_(
    uri: o.Uri = o.DEFAULT_URI, timeout: o.Timeout = DEFAULT_TIMEOUT, as_json: o.Json = False
) -> None:
    """Name the manifold collections. This loads none of them."""
    with o.connect(uri, timeout) as client:
        names = client.list_collections()
    if as_json:
        print_json(names)
    else:
        show_table([{"collection": name} for name in names], empty="no manifold collections")


@app.command()
def describe(
    name: o.Name,
    uri: o.Uri = o.DEFAULT_URI,
    timeout: o.Timeout = DEFAULT_TIMEOUT,
    as_json: o.Json = False,
) -> None:
    """Show the manifold, vector, index, size and spectral build."""
    with o.connect(uri, timeout) as client:
        show(client.describe_collection(name), as_json)


@app.command()
def drop(
    name: o.Name,
    yes: Annotated[bool, Option("--yes", "-y", help="Do not ask.")] = False,
    uri: o.Uri = o.DEFAULT_URI,
    timeout: o.Timeout = DEFAULT_TIMEOUT,
    as_json: o.Json = False,
) -> None:
    """Delete a collection with its spectral embeddings. Asks first."""
    with o.connect(uri, timeout) as client:
        locate(client.catalog.connection, name)
        if not yes:
            print(f"Drop {name} and all its rows? [y/N] ", end="", file=sys.stderr, flush=True)
            if sys.stdin.readline().strip().lower() not in ("y", "yes"):
                raise InvalidInputError("nothing was dropped; answer y, or pass --yes")
        client.drop_collection(name)
    show({"dropped": name}, as_json)


@app.command()
def build_spectral(
    name: o.Name,
    *,
    rank: int = 256,
    alpha: float = 0.99,
    neighbours: Annotated[int | None, Option(help="Of each node; 10 to 20, by size.")] = None,
    group_by: Annotated[str | None, Option(help="The metadata that names a row's item.")] = None,
    pooling: Literal["sum", "gmp"] = "gmp",
    uri: o.Uri = o.DEFAULT_URI,
    timeout: o.Timeout = DEFAULT_TIMEOUT,
    as_json: o.Json = False,
) -> None:
    """Embed every row for --rerank spectral. Searches and writes go on meanwhile."""
    with o.connect(uri, timeout) as client:
        report = client.build_spectral(
            name, rank, alpha=alpha, neighbours=neighbours, group_by=group_by, pooling=pooling
        )
    show(report, as_json)


@app.command()
def set_index(
    name: o.Name,
    index_type: Annotated[
        str, Argument(help="FLAT, HNSW, IVF_FLAT, AUTOINDEX or LSH.", show_default=False)
    ],
    index_params: o.IndexParams = None,
    uri: o.Uri = o.DEFAULT_URI,
    timeout: o.Timeout = DEFAULT_TIMEOUT,
    as_json: o.Json = False,
) -> None:
    """Change the index. Searches go on; writes are refused until it ends."""
    with o.connect(uri, timeout) as client:
        show(admin.set_index(client, name, index_type, o.key_values(index_params)), as_json)


@app.command()
def reindex(
    name: o.Name,
    *,
    abort: Annotated[bool, Option("--abort", help="Only unfreeze after a killed reindex.")] = False,
    vector: o.Vector = "auto",
    index_type: o.IndexType = None,
    index_params: o.IndexParams = None,
    kind: o.Kind = None,
    metric: o.Metric = None,
    shrinkage: o.Shrinkage = None,
    reflections: o.Reflections = False,
    shape: o.Shape = None,
    uri: o.Uri = o.DEFAULT_URI,
    timeout: o.Timeout = DEFAULT_TIMEOUT,
    as_json: o.Json = False,
) -> None:
    """Refit the pole and vector from the stored points. Searches go on; writes are refused."""
    manifold = o.manifold_choice(
        kind, o.parse_shape(shape), metric=metric, shrinkage=shrinkage, reflections=reflections
    )
    with o.connect(uri, timeout) as client:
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
    timeout: o.Timeout = DEFAULT_TIMEOUT,
    as_json: o.Json = False,
) -> None:
    """Recompute every vector, check the spec and embeddings, and name the damaged rows."""
    with o.connect(uri, timeout) as client:
        report = admin.verify(client, name)
    show(report, as_json)
    if not report["ok"]:
        rows = [f"{len(report['damaged'])} damaged rows"] * bool(report["damaged"])
        raise CollectionError("; ".join([*rows, *report["problems"]]))


@app.command()
def evaluate(
    name: o.Name,
    *,
    limit: Annotated[int, Option("--limit", "-k")] = 10,
    queries: int = 50,
    picture: Annotated[
        Path | None, Option("--plot", help="Save recall against candidates.")
    ] = None,
    uri: o.Uri = o.DEFAULT_URI,
    timeout: o.Timeout = DEFAULT_TIMEOUT,
    as_json: o.Json = False,
) -> None:
    """Measure recall, geodesics, latency and the pole's drift, and recommend."""
    if picture:
        from manifold_milvus import plot  # first, so that a missing extra is told at once
    with o.connect(uri, timeout) as client:
        report = admin.evaluate(client, name, limit=limit, queries=queries)
    show(report, as_json)
    if picture:
        plot.save(plot.recall(report), picture)
