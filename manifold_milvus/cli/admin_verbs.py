"""The verbs that inspect, tune and drop collections."""

import sys
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option, Typer

from manifold_milvus.cli import options as o
from manifold_milvus.cli.output import tell_skipped
from manifold_milvus.errors import CollectionError, DamagedDataError, InvalidInputError

if TYPE_CHECKING:
    from manifold_milvus import ManifoldClient

app = Typer()


@o.verb(app)
def list_(session: o.Session) -> None:
    """Name the manifold collections and the attached ones. This loads none of them."""
    with session.open() as client:
        names = client.list_collections()
    session.show_list(names, [{"collection": name} for name in names], "no manifold collections")


@o.verb(app)
def describe(name: o.Name, session: o.Session) -> None:
    """Show the manifold, vector, index, size and spectral build."""
    with session.open() as client:
        session.show(client.describe_collection(name))


@o.verb(app)
def drop(
    name: o.Name,
    *,
    yes: Annotated[bool, Option("--yes", "-y", help="Do not ask.")] = False,
    session: o.Session,
) -> None:
    """Delete a manifold collection with its spectral build. Asks first."""
    from manifold_milvus.store.creation import require_fields
    from manifold_milvus.store.swap import locate

    with session.open() as client:
        with suppress(DamagedDataError):  # nobody is asked about what cannot be dropped
            require_fields(locate(client.catalog.engine, name))
        if not yes:
            print(f"Drop {name} and all its rows? [y/N] ", end="", file=sys.stderr, flush=True)
            if sys.stdin.readline().strip().lower() not in ("y", "yes"):
                raise InvalidInputError("nothing was dropped; answer y, or pass --yes")
        client.drop_collection(name)
    session.show({"dropped": name})


@o.verb(app)
def attach(
    name: o.Name,
    *,
    vector_field: Annotated[str | None, Option(help="If there are several.")] = None,
    kind: o.Kind = None,
    shape: o.Shape = None,
    session: o.Session,
) -> None:
    """Choose an ordinary collection's vector field or manifold. Its rows never change."""
    if shape and not kind:
        raise InvalidInputError("--shape needs --manifold")
    with session.open() as client:
        manifold = o.Geometry(kind).choice(o.parse_shape(shape))
        session.show(client.attach(name, vector_field=vector_field, manifold=manifold))


@o.verb(app)
def detach(name: o.Name, session: o.Session) -> None:
    """Remove what attach and build-spectral added to a collection."""
    from manifold_milvus.store.swap import locate

    with session.open() as client:
        locate(client.catalog.engine, name)  # a name that is mistyped is an error here
        client.detach(name)
    session.show({"detached": name})


@dataclass(frozen=True)
class Graph:
    rank: Annotated[int | None, Option(help="By default, as many as the graph needs.")] = None
    alpha: Annotated[float | None, Option(help="0.99, unless --label finds a better one.")] = None
    label: Annotated[str | None, Option(help="A field of labels to choose the settings by.")] = None
    partition_by: Annotated[str | None, Option(help="The field that names a row's tenant.")] = None
    candidates: Annotated[int | None, Option(help="The most geodesics a row or query.")] = None
    neighbours: Annotated[int | None, Option(help="Of each node; 10 to 20, by size.")] = None
    group_by: Annotated[str | None, Option(help="The metadata that names a row's item.")] = None
    pooling: Annotated[Literal["sum", "gmp"] | None, Option(help="By default, gmp.")] = None


@o.verb(app)
def build_spectral(
    name: o.Name,
    *,
    graph: Graph,
    reset: Annotated[
        list[str] | None, Option(metavar="SETTING", help="Give a setting its default again.")
    ] = None,
    if_stale: Annotated[
        float | None, Option(help="Build only if this share of the rows has changed.")
    ] = None,
    judged: o.JudgedFiles,
    reading: o.Reading,
    session: o.Session,
) -> None:
    """Build the graph for --rerank spectral. A setting that is left out stays as it was."""
    from manifold_milvus.spectral.index import BuildOptions

    settings = {key: value for key, value in asdict(graph).items() if value is not None}
    for setting in reset or ():
        key = setting.replace("-", "_")
        if key in settings or key not in BuildOptions.model_fields:
            raise InvalidInputError(f"--reset names a setting that is not given, not {setting!r}")
        settings[key] = None
    with session.open() as client:
        data = _judged_queries(client, name, judged, reading)
        report = client.build_spectral(
            name, data=data, relevant=judged.relevant, if_stale=if_stale, **settings
        )
    session.show(report)


