"""A collection that someone else made and writes, searched where it is.

Reading it needs nothing of ours. Once it is attached, it has a property that names its field and
manifold, and it may have the hidden collection of a spectral build.
"""

import json
import secrets
from collections.abc import Sequence
from functools import cache
from math import prod
from typing import Any, Self

import numpy as np
from pydantic import Field as Default

from manifold_milvus.adapters.own_vector import OwnVectorAdapter
from manifold_milvus.arrays import Array, FrozenModel, Id, norms
from manifold_milvus.engine import Engine, Scope
from manifold_milvus.errors import CollectionError, InvalidInputError, SpecError, StoreError
from manifold_milvus.filters.tree import EVERYTHING, Filter
from manifold_milvus.manifolds import Euclidean, Manifold, Sphere
from manifold_milvus.manifolds.choice import ManifoldChoice, as_choice
from manifold_milvus.schema import ALL_FIELDS, METADATA, Columns, Description, IndexInfo, take
from manifold_milvus.search.ids import ID, LARGEST_ID, RESERVED_PREFIX, as_id_type
from manifold_milvus.search.projection import Projection, Record
from manifold_milvus.store import creation
from manifold_milvus.store.collection import Collection
from manifold_milvus.store.fields import Scalar
from manifold_milvus.store.indexes import Index
from manifold_milvus.store.layout import STAMP, Fields, Layout
from manifold_milvus.store.names import ATTACHED_PROPERTY
from manifold_milvus.store.spec import Spec, checksum
from manifold_milvus.store.versions import UNKNOWN

VERSION = 1
# The relative rounding of each type of vector that can be attached.
_ROUNDING = {"FLOAT_VECTOR": 0.0, "FLOAT16_VECTOR": 2.0**-11, "BFLOAT16_VECTOR": 2.0**-8}
_UNQUANTISED = ("FLAT", "HNSW", "IVF_FLAT")
_UNIT_SAMPLE, _UNIT_TOLERANCE = 1000, 0.01
# The column of a field that is called id and is not the key.
_OTHER_ID = f"{RESERVED_PREFIX}{ID}"


class Attachment(FrozenModel):
    version: int = VERSION
    nonce: str = Default(default_factory=lambda: secrets.token_hex(8))
    vector_field: str
    manifold: dict[str, Any]
    # Whether a sample of the vectors had unit length, so that L2 and IP rank them by angle.
    unit_length: bool = False

    @classmethod
    def on(cls, found: Description) -> Self | None:
        if not (text := found.properties.get(ATTACHED_PROPERTY)):
            return None
        if json.loads(text)["version"] > VERSION:
            raise SpecError(
                f"{found.name!r} was attached by a newer release; upgrade manifold-milvus"
            )
        return cls.model_validate_json(text)

    @classmethod
    def plan(
        cls,
        engine: Engine,
        found: Description,
        field: str | None,
        manifold: Manifold | ManifoldChoice | str | None = None,
    ) -> Self:
        dense = [own.name for own in found.fields if own.type in _ROUNDING]
        if not dense or found.name.startswith(RESERVED_PREFIX):
            raise SpecError(f"{found.name!r} has no dense vectors of a user's to search")
        chosen = field or (dense[0] if len(dense) == 1 else "")
        if chosen not in dense:
            raise InvalidInputError(
                f"{found.name!r} has the dense vector fields {dense}; choose one with "
                "attach(vector_field=)"
            )
        if found.by_name[chosen].nullable:
            raise InvalidInputError(f"{chosen!r} may be null, and every row must have its vector")
        dim, metric = found.by_name[chosen].dim, vector_index(engine, found, chosen).metric
        manifold = manifold or ("euclidean" if metric == "L2" else "sphere")
        if not isinstance(manifold, Manifold):
            manifold = as_choice(manifold).sized((dim,))
        if prod(manifold.point_shape) != dim or manifold.dtype is np.complex128:
            raise InvalidInputError(
                f"{chosen!r} holds {dim} numbers a row, which is no point of {manifold!r}"
            )
        needs_units = type(manifold) is Sphere and metric != "COSINE"
        unit_length = needs_units and _have_unit_length(engine, found, chosen)
        return cls(vector_field=chosen, manifold=manifold.to_spec(), unit_length=unit_length)

    def is_same_as(self, other: Self) -> bool:
        """Lengths matter only on the sphere."""
        is_same = (self.vector_field, self.manifold) == (other.vector_field, other.manifold)
        return is_same and (
            self.unit_length == other.unit_length or self.manifold["kind"] != "sphere"
        )


def vector_index(engine: Engine, found: Description, field: str) -> IndexInfo:
    indexes = engine.indexes(found.name, field)
    if not indexes or indexes[0].metric not in ("L2", "IP", "COSINE"):
        raise CollectionError(
            f"{found.name!r} has no index by L2, IP or COSINE on {field!r}; "
            "create one with MilvusClient"
        )
    return indexes[0]


def _have_unit_length(engine: Engine, found: Description, field: str) -> bool:
    vectors = engine.load_and_scan(Scope(found), [field], _UNIT_SAMPLE)[field]
    return bool(len(vectors) and np.abs(norms(vectors.astype(float)) - 1).max() <= _UNIT_TOLERANCE)


