"""The ``manifold-milvus`` command."""

from manifold_milvus.cli.main import main

__all__ = ["main"]
