"""Options that several verbs share, and their meaning."""

import json
from collections.abc import Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from manifold_milvus.admin import ManifoldChoice
from manifold_milvus.client import ManifoldClient
from manifold_milvus.engine import token_from_environment
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.formats.source import ReadOptions, Triangle

_FILES, _MANIFOLD, _SCHEMA = "Reading files", "The manifold", "A new collection"

Name = Annotated[str, Argument(metavar="COLLECTION", show_default=False)]
Uri = Annotated[
    str,
    Option(envvar="MANIFOLD_MILVUS_URI", help="A server's address, or a path that ends in .db."),
]
Database = Annotated[
    str | None, Option(envvar="MANIFOLD_MILVUS_DATABASE", help="The database, if not the default.")
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Timeout = Annotated[float, Option(min=0.1, help="Seconds to wait for each request.")]
IndexType = Annotated[
    str | None, Option("--index", help="FLAT, LSH, or another that Milvus has, such as HNSW.")
]
IndexParams = Annotated[
    list[str] | None,
    Option("--param", metavar="KEY=VALUE", help="An index parameter, such as M=32."),
]
SkipInvalid = Annotated[bool, Option("--skip-invalid", help="List bad points and go on.")]
Vector = Annotated[str | None, Option(help="auto, or one of the manifold's, such as log.")]

Kind = Annotated[
    str | None,
    Option(
        "--manifold",
        help="spd, hpd, correlation, grassmann, stiefel, sphere, kendall, elastic, rotation, pose, "
        "hyperbolic or euclidean; or, as for a product, JSON with a kind and its fields.",
        rich_help_panel=_MANIFOLD,
    ),
]
Metric = Annotated[
    str | None, Option(help="For spd, hpd, grassmann and stiefel.", rich_help_panel=_MANIFOLD)
]
Shrinkage = Annotated[
    float | None, Option(help="For spd, hpd and correlation.", rich_help_panel=_MANIFOLD)
]
Reflections = Annotated[
    bool | None,
    Option(
        "--reflections/--no-reflections",
        help="Shapes equal their mirror images.",
        rich_help_panel=_MANIFOLD,
    ),
]
Settings = Annotated[
    list[str] | None,
    Option(
        "--set",
        metavar="KEY=VALUE",
        help="Any other argument of the manifold, such as size=true or form=quaternion.",
        rich_help_panel=_MANIFOLD,
    ),
]
Shape = Annotated[
    str | None,
    Option(help="Of one point, such as 68,2, where files do not tell.", rich_help_panel=_MANIFOLD),
]

Fields = Annotated[
    list[str] | None,
    Option(
        "--field",
        metavar="NAME=TYPE",
        help="int, float, bool, str, datetime, date or a list of one, with ? if optional.",
        rich_help_panel=_SCHEMA,
    ),
]
PartitionKey = Annotated[str | None, Option(help="One of the fields.", rich_help_panel=_SCHEMA)]
Ttl = Annotated[int | None, Option(help="Seconds for which a row lives.", rich_help_panel=_SCHEMA)]
Shards = Annotated[int | None, Option(help="On a server.", rich_help_panel=_SCHEMA)]
Replicas = Annotated[int | None, Option(help="On a cluster.", rich_help_panel=_SCHEMA)]
Mmap = Annotated[bool, Option("--mmap", help="Map rows from disk.", rich_help_panel=_SCHEMA)]

Key = Annotated[
    str | None,
    Option(
        help="The array, variable, field or sheet that holds the points.", rich_help_panel=_FILES
    ),
]
Columns = Annotated[
    str | None,
    Option(
        help="The columns of coordinates, such as 'a,b,c', 'a..c' or 'f*'.", rich_help_panel=_FILES
    ),
]
IdColumn = Annotated[
    str | None, Option(help="The column that holds the ids.", rich_help_panel=_FILES)
]
Header = Annotated[
    bool | None,
    Option("--header/--no-header", help="Whether a table has one.", rich_help_panel=_FILES),
]
Decimal = Annotated[
    Literal[".", ","] | None, Option(help="The decimal mark.", rich_help_panel=_FILES)
]
Curves = Annotated[
    bool,
    Option(
        "--curves", help="Append a .tps file's curves to its landmarks.", rich_help_panel=_FILES
    ),
]
Missing = Annotated[
    float | None, Option(help="The code of a missing landmark.", rich_help_panel=_FILES)
]
TriangleOrder = Annotated[
    Triangle | None,
    Option("--triangle", help="Each row is this part of a matrix.", rich_help_panel=_FILES),
]


def _flag(name: str, text: str) -> Any:
    return Option(name, help=text, rich_help_panel=_FILES)


UnitDiagonal = Annotated[bool, _flag("--unit-diagonal", "Put 1 on each matrix's diagonal.")]
FisherZ = Annotated[bool, _flag("--fisher-z", "Entries are the Fisher z of correlations.")]
IgnoreLabels = Annotated[bool, _flag("--ignore-labels", "Match coordinates by position.")]
Renumber = Annotated[bool, _flag("--renumber", "Count new ids; the files' own become metadata.")]
Descriptor = Annotated[
    str | None,
    Option(
        help="affine-shape or elastic-shape, which the collection remembers; or none.",
        rich_help_panel=_FILES,
    ),
]

DEFAULT_URI = "http://localhost:19530"


def connect(
    uri: str, database: str | None, timeout: float, *, may_create: bool = False
) -> ManifoldClient:
    if uri.endswith(".db") and not may_create and not Path(uri).expanduser().exists():
        raise InvalidInputError(f"there is no database at {uri}; check the path, or import first")
    return ManifoldClient(
        uri, timeout=timeout, token=token_from_environment(), db_name=database or ""
    )


def parse_shape(text: str | None) -> tuple[int, ...] | None:
    sizes = text.lower().replace("x", ",").split(",") if text else []
    if not all(size.strip().isdecimal() for size in sizes):
        raise InvalidInputError(f"--shape takes sizes such as 68,2, not {text!r}")
    return tuple(map(int, sizes)) or None


def manifold_choice(
    kind: str | None, shape: tuple[int, ...] | None, pairs: list[str] | None = None, **named: Any
) -> ManifoldChoice | None:
    given = {name: value for name, value in named.items() if value is not None}
    if kind is None:
        if given or pairs:
            raise InvalidInputError(f"--{next(iter(given), 'set')} needs --manifold")
        return None
    given = (key_values(pairs) or {}) | given
    if kind.lstrip().startswith("{"):
        given = dict(_json(kind, "--manifold")) | given
        kind = str(given.pop("kind", ""))
    return ManifoldChoice(kind.lower(), given).with_shape(shape or ())


def read_options(given: Mapping[str, Any]) -> ReadOptions:
    """From a verb's arguments, which have the names of the options."""
    chosen = {own.name: given[own.name] for own in fields(ReadOptions) if own.name in given}
    names = [name.strip() for name in given["columns"].split(",")] if given["columns"] else ()
    return replace(ReadOptions(**chosen), shape=parse_shape(given["shape"]), columns=names)


def key_values(pairs: list[str] | None) -> dict[str, Any] | None:
    """Values are read as JSON where they are JSON, and are text otherwise."""
    values = {}
    for pair in pairs or ():
        key, equals, text = pair.partition("=")
        if not equals:
            raise InvalidInputError(f"expected KEY=VALUE, got {pair!r}")
        try:
            values[key] = json.loads(text)
        except ValueError:
            values[key] = text
    return values or None


def _json(text: str, option: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise InvalidInputError(f"{option} is not valid JSON: {error}") from None
