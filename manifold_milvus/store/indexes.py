"""Index types, with their defaults for building and searching."""

import json
import math
from collections.abc import Mapping
from typing import Any, Self

from manifold_milvus.adapters.hashing import HashParams
from manifold_milvus.arrays import FrozenModel
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.store.connection import Connection

# Each build parameter with its default and the range that servers accept.
_BUILD_PARAMS: dict[str, dict[str, tuple[int, int, int]]] = {
    "FLAT": {},
    "HNSW": {"M": (16, 4, 64), "efConstruction": (200, 8, 512)},
    "IVF_FLAT": {"nlist": (128, 1, 65_536)},
    "AUTOINDEX": {},
}
INDEX_TYPES = (*_BUILD_PARAMS, "LSH")


class Index(FrozenModel):
    type: str = "FLAT"
    params: dict[str, Any]

    @classmethod
    def of(cls, index_type: str, params: Mapping[str, Any] | None = None) -> Self:
        """Check here what one engine would refuse late and the other ignore."""
        name, given = str(index_type).upper(), dict(params or {})
        if name == "LSH":
            return cls(type=name, params=HashParams.checked(**given).model_dump())
        if name not in _BUILD_PARAMS:
            raise InvalidInputError(f"index_type must be one of {INDEX_TYPES}, not {index_type!r}")
        known = _BUILD_PARAMS[name]
        for key, value in given.items():
            if key not in known:
                raise InvalidInputError(f"{name} takes the parameters {list(known)}, not {key!r}")
            _, low, high = known[key]
            if value not in range(low, high + 1):
                raise InvalidInputError(f"{key} must be from {low} to {high}, not {value!r}")
        return cls(type=name, params={k: int(given.get(k, v[0])) for k, v in known.items()})

    @property
    def milvus_type(self) -> str:
        # Hash buckets are looked up in a field of their own, but Milvus loads no unindexed vector.
        return "FLAT" if self.type == "LSH" else self.type

    def create(self, connection: Connection, collection: str, field: str, metric: str) -> None:
        params = {} if self.type == "LSH" else self.params
        if connection.is_lite:
            params = {"params": json.dumps(params)}  # Lite ignores them unless they are nested
        request = connection.milvus.prepare_index_params()
        request.add_index(field, index_type=self.milvus_type, metric_type=metric, params=params)
        connection.call("create_index", collection, request, sync=False)

    def search_params(self, count: int, given: Mapping[str, Any] | None) -> dict[str, Any]:
        """Effort that grows with the shortlist, unless the user has set it."""
        given = dict(given or {})
        given = dict(given.get("params", given))
        if self.type in ("HNSW", "AUTOINDEX"):
            effort = max(64, min(4 * count, count + 1024))
            return given | {"ef": max(count, given.get("ef", effort))}
        if self.type == "IVF_FLAT":
            lists = self.params["nlist"]
            return {"nprobe": min(lists, math.ceil(1.5 * lists**0.5) + count // 32)} | given
        return given