@o.verb(app)
def set_index(
    name: o.Name,
    *,
    index_type: Annotated[
        str, Argument(help="FLAT, LSH, or another that Milvus has.", show_default=False)
    ],
    index_params: o.IndexParams = None,
    session: o.Session,
) -> None:
    """Change the index. Searches and writes go on meanwhile."""
    from manifold_milvus import admin

    with session.open() as client:
        session.show(admin.set_index(client, name, index_type, o.key_values(index_params)))


@o.verb(app)
def reindex(
    name: o.Name,
    *,
    abort: Annotated[bool, Option("--abort", help="Only end a running or killed one.")] = False,
    vector: o.Vector = None,
    index_type: o.IndexType = None,
    index_params: o.IndexParams = None,
    geometry: o.Geometry,
    shape: o.Shape = None,
    session: o.Session,
) -> None:
    """Refit the pole and vector from the stored points. Searches and writes go on meanwhile."""
    from manifold_milvus import admin

    is_changed = shape or geometry != o.Geometry()
    if abort and (is_changed or vector or index_type or index_params):
        raise InvalidInputError("--abort changes nothing; leave the other options out")
    with session.open() as client:
        if is_changed and not geometry.kind:
            geometry = replace(geometry, kind=client.get_manifold(name).kind)
        manifold = geometry.choice(o.parse_shape(shape))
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
    session.show(report)


@o.verb(app)
def verify(name: o.Name, session: o.Session) -> None:
    """Recompute every vector, check the spec and the spectral build, and name the damaged rows."""
    from manifold_milvus import admin

    with session.open() as client:
        report = admin.verify(client, name)
    session.show(report)
    if not report["ok"]:
        rows = [f"{len(report['damaged'])} damaged rows"] if report["damaged"] else []
        raise CollectionError("; ".join([*rows, *report["problems"]]))


@o.verb(app)
def check(
    *,
    seed: Annotated[int, Option(help="Of the first untidy collection, to repeat a failure.")] = 0,
    session: o.Session,
) -> None:
    """Test this Milvus in scratch collections, against brute force. It takes two minutes."""
    from manifold_milvus import admin

    with session.open(may_create=True) as client:
        report = admin.check(client, seed)
    session.show(report)
    if not report["ok"]:
        failed = (
            line["check"] for line in report["checks"] if line["status"] in ("failed", "denied")
        )
        raise CollectionError(f"these checks did not pass: {', '.join(failed)}")


@o.verb(app)
def evaluate(
    name: o.Name,
    *,
    limit: Annotated[int, Option("--limit", "-k")] = 10,
    queries: Annotated[
        int | None, Option(help="How many rows to search from, against brute force.")
    ] = None,
    label: Annotated[str | None, Option(help="A field to judge spectral ranking by.")] = None,
    judged: o.JudgedFiles,
    reading: o.Reading,
    ranking: Annotated[
        Path | None, Option(help="Your own hits for those queries, such as a TREC run.")
    ] = None,
    group_by: Annotated[str | None, Option(help="The field that the judgements name.")] = None,
    filter: Annotated[str, Option(help="A Milvus expression for those queries.")] = "",
    picture: Annotated[
        Path | None, Option("--plot", help="Save recall against candidates.")
    ] = None,
    session: o.Session,
) -> None:
    """Judge spectral ranking on your queries; measure recall, latency and drift; recommend."""
    from manifold_milvus import admin

    if picture:
        from manifold_milvus import plot  # first, so that a missing extra is told at once
    with session.open() as client:
        report = admin.evaluate(
            client,
            name,
            limit=limit,
            queries=50 if picture and queries is None else queries,  # the plot shows their recall
            label=label,
            data=_judged_queries(client, name, judged, reading),
            relevant=judged.relevant,
            ranking=ranking,
            group_by_field=group_by,
            filter=filter,
        )
    if session.as_json or not (relevance := report["relevance"]):
        session.show(report)
    else:  # the recommendation has the summary, and what was not measured is not shown
        tables = {"rankings": relevance["rankings"], "losses": relevance["losses"]}
        rest = {**report, "spectral": None, "relevance": None}
        verdict = {"recommendation": report["recommendation"]}
        session.show((rest if report["searches"] else verdict) | tables)
    if picture:
        plot.save(plot.recall(report), picture)


def _judged_queries(
    client: "ManifoldClient", name: str, judged: o.JudgedFiles, reading: o.Reading
) -> Any:
    from manifold_milvus.admin.judged_files import named_queries

    if judged.data is None:
        if judged.skip_invalid or reading != o.Reading():
            raise InvalidInputError("the options for reading files apply only to --data")
        return None
    skipped: list[dict[str, Any]] | None = [] if judged.skip_invalid else None
    queries = named_queries(client.catalog.open(name), judged.data, reading.options(), skipped)
    tell_skipped(skipped or [])
    return queries
