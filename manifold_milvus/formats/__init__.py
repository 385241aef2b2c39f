"""Files to points, and points to files."""

from manifold_milvus.formats.source import FileError, ReadOptions

__all__ = ["FileError", "ReadOptions"]
