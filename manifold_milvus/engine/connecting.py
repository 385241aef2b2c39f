"""From a URI or a ``MilvusClient`` to the engine behind it."""

import os
from functools import partial
from typing import Any

from manifold_milvus.deadlines import checked_timeout
from manifold_milvus.engine.base import DEFAULT_TIMEOUT, Engine
from manifold_milvus.engine.capabilities import Capabilities
from manifold_milvus.engine.channel import Channel, MilvusClient, dial
from manifold_milvus.engine.server import ServerEngine
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.uris import lite_folder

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
        return _behind(Channel(target, owned=False), timeout)

    uri = os.fspath(target) if isinstance(target, str | os.PathLike) else ""
    if lite_folder(uri):
        from manifold_milvus.engine.lite import open_lite

        return open_lite(uri, options.get("db_name") or "default").using(timeout)
    if "://" not in uri and not uri.startswith("unix:"):
        raise InvalidInputError(
            "the URI must be a path that ends in .db, or an address such as http://host:19530"
        )
    channel = Channel(dial(uri, timeout, options), owned=True)
    try:
        return _behind(channel, timeout)
    except BaseException:
        channel.close()
        raise


def _behind(channel: Channel, timeout: float) -> Engine:
    ask = partial(channel.milvus.get_server_version, timeout)
    version = channel.call("GetVersion", ask, timeout)
    if not version.startswith("milvus_lite"):
        return ServerEngine(channel, Capabilities.of(version)).using(timeout)
    from manifold_milvus.engine.lite import lite_behind

    return lite_behind(channel, Capabilities.of(version)).using(timeout)
