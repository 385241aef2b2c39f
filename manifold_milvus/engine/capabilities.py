"""What each engine can do, as data. Only Lite 3.2 and Milvus 2.3.5 were run; the rest is read."""

import re
from dataclasses import dataclass, replace
from typing import Literal, Self

from manifold_milvus.errors import InvalidInputError
from manifold_milvus.filters.spelling import Dialect

_NEWEST = (999,)
_ORDERED = ("INT8", "INT16", "INT32", "INT64", "FLOAT", "DOUBLE")
_INVERTED = dict.fromkeys((*_ORDERED, "BOOL", "VARCHAR"), "INVERTED")


@dataclass(frozen=True)
class Capabilities:
    dialect: Dialect
    # The index for each type of scalar field. Other types take none.
    scalar_indexes: dict[str, str]
    # None leaves the choice to the engine, which then refuses what it lacks.
    vector_indexes: tuple[str, ...] | None = None
    most_queries: int = 16_384
    most_hits: int = 16_384
    # Whether FLAT is an exhaustive scan, on which a proof can stand.
    exact: bool = True
    # The metric under which that scan is cheapest.
    flat_metric: Literal["L2", "IP"] = "L2"
    # Whether AUTOINDEX compares quantised vectors, and so must refine its hits.
    refines_autoindex: bool = False

    nullable_fields: bool = True
    mmap: bool = True
    distributed: bool = True  # shards and replicas
    expires_rows: bool = True
    # A service that chooses the replicas, and has roles only on some of its plans.
    hosted: bool = False
    renames_safely: bool = True
    grants_follow_renames: bool = False
    removes_properties: bool = True
    nests_index_params: bool = False
    reserved_keys: tuple[str, ...] = ()

    # Whether every write replaces the rows that have its keys, in whichever partition.
    has_unique_keys: bool = False
    # A server that merges segments takes scores within 1.19·10⁻⁸ for ties, and so may put a hit
    # before a cheaper one. Each segment can add that much, and this allows for dozens.
    tie_margin: float = 1e-6

    # How a search is best served. A reply of this size costs less than a second request.
    small_reply_bytes: int = 2**16
    searches_at_once: int = 3
    values_in_a_filter: int = 2048

    # Another process's reindex that has shown no life for this long is taken for dead.
    patience_seconds: float = 10
    # How long a collection's description may be relied on. A reindex waits this long
    # after it announces itself, and a server takes longer to replace an index.
    lease_seconds: float = 0.3
    # Both engines search sealed rows faster, but a server is slowed by many small segments.
    flush_rows: int = 10_000
    flush_seconds: float = 60

    @property
    def name(self) -> str:
        return self.dialect.name

    def require_renames(self) -> None:
        if not self.renames_safely:
            raise InvalidInputError(
                f"{self.name} can lose a collection that is renamed, and a reindex renames too; "
                "upgrade Milvus, or export and import under another name"
            )

    @classmethod
    def of(cls, version: str) -> Self:
        """By what the engine calls itself. A build without a number is taken for the newest."""
        if version.startswith("milvus_lite"):
            name = f"Milvus Lite {version.partition('-')[2]}"
            return cls(
                Dialect(name, escapes=False, json_in=False, true_is_one=True),
                _INVERTED,
                ("FLAT", "HNSW", "HNSW_SQ", "IVF_FLAT", "IVF_SQ8", "AUTOINDEX"),
                flat_metric="IP",  # its L2 scan allocates queries × rows × dim floats
                mmap=False,
                distributed=False,
                expires_rows=False,
                nests_index_params=True,
                reserved_keys=("_seq", "_partition"),
                has_unique_keys=True,
                tie_margin=0,
                lease_seconds=0,
                flush_rows=1000,
                flush_seconds=0,
            )
        numbers = re.search(r"(\d+)\.(\d+)(?:\.(\d+))?", version)
        release = tuple(int(part or 0) for part in numbers.groups()) if numbers else _NEWEST
        since_2_4, since_2_5 = release >= (2, 4), release >= (2, 5)
        # A hosted service names no patch release and no plan, and puts its own index under FLAT.
        is_hosted = bool(re.search("zilliz|cloud", version, re.IGNORECASE))
        dialect = Dialect(
            version if is_hosted else f"Milvus {version}",
            patterns=since_2_4,
            misplaces_upserts=not since_2_4,
        )
        indexes = _INVERTED | {"ARRAY": "INVERTED"} if since_2_5 else _INVERTED
        server = cls(
            dialect,
            indexes if since_2_4 else dict.fromkeys(_ORDERED, "STL_SORT") | {"VARCHAR": "Trie"},
            refines_autoindex=release >= (2, 6, 10),
            nullable_fields=since_2_5,
            removes_properties=since_2_5,
            mmap=since_2_4,
            grants_follow_renames=release >= (2, 6, 12),
            renames_safely=release != (2, 5, 14),  # milvus-io/milvus#43407
        )
        if not is_hosted:
            return server
        return replace(
            server,
            scalar_indexes=dict.fromkeys(server.scalar_indexes, "AUTOINDEX"),
            most_queries=10,
            most_hits=1024,
            exact=False,
            hosted=True,
            refines_autoindex=False,
            grants_follow_renames=release >= (2, 6),
        )
