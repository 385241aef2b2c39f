"""A collection as the query pipeline sees it."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from manifold_milvus.arrays import Array, positions
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.filters.tree import Key, Present
from manifold_milvus.schema import METADATA
from manifold_milvus.search.ids import ID, as_ids, ids_of_hits
from manifold_milvus.search.projection import Projection
from manifold_milvus.search.request import Request
from manifold_milvus.search.source import Part
from manifold_milvus.store.collection import Collection
from manifold_milvus.store.rows import StoredRows


class StoredCorpus:
    def __init__(self, collection: Collection) -> None:
        self._collection, self.manifold = collection.caught_up(), collection.manifold
        self.parts_at_once = collection.engine.capabilities.searches_at_once

    def as_ids(self, given: Any) -> Array:
        collection = self._collection
        return as_ids(ids_of_hits(given, collection.description.key.name), collection.spec.id_type)

    def points_of(self, ids: Array) -> Array:
        collection = self._collection
        stored = collection.fetch(ids, Projection(point=True))
        if len(stored[ID]) < len(ids):
            missing = ids.tolist()[positions(stored[ID], ids).argmin()]
            raise InvalidInputError(f"the id {missing!r} is not in {collection.name!r}")
        return self.manifold.prepare(collection.layout.points(stored))

    def has_key(self, key: str) -> bool:
        collection, fields = self._collection, self._collection.description.by_name
        if key in fields or METADATA not in fields:
            return key in fields
        return len(collection.ids(collection.scope(Present(Key(key), False)), limit=1)) > 0

    def parts(self, request: Request, count: int) -> Iterator[Part]:
        collection, candidates = self._collection, request.wanted.candidates
        if candidates and candidates > (most := collection.engine.capabilities.most_hits):
            raise InvalidInputError(
                f"candidates={candidates} is above the engine's {most}; "
                "leave it out, and the search widens as far as it must"
            )
        efforts = collection.index.efforts(request.search_params)
        for condition, queries in request.conditions(collection.parse, count):
            scope = collection.scope(condition, request.partitions)
            open_rows = partial(
                StoredRows,
                collection,
                scope,
                request.projection,
                efforts,
                is_grouped=bool(request.wanted.group_by),
            )
            yield Part(queries, open_rows)
