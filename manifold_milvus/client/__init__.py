"""The client, whose verbs are grouped by what they do."""

from manifold_milvus.client.facade import ManifoldClient

__all__ = ["ManifoldClient"]
