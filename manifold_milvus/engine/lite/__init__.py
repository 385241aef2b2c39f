"""Milvus Lite. It is imported only when a client needs it."""

from manifold_milvus.engine.base import Engine
from manifold_milvus.engine.capabilities import Capabilities
from manifold_milvus.engine.channel import Channel
from manifold_milvus.engine.lite.database import Database
from manifold_milvus.engine.lite.local import LiteEngine
from manifold_milvus.engine.lite.remote import RemoteLiteEngine

__all__ = ["LiteEngine", "lite_behind"]


def lite_behind(channel: Channel, capabilities: Capabilities, *, owned: bool) -> Engine:
    """The Lite that a ``MilvusClient`` is connected to, which may run in this very process."""
    if (path := Database.path_served_at(channel.address)) is None:
        return RemoteLiteEngine(channel, capabilities, owned=owned)
    return LiteEngine.at(path, channel.database, channel.milvus, owned=owned)
