"""One build of spectral ranking. It never changes, so it can be saved, mapped and shared.

Diffusion gives x = (1 − α)(I − α𝒲)⁻¹y. With 𝒲 ≈ UΛUᵀ, h(λ) = (1 − α)/(1 − αλ) and φ = U·h(Λ)^½,
the paper ranks by φ·φᵀy. A low rank blurs the nearest hits, so the first two hops can be exact
while the eigenvectors carry the rest:

    x = (1 − α)(I + α𝒲 + α²𝒲²)y + φ(αΛ)³φᵀy
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import repeat
from typing import Any, Literal, Protocol

import numpy as np
from pydantic import Field
from scipy import sparse

from manifold_milvus.arrays import Array, FrozenModel, PackedArray, ranges, sorted_positions
from manifold_milvus.schema import objects
from manifold_milvus.spectral.pooling import Pooling

VERSION = 3
MOST_RANK = 4096

# One entry a row, in order of id: its node, what told its point and its version apart at the
# build, and its item's number and pooling weight. Then one entry a node, and 𝒲 in CSR form. A
# tenant's nodes lie between two of ``starts``, and it has a row of ``eigenvalues``.
ARRAYS = (
    *("ids", "node_of_row", "digests", "stamps", "item_of_row", "item_weights", "items"),
    *("indptr", "links", "link_weights", "starts", "eigenvalues", "vectors"),
)


class BuildOptions(FrozenModel):
    """The arguments of ``build_spectral``. None leaves the choice to the build."""

    rank: int | None = Field(default=None, ge=1, le=MOST_RANK)
    alpha: float | None = Field(default=None, gt=0, le=0.9999)
    neighbours: int | None = Field(default=None, ge=1, le=64)
    query_neighbours: int | None = Field(default=None, ge=1, le=64)
    backbone: bool = True
    nearest_weight: float = Field(default=4.0, ge=0, le=1e6)
    candidates: int | None = Field(default=None, ge=1, le=16_383)
    label: str | None = None
    partition_by: str | None = None
    group_by: str | None = None
    pooling: Pooling = "gmp"
    # HNSW is not offered: it misses many inner products when norms vary as widely as these do.
    index_type: Literal["FLAT", "IVF_FLAT"] | None = None

    @property
    def keys(self) -> tuple[str, ...]:
        """The metadata that a build reads."""
        return tuple(dict.fromkeys(filter(None, (self.label, *self.item_keys))))

    @property
    def item_keys(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.partition_by, self.group_by)))

    def items_of(self, columns: list[list[Any]]) -> list[Any]:
        """From the values of ``item_keys``, each row's item: a name, (tenant, name), or None."""
        parts = [[own if type(own) in (int, str) else None for own in values] for values in columns]
        if not self.partition_by:
            return parts[0]
        return [None if None in pair else pair for pair in zip(*parts, strict=True)]


class Quality(FrozenModel):
    """In percent, with mAP taken over the first ``depth`` hits."""

    mean_average_precision: float
    precision_at_1: float
    precision_at_10: float
    depth: int


class Settings(FrozenModel):
    """What a build was asked for, what it chose, and what it found."""

    version: int = VERSION
    options: BuildOptions
    rank: int
    alpha: float
    neighbours: int
    query_neighbours: int
    tolerance: float
    rows: int
    nodes: int
    graphs: int = 1
    components: int
    # Those of the largest graph.
    eigenvalues: PackedArray
    # Of plain and of spectral search, on rows that were held out.
    held_out: tuple[Quality, Quality] | None = None
    # What a user's judged queries chose, and the ``Relevance`` of that choice.
    tuned: dict[str, Any] = Field(default_factory=dict)
    relevance: dict[str, Any] | None = None


class RemoteVectors(Protocol):
    """The rows of φ, when they are too many to hold."""

    def at(self, nodes: Array) -> Array: ...

    def top(self, vectors: Array, count: int, start: int, stop: int) -> Array:
        """For each vector, the nodes of that range with the largest dot products, or −1."""


@dataclass(frozen=True)
class SpectralIndex:
    """``array`` gives any of ``ARRAYS`` by name, so that a stored one is read when it is needed."""

    settings: Settings
    array: Callable[[str], Array]
    remote: RemoteVectors | None = None

    @cached_property
    def ids(self) -> Array:
        ids = self.array("ids")
        return unpack_values(ids) if ids.dtype == np.uint8 else ids

    @cached_property
    def items(self) -> list[Any]:
        values = unpack_values(self.array("items"))
        return [tuple(item) if isinstance(item, list) else item for item in values]

    @cached_property
    def adjacency(self) -> sparse.csr_array:
        structure = self.array("link_weights"), self.array("links"), self.array("indptr")
        return sparse.csr_array(structure, (self.settings.nodes,) * 2)

    @cached_property
    def item_numbers(self) -> dict[Any, int]:
        return {item: number for number, item in enumerate(self.items)}

    def rows_of(self, ids: Array) -> Array:
        """Each id's row number, or −1."""
        if self.ids.dtype != object:
            return sorted_positions(self.ids, ids)
        return np.fromiter(map(self._row_of.get, ids.tolist(), repeat(-1)), int, len(ids))

    def rows_on(self, nodes: Array) -> tuple[Array, Array]:
        """For a table of nodes, pairs of a line of it and a row on one of that line's nodes."""
        order, starts = self._rows_by_node
        lines, nodes = np.nonzero(nodes >= 0)[0], nodes[nodes >= 0]
        counts = starts[nodes + 1] - starts[nodes]
        return np.repeat(lines, counts), order[ranges(starts[nodes], counts)]

    @cached_property
    def _row_of(self) -> dict[Any, int]:
        return {id_: row for row, id_ in enumerate(self.ids.tolist())}

    @cached_property
    def _rows_by_node(self) -> tuple[Array, Array]:
        """Row numbers in order of node, and where each node's start."""
        nodes = self.array("node_of_row")
        order = np.argsort(nodes, kind="stable")
        return order, nodes[order].searchsorted(np.arange(self.settings.nodes + 1))


def transfer(alpha: float, eigenvalues: Array) -> Array:
    """The low-pass filter h."""
    return np.asarray((1 - alpha) / (1 - alpha * eigenvalues))


def pack_values(values: Sequence[Any]) -> Array:
    """Texts and integers as bytes, which can be saved and mapped like any array."""
    return np.frombuffer(json.dumps(list(values)).encode(), np.uint8)


def unpack_values(packed: Array) -> Array:
    return objects(json.loads(packed.tobytes()))
