"""Files to points, and points to files."""

from manifold_milvus.formats.chunks import FileError
from manifold_milvus.formats.options import ReadOptions

__all__ = ["FileError", "ReadOptions"]
