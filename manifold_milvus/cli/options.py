"""Options that several verbs share, and their meaning.

The command's modules import the library only inside their functions, so that ``--help`` is quick.
"""

import inspect
import json
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, fields, is_dataclass, replace
from functools import partial, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option, Typer

from manifold_milvus.cli import output
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.uris import lacks_folder

if TYPE_CHECKING:
    from manifold_milvus.client import ManifoldClient
    from manifold_milvus.formats import ReadOptions
    from manifold_milvus.manifolds.choice import ManifoldChoice

Command = Callable[..., None]


def verb(app: Typer) -> Callable[[Command], Command]:
    """Add a command, which may take a dataclass of options as one parameter."""
    return lambda own: app.command(own.__name__.strip("_").replace("_", "-"))(_ungrouped(own))


def _ungrouped(command: Command) -> Command:
    groups: dict[str, Any] = {}
    parameters: list[inspect.Parameter] = []
    for parameter in inspect.signature(command).parameters.values():
        if is_dataclass(parameter.annotation):
            groups[parameter.name] = parameter.annotation
            parameters += inspect.signature(groups[parameter.name]).parameters.values()
        else:
            parameters.append(parameter)

    @wraps(command)
    def run(**options: Any) -> None:
        for name, group in groups.items():
            options[name] = group(**{own.name: options.pop(own.name) for own in fields(group)})
        command(**options)

    # Typer reads both of these.
    keywords = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters]
    run.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def _panel(title: str, text: str, *names: str, **more: Any) -> Any:
    return Option(*names, help=text, rich_help_panel=title, **more)


_of_manifold = partial(_panel, "The manifold")
_of_schema = partial(_panel, "A new collection")
_of_files = partial(_panel, "Reading files")

Name = Annotated[str, Argument(metavar="COLLECTION", show_default=False)]
Uri = Annotated[
    str,
    Option(envvar="MANIFOLD_MILVUS_URI", help="A server's address, or a path that ends in .db."),
]
Database = Annotated[
    str | None, Option(envvar="MANIFOLD_MILVUS_DATABASE", help="The database, if not the default.")
]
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
Shape = Annotated[str | None, _of_manifold("Of one point, such as 68,2, where files do not tell.")]
Kind = Annotated[
    str | None,
    _of_manifold(
        "spd, hpd, correlation, grassmann, stiefel, sphere, kendall, elastic, rotation, pose, "
        "hyperbolic or euclidean; or, as for a product, JSON with a kind and its fields.",
        "--manifold",
    ),
]
Renumber = Annotated[
    bool, _of_files("Count new ids; the files' own become metadata.", "--renumber")
]


@dataclass(frozen=True)
class Session:
    uri: Uri = "http://localhost:19530"
    database: Database = None
    timeout: Timeout = 60
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False

    @property
    def client_options(self) -> dict[str, Any]:
        return {"timeout": self.timeout, "token": token(), "db_name": self.database or ""}

    def open(self, *, may_create: bool = False) -> "ManifoldClient":
        from manifold_milvus.client import ManifoldClient

        if lacks_folder(self.uri) and not may_create:
            raise InvalidInputError(
                f"there is no database at {self.uri}; check the path, or import first"
            )
        return ManifoldClient(self.uri, **self.client_options)

    def show(self, report: Mapping[str, Any]) -> None:
        (output.print_json if self.as_json else output.show)(report)

    def show_list(self, value: Any, lines: Iterable[Mapping[str, Any]], if_none: str) -> None:
        """The ``value`` as JSON, or else its ``lines`` as a table."""
        if self.as_json:
            output.print_json(value)
        elif rows := [*lines]:
            output.show_table(rows)
        else:
            print(if_none)


@dataclass(frozen=True)
class Geometry:
    kind: Kind = None
    metric: Annotated[str | None, _of_manifold("For spd, hpd, grassmann and stiefel.")] = None
    shrinkage: Annotated[float | None, _of_manifold("For spd, hpd and correlation.")] = None
    reflections: Annotated[
        bool | None,
        _of_manifold("Shapes equal their mirror images.", "--reflections/--no-reflections"),
    ] = None
    others: Annotated[
        list[str] | None,
        _of_manifold(
            "Any other argument of the manifold, such as size=true or form=quaternion.",
            "--set",
            metavar="KEY=VALUE",
        ),
    ] = None

    @property
    def arguments(self) -> dict[str, Any]:
        names = "metric", "shrinkage", "reflections"
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    def choice(self, shape: tuple[int, ...] | None) -> "ManifoldChoice | None":
        from manifold_milvus.manifolds.choice import ManifoldChoice

        if self.kind is None:
            if self.arguments or self.others:
                raise InvalidInputError(f"--{next(iter(self.arguments), 'set')} needs --manifold")
            return None
        kind, given = self.kind, (key_values(self.others) or {}) | self.arguments
        if kind.lstrip().startswith("{"):
            try:
                given = json.loads(kind) | given
            except ValueError as error:
                raise InvalidInputError(f"--manifold is not valid JSON: {error}") from None
            kind = str(given.pop("kind", ""))
        return ManifoldChoice(kind.lower(), given).with_shape(shape or ())


