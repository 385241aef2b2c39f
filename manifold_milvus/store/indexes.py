"""Index types, with their defaults for building and searching."""

import math
import re
from collections.abc import Mapping
from functools import cache, cached_property
from typing import Any, Self

from manifold_milvus.adapters.fitting import Use
from manifold_milvus.adapters.hashing import HashParams
from manifold_milvus.arrays import FrozenModel
from manifold_milvus.engine import Capabilities
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.schema import IndexInfo
from manifold_milvus.search.metadata import as_metadata
from manifold_milvus.search.request import whole_number

# Each build parameter with its default and the range that servers accept.
_GRAPH = {"M": (16, 4, 64), "efConstruction": (200, 8, 512)}
_LISTS = {"nlist": (128, 1, 65_536)}
# The engine judges the parameters of any other type.
_CHECKED_TYPES = ("FLAT", "HNSW", "IVF_FLAT", "IVF_SQ8", "AUTOINDEX")
# The search parameters that only set an effort, by what an index type's name holds.
_EFFORTS = {
    "HNSW_": ("refine_k",),
    "HNSW": ("ef",),
    "AUTOINDEX": ("ef", "level", "refine_k"),
    "IVF": ("nprobe",),
    "RABITQ": ("refine_k", "rbq_query_bits"),
    "SCANN": ("nprobe", "reorder_k"),
    "DISKANN": ("search_list",),
    "AISAQ": ("search_list", "beamwidth"),
    "CAGRA": ("itopk_size", "search_width", "ef"),
}
_AUTOINDEX_REFINEMENT = 8
_LEAST_EFFORT = 64


class Index(FrozenModel):
    type: str = "FLAT"
    params: dict[str, Any]

    @classmethod
    def of(cls, index_type: str, params: Mapping[str, Any] | None = None) -> Self:
        """Check here what one engine would refuse late and the other ignore."""
        if not isinstance(params, Mapping | None):
            raise InvalidInputError(f"index_params is a dict, not {params!r:.60}")
        name, given = str(index_type).upper(), dict(params or {})
        if name == "LSH":
            return cls(type=name, params=HashParams(**given).model_dump())
        if not re.fullmatch(r"[A-Z][A-Z0-9_]*", name):
            raise InvalidInputError(f"index_type is a name such as HNSW, not {index_type!r}")
        known = _build_params(name)
        defaults = {key: default for key, (default, _, _) in known.items()}
        if name not in _CHECKED_TYPES:
            if reserved := given.keys() & {"index_type", "metric_type", "dim"}:
                raise InvalidInputError(f"{min(reserved)} is the library's to set; leave it out")
            return cls(type=name, params=defaults | as_metadata([given], 1)[0])
        for key, value in given.items():
            if key not in known:
                raise InvalidInputError(f"{name} takes the parameters {list(known)}, not {key!r}")
            _, low, high = known[key]
            if value not in range(low, high + 1):
                raise InvalidInputError(f"{key} must be from {low} to {high}, not {value!r}")
        return cls(type=name, params=defaults | {k: int(v) for k, v in given.items()})

    @property
    def milvus_type(self) -> str:
        # Hash buckets are looked up in a field of their own, but Milvus loads no unindexed vector.
        return "FLAT" if self.type == "LSH" else self.type

    @property
    def use(self) -> Use:
        if self.type == "FLAT":
            return "scan"
        return "euclidean" if self.type == "LSH" else "approximate"

    def changed(self, index_type: str | None, params: Mapping[str, Any] | None) -> Self:
        """Within one type, the other parameters stay, even those that an administrator set."""
        if index_type is not None and str(index_type).upper() != self.type:
            return self.of(index_type, params)
        if self.type == "LSH":
            return self.of(self.type, self.params | dict(params or {}))
        checked = self.of(self.type, params).params
        named = {key: checked[key] for key in params or ()}
        return type(self)(type=self.type, params=checked | self.params | named)

    def as_found(self, found: IndexInfo) -> Self:
        """Itself, unless an administrator has replaced it."""
        changed = any(found.params.get(key, value) != value for key, value in self.params.items())
        if found.type == self.milvus_type and not changed:
            return self
        return type(self)(type=found.type, params=found.params)

    def require(self, capabilities: Capabilities) -> None:
        offered = capabilities.vector_indexes
        if offered and self.milvus_type not in offered:
            raise InvalidInputError(
                f"{capabilities.name} has no {self.type} index; index_type must be one of "
                f"{(*offered, 'LSH')}"
            )

    def on(self, field: str, metric: str) -> IndexInfo:
        params = {} if self.type == "LSH" else self.params
        return IndexInfo(
            field=field, type=self.milvus_type, metric=metric, params=params, name=field
        )

    def efforts(self, given: Mapping[str, Any] | None) -> dict[str, float]:
        """``search_params``, if each is one that this index heeds and that hides no row."""
        if not isinstance(given, Mapping | None):
            raise InvalidInputError(f"search_params is a dict, not {given!r:.60}")
        flat = dict(given or {})
        if isinstance(flat.get("params"), Mapping):
            flat |= flat.pop("params")
        known = _effort_keys(self.type)
        for key, value in flat.items():
            if key not in known:
                own = f"; pass {key}= to search itself" if key in ("offset", "radius") else ""
                heeded = " or ".join(known) or "nothing"
                raise InvalidInputError(
                    f"search_params of a {self.type} index can hold {heeded}, not {key!r}{own}"
                )
            if not (key == "refine_k" and isinstance(value, float) and value >= 1):
                flat[key] = whole_number(key, value)
        return flat

    def search_params(
        self, count: int, efforts: Mapping[str, float], capabilities: Capabilities
    ) -> dict[str, float]:
        """Effort that grows with the shortlist, unless the user has set it."""
        params, ample = dict(efforts), max(_LEAST_EFFORT, min(4 * count, count + 1024))
        if self.type == "AUTOINDEX" and capabilities.refines_autoindex:
            params.setdefault("refine_k", _AUTOINDEX_REFINEMENT)
        if "nlist" in self.params:
            lists = int(self.params["nlist"])
            params.setdefault("nprobe", min(lists, math.ceil(1.5 * lists**0.5) + count // 32))
        for key in self._list_lengths:
            params[key] = max(count, params.get(key, ample))
        return params

    def for_seeds(self, efforts: Mapping[str, float]) -> dict[str, float]:
        return dict.fromkeys(self._list_lengths, _LEAST_EFFORT) | dict(efforts)

    @cached_property
    def _list_lengths(self) -> list[str]:
        """The efforts that are the length of a list, which must hold all hits."""
        return [key for key in _effort_keys(self.type) if key in ("ef", "search_list", "reorder_k")]


def _build_params(index_type: str) -> dict[str, tuple[int, int, int]]:
    if "HNSW" in index_type:
        return _GRAPH
    return _LISTS if "IVF" in index_type or "SCANN" in index_type else {}


@cache
def _effort_keys(index_type: str) -> tuple[str, ...]:
    return tuple(key for mark, keys in _EFFORTS.items() if mark in index_type for key in keys)
