"""What a collection has beside its geometry: fields, their indexes, and its place in Milvus."""

import json
from collections.abc import Iterable
from datetime import timedelta
from typing import Any, Self

from manifold_milvus.arrays import FrozenModel
from manifold_milvus.engine import Capabilities
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.schema import Description, Field, IndexInfo, settable
from manifold_milvus.search.ids import RESERVED_PREFIX
from manifold_milvus.search.projection import as_names
from manifold_milvus.search.request import whole_number
from manifold_milvus.store.fields import Scalar, TimeType, declare

TTL_PROPERTY = "collection.ttl.seconds"
MMAP_PROPERTY = "mmap.enabled"
REPLICAS_PROPERTY = "collection.replica.number"
OUR_PROPERTIES = "manifold_milvus."
TIMES_PROPERTY = "manifold_milvus.times"
_MOST_FIELDS = 64


class Blueprint(FrozenModel):
    """Exports hold it as JSON. ``indexes`` of None stands for the engine's usual ones."""

    fields: tuple[Field, ...] = ()
    times: dict[str, TimeType] = {}  # noqa: RUF012
    indexes: tuple[IndexInfo, ...] | None = None
    properties: dict[str, str] = {}  # noqa: RUF012
    shards: int = 1
    key_partitions: int = 1
    consistency: str = "Session"

    @classmethod
    def declared(
        cls,
        fields: Any = None,
        partition_key: str | None = None,
        ttl: float | timedelta | None = None,
        num_shards: int | None = None,
        replica_number: int | None = None,
        mmap: bool = False,
        over: Self | None = None,
    ) -> Self:
        """From the arguments of ``create_collection``. What they leave out is as in ``over``."""
        if not isinstance(mmap, bool):
            raise InvalidInputError(f"mmap is True or False, not {mmap!r:.60}")
        over = over or cls()
        scalars = over.scalars | {scalar.field.name: scalar for scalar in declare(fields)}
        key = _partition_key(scalars, over, partition_key)
        properties = over.properties | ({MMAP_PROPERTY: "true"} if mmap else {})
        if ttl is not None:
            properties[TTL_PROPERTY] = str(_whole_seconds(ttl))
        if replica_number is not None and whole_number("replica_number", replica_number) > 1:
            properties[REPLICAS_PROPERTY] = str(replica_number)
        return over.replaced(
            fields=[own.field.replaced(partition_key=name == key) for name, own in scalars.items()],
            times={name: scalar.time for name, scalar in scalars.items() if scalar.time},
            properties=properties,
            shards=over.shards if num_shards is None else whole_number("num_shards", num_shards),
        )

    @classmethod
    def of(cls, found: Description, indexes: Iterable[IndexInfo] = ()) -> Self:
        """Of a collection as it is, with whatever an administrator has added."""
        vectors = {field.name for field in found.fields if field.is_vector}
        return cls(
            fields=tuple(filter(_is_users, found.fields)),
            times=json.loads(found.properties.get(TIMES_PROPERTY) or "{}"),
            indexes=tuple(index for index in indexes if index.field not in vectors),
            properties={
                key: value
                for key, value in settable(found.properties).items()
                if not key.startswith(OUR_PROPERTIES)
            },
            shards=found.shards,
            key_partitions=found.partition_count if found.partition_key else 1,
            consistency=found.consistency,
        )

    @property
    def scalars(self) -> dict[str, Scalar]:
        return {field.name: Scalar(field, self.times.get(field.name)) for field in self.fields}

    def moved(self, capabilities: Capabilities) -> Self:
        """For a copy that may be on another engine, with those tunings which that one has."""
        is_offered = {MMAP_PROPERTY: capabilities.mmap, REPLICAS_PROPERTY: capabilities.distributed}
        return self.replaced(
            indexes=None,
            shards=self.shards if capabilities.distributed else 1,
            properties={k: v for k, v in self.properties.items() if is_offered.get(k, True)},
        )

    def scalar_indexes(self, capabilities: Capabilities) -> list[IndexInfo]:
        if self.indexes is not None:
            return list(self.indexes)
        kinds = ((field.name, capabilities.scalar_indexes.get(field.type)) for field in self.fields)
        return [IndexInfo(field=name, type=kind, name=name) for name, kind in kinds if kind]

    def require(self, capabilities: Capabilities, own_fields: int) -> None:
        """Refuse by name what the engine would ignore, or refuse obscurely."""
        lacking = {
            "mmap": MMAP_PROPERTY in self.properties and not capabilities.mmap,
            "num_shards": self.shards > 1 and not capabilities.distributed,
            "replica_number": REPLICAS_PROPERTY in self.properties and not capabilities.distributed,
        }
        for option, is_lacking in lacking.items():
            if is_lacking:
                raise InvalidInputError(f"{capabilities.name} cannot honour {option}; leave it out")
        for field in self.fields:
            if (field.nullable or field.default is not None) and not capabilities.nullable_fields:
                raise InvalidInputError(
                    f"{capabilities.name} has no optional fields, and {field.name!r} is one; "
                    "require a value, or leave the key undeclared"
                )
            if field.name in capabilities.reserved_keys:
                raise InvalidInputError(f"{capabilities.name} reserves the name {field.name!r}")
        if len(self.fields) + own_fields >= _MOST_FIELDS:
            raise InvalidInputError(
                f"there is room for {_MOST_FIELDS - own_fields - 1} declared fields beside this "
                f"manifold's points, not {len(self.fields)}; leave some keys undeclared"
            )


def _partition_key(scalars: dict[str, Scalar], over: Blueprint, named: str | None) -> str | None:
    fields = [*over.fields, *(scalar.field for scalar in scalars.values())]
    keys = {field.name for field in fields if field.partition_key}
    keys.update(as_names("partition_key", named))
    if not keys:
        return None
    key = min(keys)
    scalar = scalars.get(key)
    is_fit = scalar and scalar.field.type in ("INT64", "VARCHAR") and not scalar.time
    if not scalar or not is_fit or scalar.field.nullable or len(keys) > 1:
        raise InvalidInputError(
            f"partition_key={key!r} must name one field that is declared as int or str, "
            f"as in fields={{{key!r}: str}}"
        )
    return key


def _whole_seconds(ttl: float | timedelta) -> int:
    seconds = ttl.total_seconds() if isinstance(ttl, timedelta) else ttl
    is_whole = isinstance(seconds, float) and seconds.is_integer()
    return whole_number("ttl", int(seconds) if is_whole else seconds)


def _is_users(field: Field) -> bool:
    return not (field.primary or field.is_vector or field.name.startswith(RESERVED_PREFIX))
