"""Reading a collection that is not open, and so may have been released."""

from collections.abc import Sequence

from manifold_milvus.engine import Engine, Scope
from manifold_milvus.errors import RefusedError
from manifold_milvus.schema import Columns


def load_and_scan(
    engine: Engine, scope: Scope, fields: Sequence[str] = (), limit: int | None = None
) -> Columns:
    """A strong scan. It loads only after a refusal, since even asking takes a privilege."""
    engine, name = engine.using(None, "Strong"), scope.collection.name
    try:
        return engine.scan(scope, fields, limit)
    except RefusedError:
        if engine.is_loaded(name):
            raise
    engine.load(name)
    return engine.scan(scope, fields, limit)
