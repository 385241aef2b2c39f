"""From a URI or a ``MilvusClient`` to the engine behind it."""

import os
from typing import Any

from pymilvus.grpc_gen import milvus_pb2 as pb

from manifold_milvus.engine.base import DEFAULT_TIMEOUT, Engine, checked_timeout
from manifold_milvus.engine.capabilities import Capabilities
from manifold_milvus.engine.channel import Channel, MilvusClient, dial
from manifold_milvus.engine.server import ServerEngine
from manifold_milvus.errors import InvalidInputError

# pymilvus passes over any option that it does not know.
_OPTIONS = (
    "db_name",
    "token",
    "user",
    "password",
    "secure",
    "server_name",
    "server_pem_path",
    "ca_pem_path",
    "client_pem_path",
    "client_key_path",
    "grpc_options",
    "option",
    "dedicated",
)


def token_from_environment() -> str:
    return os.environ.get("MILVUS_TOKEN", "")


def connect(target: Any, timeout: float | None = None, **options: Any) -> Engine:
    timeout = checked_timeout(timeout) or DEFAULT_TIMEOUT
    if unknown := options.keys() - set(_OPTIONS):
        raise InvalidInputError(f"{min(unknown)!r} is no option; there are {', '.join(_OPTIONS)}")
    if isinstance(target, MilvusClient):
        if options:
            raise InvalidInputError(
                f"{min(options)} cannot change a MilvusClient that is connected already; "
                "pass it to that client, or pass a URI here"
            )
        return _behind(target, timeout, owned=False)
    uri = os.fspath(target) if isinstance(target, str | os.PathLike) else ""
    if uri.endswith(".db"):
        from manifold_milvus.engine.lite import LiteEngine

        return LiteEngine.at(uri, options.get("db_name") or "default").using(timeout)
    if "://" not in uri and not uri.startswith("unix:"):
        raise InvalidInputError(
            "the URI must be a path that ends in .db, or an address such as http://host:19530"
        )
    milvus = dial(uri, timeout, options)
    try:
        return _behind(milvus, timeout, owned=True)
    except BaseException:
        milvus.close()
        raise


def _behind(milvus: MilvusClient, timeout: float, *, owned: bool) -> Engine:
    channel = Channel(milvus)
    version = channel.send("GetVersion", pb.GetVersionRequest(), timeout).version
    if not version.startswith("milvus_lite"):
        return ServerEngine(channel, Capabilities.of(version), owned=owned).using(timeout)
    from manifold_milvus.engine.lite import lite_behind

    return lite_behind(channel, Capabilities.of(version), owned=owned).using(timeout)
