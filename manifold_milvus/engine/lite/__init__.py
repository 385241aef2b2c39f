"""Milvus Lite. It is imported only when a client needs it.

Its private names stand in this folder alone, which is why its version is pinned.
"""

from manifold_milvus.engine.base import DEFAULT_TIMEOUT, Engine
from manifold_milvus.engine.capabilities import Capabilities
from manifold_milvus.engine.channel import Channel, dial
from manifold_milvus.engine.lite import hosting
from manifold_milvus.engine.lite.local import LiteEngine
from manifold_milvus.engine.lite.remote import RemoteLiteEngine

__all__ = ["LiteEngine", "lite_behind", "open_lite"]

# Lite answers the pings of an idle connection with a complaint on standard error.
_NO_PINGS = {"grpc.keepalive_time_ms": 2**31 - 1, "grpc.keepalive_permit_without_calls": False}


def open_lite(uri: str, database: str) -> Engine:
    host = hosting.acquire(uri)
    try:
        options = {"db_name": database, "grpc_options": _NO_PINGS}
        channel = Channel(dial(f"http://{host.address}", DEFAULT_TIMEOUT, options), owned=True)
        host.require_serving()
    except BaseException:
        hosting.release(host)
        raise
    return LiteEngine(channel, host)


def lite_behind(channel: Channel, capabilities: Capabilities) -> Engine:
    """The Lite that a ``MilvusClient`` is connected to, which may run in this very process."""
    path = hosting.path_served_at(channel.address)
    if path is None:
        return RemoteLiteEngine(channel, capabilities)
    host = hosting.acquire(path)
    channel.milvus.get_server_version()
    host.require_serving()
    return LiteEngine(channel, host)
