"""Milvus behind one typed interface. Nothing else imports pymilvus, Lite or gRPC."""

from manifold_milvus.engine.base import DEFAULT_TIMEOUT, Engine
from manifold_milvus.engine.capabilities import Capabilities
from manifold_milvus.engine.channel import MilvusClient
from manifold_milvus.engine.connecting import connect, token_from_environment
from manifold_milvus.engine.model import (
    DEFAULT_PARTITION,
    LARGEST_VALUE_BYTES,
    MESSAGE_BYTES,
    METADATA,
    NUMBER_TYPES,
    Columns,
    Description,
    Field,
    Hits,
    IndexInfo,
    Replicas,
    Scope,
    VectorQuery,
    joined,
    objects,
    requests_for,
    settable,
    take,
)
from manifold_milvus.engine.schemas import declared_field

__all__ = [
    "DEFAULT_PARTITION",
    "DEFAULT_TIMEOUT",
    "LARGEST_VALUE_BYTES",
    "MESSAGE_BYTES",
    "METADATA",
    "NUMBER_TYPES",
    "Capabilities",
    "Columns",
    "Description",
    "Engine",
    "Field",
    "Hits",
    "IndexInfo",
    "MilvusClient",
    "Replicas",
    "Scope",
    "VectorQuery",
    "connect",
    "declared_field",
    "joined",
    "objects",
    "requests_for",
    "settable",
    "take",
    "token_from_environment",
]
