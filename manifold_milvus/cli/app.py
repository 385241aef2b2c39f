"""Every failure becomes one line and a non-zero status."""

import io
import logging
import re
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from manifold_milvus.cli import admin_verbs, data_verbs, options, serving
from manifold_milvus.cli.output import printable
from manifold_milvus.errors import ManifoldMilvusError


class _Verbs(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt as interruption:  # Typer would end without a word
            return _fail(_with_notes("interrupted", interruption), 130)


app = typer.Typer(cls=_Verbs, add_completion=False, pretty_exceptions_enable=False)
app.add_typer(data_verbs.app)
app.add_typer(admin_verbs.app)
app.add_typer(serving.app)


@app.callback(invoke_without_command=True)
def _start(
    context: typer.Context,
    load: Annotated[
        list[str] | None, typer.Option(help="Import a module that defines a manifold.")
    ] = None,
    show_version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Exact geodesic search in Milvus. A server's token is read from MILVUS_TOKEN."""
    for module in load or ():
        import_module(module)
    if show_version:
        print(version("manifold-milvus"))
    elif context.invoked_subcommand is None:
        print(context.get_help())


def run(arguments: Sequence[str] | None = None) -> int:
    # Lite logs a traceback for each failure that is reported below.
    logging.getLogger("milvus_lite").setLevel(logging.CRITICAL)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        return int(app(arguments, prog_name="manifold-milvus", standalone_mode=False) or 0)
    except (ManifoldMilvusError, OSError, ImportError) as error:
        return _fail(_with_notes(str(error), error), 1)
    except typer.Abort:
        return _fail("interrupted", 130)
    except Exception as error:
        # Typer does not export the class of its usage errors.
        if not hasattr(error, "format_message"):
            raise
        return _fail(f"{error.format_message()} See --help.", 2)


def _with_notes(message: str, error: BaseException) -> str:
    return ". ".join([message, *getattr(error, "__notes__", ())])


def _fail(message: str, status: int) -> int:
    message = message.replace("such as shrinkage=0.05", "such as `--shrinkage 0.05`")
    if secret := options.token():
        message = message.replace(secret, "***")
    print(f"error: {printable(re.sub(r'://[^/ ]*@', '://***@', message))}", file=sys.stderr)
    return status
