"""The keyword arguments of an import."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from manifold_milvus.store.blueprint import Blueprint


@dataclass(frozen=True)
class Settings:
    """The keyword arguments of an import. Those before ``partition`` shape a new collection.

    ``upsert`` replaces stored rows that differ from the file's; without it they stop the import.
    ``append`` stores a changed file without ids as new rows, beside its earlier ones.
    ``on_plan`` is called with the plan before anything is written, and ``dry_run`` stops there.
    """

    id_type: type[int] | type[str] | str | None = None
    index_type: str | None = None
    index_params: Mapping[str, Any] | None = None
    vector: str = "auto"
    fields: Mapping[str, Any] | Sequence[Any] | None = None
    partition_key: str | None = None
    ttl: float | timedelta | None = None
    num_shards: int | None = None
    replica_number: int | None = None
    mmap: bool = False
    partition: str | None = None
    skip_invalid: bool = False
    upsert: bool = False
    append: bool = False
    dry_run: bool = False
    on_plan: Callable[[dict[str, str]], object] | None = None

    def blueprint(self, over: Blueprint | None) -> Blueprint:
        """What is declared here, on top of what the source has."""
        return Blueprint.declared(
            self.fields,
            self.partition_key,
            self.ttl,
            self.num_shards,
            self.replica_number,
            self.mmap,
            over,
        )
