"""The description of a collection that is stored inside it. See docs/format.md."""

import hashlib
import json
import secrets
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationError

from manifold_milvus.adapters import Adapter
from manifold_milvus.adapters.fitting import (
    BuiltinAdapter,
    drawn_sample,
    fit_adapter,
    usable_vectors,
)
from manifold_milvus.adapters.hashing import Hashes, HashParams
from manifold_milvus.adapters.own_vector import OwnVectorAdapter
from manifold_milvus.arrays import FrozenModel
from manifold_milvus.engine import Capabilities
from manifold_milvus.errors import SpecError
from manifold_milvus.search.calibration import calibrated
from manifold_milvus.search.ids import IdType
from manifold_milvus.store.indexes import Index

FORMAT_VERSION = 2


class Spec(FrozenModel):
    """Everything that another process needs to read and write a collection. It never changes."""

    format: int = FORMAT_VERSION
    # Two collections never share a checksum, even when they are built from the same sample.
    nonce: str = Field(default_factory=lambda: secrets.token_hex(8))
    adapter: Annotated[BuiltinAdapter | OwnVectorAdapter, Field(discriminator="kind")]
    vector_costs: dict[str, float]
    id_type: IdType
    index: Index
    metric: Literal["L2", "IP"]
    hashes: Hashes | None
    # The vector that was asked for, which a reindex keeps.
    vector: str = "auto"

    @classmethod
    def plan(
        cls,
        fitted: tuple[BuiltinAdapter | OwnVectorAdapter, dict[str, float]],
        id_type: IdType,
        index: Index,
        capabilities: Capabilities,
        vector: str = "auto",
        sample: Any = None,
    ) -> Self:
        adapter, costs = fitted
        if index.use == "approximate" and sample is not None:
            adapter = calibrated(adapter, drawn_sample(adapter.manifold, sample)[1])
        is_l2_scan = index.milvus_type == "FLAT" and adapter.metric == "L2"
        return cls(
            adapter=adapter,
            vector_costs=costs,
            id_type=id_type,
            index=index,
            metric=capabilities.flat_metric if is_l2_scan else adapter.metric,
            hashes=_draw_hashes(index, adapter),
            vector=vector,
        )

    def moved(self, index: Index, capabilities: Capabilities, sample: Any = None) -> Self:
        """For another collection, index or engine, with the same adapter if that suits it."""
        fitted, vector = (self.adapter, self.vector_costs), self.named_vector
        manifold = self.adapter.manifold
        usable = usable_vectors(manifold, index.use)
        if usable != usable_vectors(manifold, self.index.use) and vector not in usable:
            vector = "auto"
            fitted = fit_adapter(manifold, sample, vector, index.use)
        moved = self.plan(fitted, self.id_type, index, capabilities, vector, sample)
        return moved.model_copy(update={"hashes": self.hashes}) if index == self.index else moved

    @property
    def named_vector(self) -> str:
        """Format 1 lacks it, but only a name put another vector in the log map's place untried."""
        had_choice = self.format == 1 and "log" in self.adapter.manifold.vector_names()
        is_named = had_choice and self.adapter.name != "log" and not self.vector_costs
        return self.adapter.name if is_named else self.vector

    @classmethod
    def parse(cls, text: str, collection: str) -> Self:
        version = json.loads(text).get("format")
        if version not in range(1, FORMAT_VERSION + 1):
            raise SpecError(
                f"{collection!r} is stored in format {version}, and this release reads formats up "
                f"to {FORMAT_VERSION}; upgrade manifold-milvus"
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
