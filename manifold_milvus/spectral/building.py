"""What a call of ``build_spectral`` builds, given the build that was there before."""

from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

from manifold_milvus.adapters import Adapter
from manifold_milvus.arrays import Array
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.search.batch import Batch
from manifold_milvus.spectral import tuning
from manifold_milvus.spectral.builder import USUAL_ALPHA, Builder
from manifold_milvus.spectral.index import BuildOptions, Settings, SpectralIndex
from manifold_milvus.spectral.judgements import Judgements


@dataclass(frozen=True)
class BuildRequest:
    """``given`` has the options that the call names. One that is None goes back to its default."""

    given: dict[str, Any]
    data: Any = None
    relevant: Any = None
    if_stale: float | None = None

    def __post_init__(self) -> None:
        share = self.if_stale
        if share is not None and not (isinstance(share, Real) and 0 <= share <= 1):
            raise InvalidInputError(f"if_stale is a share from 0 to 1, not {share!r}")
        if self.has_queries and self.given.get("label"):
            raise InvalidInputError("tune either on a label or on queries, not on both")

    @property
    def has_queries(self) -> bool:
        return self.data is not None or self.relevant is not None

    def for_tenants(self, partition_key: str | None, former: Settings | None) -> "BuildRequest":
        """A first build keeps a collection's tenants apart, unless it is told otherwise."""
        return self if former else replace(self, given={"partition_by": partition_key} | self.given)

    def options(self, former: Settings | None) -> BuildOptions:
        chosen = (former.options.model_dump() if former else {}) | self.given
        if self.has_queries:
            chosen["label"] = None
        known = BuildOptions.model_fields
        return BuildOptions(
            **{key: value for key, value in chosen.items() if value is not None or key not in known}
        )

    def may_keep(self, former: Settings) -> bool:
        """Whether the former build will do, should it be fresh enough."""
        is_tuned_as_asked = not self.has_queries or former.relevance is not None
        is_as_asked = is_tuned_as_asked and self.options(former) == former.options
        return self.if_stale is not None and is_as_asked

    def is_fresh(self, staleness: float) -> bool:
        return not staleness or staleness < (self.if_stale or 0)

    def build(
        self,
        adapter: Adapter,
        rows: Batch,
        stamps: Array,
        former: Settings | None,
        by_inner_product: bool = False,
    ) -> SpectralIndex:
        options = self.options(former)
        builder = Builder(adapter, rows, stamps, options)
        tuned: dict[str, Any] = {}
        findings: dict[str, Any] = {}
        if self.has_queries:
            judgements = Judgements.of(adapter.manifold, self.data, self.relevant)
            tuned, findings = tuning.on_queries(builder, judgements, by_inner_product)
            findings["tuned"] = tuned
        elif options.label:
            tuned, findings = tuning.on_labels(builder, options.label, by_inner_product)
        elif former:  # the queries that chose these are not stored, so their choice is kept
            tuned = {key: value for key, value in former.tuned.items() if key not in self.given}
            findings["tuned"] = tuned

        neighbours = tuned.get("neighbours", builder.usual_neighbours)
        neighbours = min(neighbours, options.candidates or neighbours)
        spectra = builder.spectra(
            builder.nodes(neighbours), neighbours, tuned.get("rank", options.rank)
        )
        index = builder.index(
            spectra, tuned.get("alpha", options.alpha or USUAL_ALPHA), in_place=True
        )
        return replace(index, settings=index.settings.replaced(**findings))
