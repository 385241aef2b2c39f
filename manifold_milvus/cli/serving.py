"""The verb that serves HTTP."""

import os
from typing import Annotated

from typer import Option, Typer

from manifold_milvus.cli import options as o
from manifold_milvus.uris import lite_folder

app = Typer()


@app.command()
def serve(
    *,
    host: Annotated[str, Option(help="Beyond loopback, it needs a token.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65_535)] = 8000,
    allow_writes: Annotated[
        bool, Option("--allow-writes", help="Serve upsert and delete.")
    ] = False,
    collections: Annotated[
        list[str] | None,
        Option("--collection", help="Serve only these. By default, those that `list` names."),
    ] = None,
    access_log: Annotated[bool, Option(help="A line for each request.")] = True,
    uri: o.Uri = o.Session.uri,
    database: o.Database = None,
    timeout: o.Timeout = 10,
) -> None:
    """Search over HTTP. Callers' bearer token is read from MANIFOLD_MILVUS_SERVE_TOKEN."""
    from manifold_milvus.serve import running

    server = o.Session(uri, database, timeout)
    if lite_folder(uri):  # unlike a server, it will not come up later
        server.open().close()
    running.run(
        uri,
        host,
        port,
        access_log=access_log,
        token=os.environ.get(running.TOKEN_VARIABLE),
        allow_writes=allow_writes,
        collections=collections or (),
        client_options=server.client_options,
    )