@dataclass(frozen=True)
class NewCollection:
    id_type: Annotated[Literal["int", "str"] | None, _of_schema("By default, as the ids are.")] = (
        None
    )
    index_type: IndexType = None
    index_params: IndexParams = None
    vector: Vector = None
    fields: Annotated[
        list[str] | None,
        _of_schema(
            "int, float, bool, str, datetime, date or a list of one, with ? if optional.",
            "--field",
            metavar="NAME=TYPE",
        ),
    ] = None
    partition_key: Annotated[str | None, _of_schema("One of the fields.")] = None
    ttl: Annotated[int | None, _of_schema("Seconds for which a row lives.")] = None
    num_shards: Annotated[int | None, _of_schema("On a server.", "--shards")] = None
    replica_number: Annotated[int | None, _of_schema("On a cluster.", "--replicas")] = None
    mmap: Annotated[bool, _of_schema("Map rows from disk.", "--mmap")] = False

    @property
    def arguments(self) -> dict[str, Any]:
        return asdict(self) | {
            "index_params": key_values(self.index_params),
            "vector": self.vector or "auto",
            "fields": key_values(self.fields),
        }


@dataclass(frozen=True)
class Reading:
    """``ReadOptions`` as they are typed."""

    shape: Shape = None
    key: Annotated[
        str | None, _of_files("The array, field, sheet or JSON path, such as a.b, with the points.")
    ] = None
    columns: Annotated[
        str | None, _of_files("The columns of coordinates, such as 'a,b,c', 'a..c' or 'f*'.")
    ] = None
    id_column: Annotated[str | None, _of_files("The column that holds the ids.")] = None
    header: Annotated[
        bool | None, _of_files("Whether a table has one.", "--header/--no-header")
    ] = None
    decimal: Annotated[Literal[".", ","] | None, _of_files("The decimal mark.")] = None
    curves: Annotated[
        bool, _of_files("Append a .tps file's curves to its landmarks.", "--curves")
    ] = False
    missing: Annotated[float | None, _of_files("The code of a missing landmark.")] = None
    triangle: Annotated[
        Literal["upper", "lower", "upper-no-diagonal", "lower-no-diagonal", "diagonal-first"]
        | None,
        _of_files("Each row is this part of a matrix."),
    ] = None
    unit_diagonal: Annotated[
        bool, _of_files("Put 1 on each matrix's diagonal.", "--unit-diagonal")
    ] = False
    fisher_z: Annotated[
        bool, _of_files("Entries are the Fisher z of correlations.", "--fisher-z")
    ] = False
    ignore_labels: Annotated[
        bool, _of_files("Match coordinates by position.", "--ignore-labels")
    ] = False
    separator: Annotated[
        Literal[",", ";", "|", "tab", "space"] | None, _of_files("What separates a table's cells.")
    ] = None
    quaternion: Annotated[
        Literal["xyzw", "wxyz", "xyzw-first", "wxyz-first"] | None,
        _of_files("The order of an unnamed quaternion; -first if the position follows it."),
    ] = None
    euler: Annotated[
        str | None, _of_files("The order of roll (x), pitch (y) and yaw (z), as SciPy writes it.")
    ] = None
    degrees: Annotated[bool, _of_files("Euler angles are in degrees.", "--degrees")] = False
    unscaled: Annotated[bool, _of_files("Do not apply a .tps file's SCALE.", "--unscaled")] = False

    def options(self, *, renumber: bool = False) -> "ReadOptions":
        from manifold_milvus.formats import ReadOptions

        columns = [name.strip() for name in self.columns.split(",")] if self.columns else ()
        given = ReadOptions(**asdict(self), renumber=renumber)
        return replace(given, shape=parse_shape(self.shape), columns=columns)


Descriptor = Annotated[
    str | None,
    _of_files("affine-shape or elastic-shape, which the collection remembers; or none."),
]


@dataclass(frozen=True)
class JudgedFiles:
    data: Annotated[Path | None, Option(help="A file of your own queries.")] = None
    relevant: Annotated[
        Path | None,
        Option(help="Their judgements: TREC qrels, JSON, or a table with query_id and doc_id."),
    ] = None
    skip_invalid: SkipInvalid = False


def token() -> str:
    return os.environ.get("MILVUS_TOKEN", "")


def parse_shape(text: str | None) -> tuple[int, ...] | None:
    sizes = text.lower().replace("x", ",").split(",") if text else []
    if not all(size.strip().isdecimal() for size in sizes):
        raise InvalidInputError(f"--shape takes sizes such as 68,2, not {text!r}")
    return tuple(map(int, sizes)) or None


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