class AttachedLayout(Layout):
    """A row's point is its vector."""

    def __init__(
        self, engine: Engine, found: Description, attachment: Attachment, index: IndexInfo
    ) -> None:
        manifold = Manifold.from_spec(attachment.manifold)
        text = found.properties.get(ATTACHED_PROPERTY) or attachment.model_dump_json()
        is_proved = type(manifold) is {"L2": Euclidean, "COSINE": Sphere}.get(index.metric or "")
        adapter = OwnVectorAdapter(
            manifold=manifold,
            is_bounded=is_proved or (type(manifold) is Sphere and attachment.unit_length),
            is_proved=is_proved,
            # A hosted service puts an index of its own under any name.
            is_unquantised=index.type in _UNQUANTISED and not engine.capabilities.hosted,
            precision=_ROUNDING[found.by_name[attachment.vector_field].type],
        )
        spec = Spec(
            nonce=attachment.nonce,
            adapter=adapter,
            vector_costs={},
            id_type=as_id_type(found.key.type),
            index=Index(type=index.type, params=index.params),
            metric="L2" if index.metric == "L2" else "IP",
            hashes=None,
        )
        scalars = {own.name: Scalar(own) for own in found.fields if not own.is_vector}
        fields = Fields(checksum(text), spec.id_type, 0, has_stamps=False)
        super().__init__(spec, text, fields, scalars)
        self._key, self._vector_field, self._dynamic = found.key.name, index.field, found.dynamic
        self.point_names, self.point_bytes = [index.field], 4 * adapter.dim + 64
        self._typed = scalars

    def names(self, projection: Projection) -> list[str]:
        if projection.keys is None:
            return [ALL_FIELDS, self._vector_field]
        declared = {*self.scalars, self._vector_field}
        held = {key if key in declared else METADATA for key in projection.keys}
        if projection.point:
            held.add(self._vector_field)
        if not self._dynamic:
            held.discard(METADATA)
        return sorted(held - {self._key})

    def keyed(self, columns: Columns) -> Columns:
        ids = columns[self._key]
        keyed = columns | {ID: ids, STAMP: np.full(len(ids), UNKNOWN)}
        if self._key != ID and ID in columns:
            keyed[_OTHER_ID] = columns[ID]
        return keyed

    def stamps(self, columns: Columns) -> Array:
        """A random linear hash of a vector's bits, which is ten times as quick as its digest."""
        if (vectors := columns.get(self._vector_field)) is None:
            return columns[STAMP]
        return np.asarray(np.einsum("ij,j->i", vectors.view(np.uint32), _weights(vectors.shape[1])))

    def query_vectors(self, vectors: Array) -> Array:
        return vectors

    def costs(self, queries: Array, scores: Array) -> Array:
        return scores if self.spec.metric == "L2" else np.asarray(2 - 2 * scores)

    def _declared_values(
        self, columns: Columns, projection: Projection | None
    ) -> dict[str, list[Any]]:
        names = list(self.scalars)
        if projection and projection.keys and self._vector_field in projection.keys:
            names.append(self._vector_field)
        held = {name: _OTHER_ID if name == ID else name for name in names}
        return {name: columns[own].tolist() for name, own in held.items() if own in columns}

    def record(self, id_: Id, entity: Record, projection: Projection) -> Record:
        """Where the owner's own ``id`` is asked for by name, the key goes under its name."""
        if ID in entity and projection.keys and ID in projection.keys:
            return {self._key: id_} | entity
        return super().record(id_, entity, projection)

    def packed_points(self, columns: Columns) -> Array:
        return self.manifold.pack(self.points(columns))

    def points(self, columns: Columns) -> Array:
        return columns[self._vector_field].astype(float).reshape(-1, *self.manifold.point_shape)

    def usable(self, columns: Columns) -> Columns:
        """Its owner may store vectors that are no points, such as zeros under COSINE."""
        bad = self.manifold.problems(self.points(columns)) if self._vector_field in columns else {}
        if any(columns[ID][row] == LARGEST_ID for row in bad):
            raise StoreError(
                f"Milvus returns no vector for the id {LARGEST_ID}; give that row another id"
            )
        return take(columns, np.delete(np.arange(len(columns[ID])), list(bad))) if bad else columns


@cache
def _weights(count: int) -> Array:
    return np.random.default_rng(0).integers(2**63, size=count) | 1


class AttachedCollection(Collection):
    is_attached = True

    def __post_init__(self) -> None:
        super().__post_init__()
        adapter = self.adapter
        assert isinstance(adapter, OwnVectorAdapter)
        # Without a bound, a search reads every row.
        self.is_exact = (self.is_exact and adapter.is_proved) or not adapter.is_bounded
        is_by_product = self.vector_index.metric == "IP"
        self.ranks_by_inner_product = is_by_product and isinstance(self.manifold, Sphere)
        self.has_own_ranking = self.ranks_by_inner_product or not self.is_exact
        # Partitions that the owner has released are left out, and alone.
        self._read_partitions = ()

    def require_own(self) -> None:
        creation.require_fields(self.description)

    def scope(self, filter: Filter = EVERYTHING, partitions: Sequence[str] = ()) -> Scope:
        if partitions:
            self.require_partitions(partitions)
        named = () if self.description.partition_key else tuple(partitions)
        return Scope(self.description, filter, named)

    def continues(self, former: Collection) -> bool:
        return (self.checksum, self.description.id) == (former.checksum, former.description.id)
