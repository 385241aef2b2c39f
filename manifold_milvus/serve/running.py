"""The service as a process."""

from copy import deepcopy
from typing import Any

import uvicorn
from uvicorn.config import LOGGING_CONFIG

from manifold_milvus.errors import InvalidInputError
from manifold_milvus.serve.app import create_app
from manifold_milvus.serve.connections import Connection
from manifold_milvus.serve.guard import is_loopback

TOKEN_VARIABLE = "MANIFOLD_MILVUS_SERVE_TOKEN"
# With the closing of the client, this stays within the 10 s after which Docker kills.
_GRACE_SECONDS = 5


def run(
    uri: str, host: str = "127.0.0.1", port: int = 8000, *, access_log: bool = True, **options: Any
) -> None:
    """Serve until the process is stopped, with the library's metrics at ``/metrics``.

    ``uri`` and ``options`` are those of ``create_app``. A ``host`` that is not loopback is refused
    unless there is a ``token``. With ``access_log``, each request gets a line on standard output.
    """
    if not is_loopback(host) and not options.get("token"):
        raise InvalidInputError(
            f"{host!r} can be reached by others, so set {TOKEN_VARIABLE} to a secret that they "
            "must send"
        )
    # uvicorn's own formatter takes longer than the rest of writing a line.
    logs = deepcopy(LOGGING_CONFIG)
    logs["formatters"]["access"] = {"format": "%(message)s"}
    uvicorn.run(
        create_app(uri, **options),
        host=host,
        port=port,
        http=Connection,
        access_log=access_log,
        log_config=logs,
        timeout_graceful_shutdown=_GRACE_SECONDS,
    )
