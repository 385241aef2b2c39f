"""Milvus behind one typed interface. Nothing else imports pymilvus, Lite or gRPC."""

from manifold_milvus.engine.base import Engine
from manifold_milvus.engine.capabilities import Capabilities
from manifold_milvus.engine.channel import MilvusClient
from manifold_milvus.engine.connecting import connect
from manifold_milvus.engine.model import MESSAGE_BYTES, Hits, Replicas, Scope, VectorQuery
from manifold_milvus.engine.schemas import declared_field

__all__ = [
    "MESSAGE_BYTES",
    "Capabilities",
    "Engine",
    "Hits",
    "MilvusClient",
    "Replicas",
    "Scope",
    "VectorQuery",
    "connect",
    "declared_field",
]
