"""The description of a collection that is stored inside it. See docs/format.md."""

import hashlib
import json
import secrets
from typing import Annotated, Literal, Self

from pydantic import Field, ValidationError

from manifold_milvus.adapters import Adapter
from manifold_milvus.adapters.fitting import BuiltinAdapter
from manifold_milvus.adapters.hashing import Hashes, HashParams
from manifold_milvus.arrays import FrozenModel
from manifold_milvus.errors import SpecError
from manifold_milvus.records.ids import IdType
from manifold_milvus.store.connection import Connection
from manifold_milvus.store.indexes import Index

FORMAT_VERSION = 1


class Spec(FrozenModel):
    """Everything that another process needs to read and write a collection. It never changes."""

    format: int = FORMAT_VERSION
    # Two collections never share a checksum, even when they are built from the same sample.
    nonce: str = Field(default_factory=lambda: secrets.token_hex(8))
    adapter: Annotated[BuiltinAdapter, Field(discriminator="kind")]
    vector_costs: dict[str, float]
    id_type: IdType
    index: Index
    metric: Literal["L2", "IP"]
    hashes: Hashes | None

    @classmethod
    def plan(
        cls,
        fitted: tuple[BuiltinAdapter, dict[str, float]],
        id_type: IdType,
        index: Index,
        connection: Connection,
    ) -> Self:
        adapter, costs = fitted
        return cls(
            adapter=adapter,
            vector_costs=costs,
            id_type=id_type,
            index=index,
            # Lite's exact L2 search allocates queries × rows × dim floats; inner products do not.
            metric="IP" if connection.is_lite and index.milvus_type == "FLAT" else "L2",
            hashes=_draw_hashes(index, adapter),
        )

    def moved(self, index: Index, connection: Connection) -> Self:
        """The same adapter for another collection, index or engine."""
        moved = self.plan((self.adapter, self.vector_costs), self.id_type, index, connection)
        return moved.model_copy(update={"hashes": self.hashes}) if index == self.index else moved

    @classmethod
    def parse(cls, text: str, collection: str) -> Self:
        version = json.loads(text).get("format")
        if version != FORMAT_VERSION:
            raise SpecError(
                f"{collection!r} is stored in format {version}, and this release reads format "
                f"{FORMAT_VERSION}; upgrade manifold-milvus"
            )
        try:
            return cls.model_validate_json(text)
        except ValidationError as error:
            first = error.errors()[0]
            raise SpecError(
                f"the spec of {collection!r} does not fit this code at "
                f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
            ) from error

    def text(self) -> str:
        return json.dumps(self.model_dump(mode="json"), separators=(",", ":"))


def checksum(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _draw_hashes(index: Index, adapter: Adapter) -> Hashes | None:
    if index.type != "LSH":
        return None
    return Hashes.draw(HashParams(**index.params), adapter.dim, adapter.unit)
