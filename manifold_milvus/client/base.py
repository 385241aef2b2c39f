"""What the client's verbs share."""

from collections.abc import Callable, Iterator, Mapping, Sequence, Set, ValuesView
from copy import copy
from typing import Any

from manifold_milvus.engine import Scope
from manifold_milvus.search.projection import as_names
from manifold_milvus.store.catalog import Catalog
from manifold_milvus.store.collection import Collection


class Connected:
    catalog: Catalog


def scope_of(
    filter: str, params: Mapping[str, Any] | None, partitions: Sequence[str] | None
) -> Callable[[Collection], Scope]:
    params, names = copied(params), as_names("partition_names", partitions)
    return lambda collection: collection.scope(collection.parse(filter, params), names)


def copied(argument: Any) -> Any:
    """A copy for a snapshot or an iterator, which reads it when the caller may have reused it."""
    if isinstance(argument, Mapping):
        return {key: copied(value) for key, value in argument.items()}
    if isinstance(argument, list | tuple | Set | ValuesView | Iterator):
        return (tuple if isinstance(argument, tuple) else list)(map(copied, argument))
    return copy(argument)
