"""From files and ordinary collections into a collection, by a plan that can be printed."""

from manifold_milvus.admin.importing.inputs import read_points
from manifold_milvus.admin.importing.job import import_collection, import_files

__all__ = ["import_collection", "import_files", "read_points"]
