"""The rankings that ``rerank=`` names."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import get_args

import numpy as np

from manifold_milvus.arrays import BLOCK_NUMBERS, Array
from manifold_milvus.errors import CollectionError, InvalidInputError
from manifold_milvus.search.neighbours import Neighbours
from manifold_milvus.search.pipeline import GEODESIC, Ranking
from manifold_milvus.search.queries import Queries
from manifold_milvus.search.request import UNLIMITED, RankingName, Wanted
from manifold_milvus.search.source import RowSource
from manifold_milvus.spectral import local
from manifold_milvus.spectral.built import BuiltRanking
from manifold_milvus.spectral.diffusion import diffuse
from manifold_milvus.spectral.graph import closeness
from manifold_milvus.spectral.index import SpectralIndex
from manifold_milvus.spectral.ranking import Lists
from manifold_milvus.spectral.reranking import GIVEN_ROWS, SpectralRanking
from manifold_milvus.spectral.scores import (
    FilteredScores,
    LowPass,
    Scores,
    TableScores,
    observations,
)

_NAMES = get_args(RankingName)
_SEEDS = 30
_USUAL_NEAREST_WEIGHT = 4
# A build serves a query while it knows this share of the seeds.
_KNOWN_SHARE = 0.8
# So many rows are in the shortlists of one batch.
_ROWS_A_BATCH = 2**14


class Local(SpectralRanking):
    """Over the graph of the first ``n_seeds`` rows. Later ones keep their order."""

    def __init__(self, n_seeds: int) -> None:
        self.n_seeds = n_seeds

    @classmethod
    def for_search(cls, wanted: Wanted) -> "Local":
        if (length := wanted.candidates or local.SHORTLIST) > local.LONGEST_SHORTLIST:
            raise InvalidInputError(
                f"the graph of a shortlist takes at most {local.LONGEST_SHORTLIST} candidates, not "
                f"{length}; for deeper lists, leave candidates out, or call build_spectral"
            )
        return cls(length)

    def most_queries(self, wanted: Wanted) -> int:
        return _ROWS_A_BATCH // self.n_seeds

    def best(self, queries: Queries, wanted: Wanted, depth: int | None = None) -> Neighbours:
        queries.rows.expect_points()
        return super().best(queries, wanted, depth)

    def lists(self, rows: RowSource, found: Neighbours) -> Lists:
        nodes = np.where(found.ranks < self.n_seeds, found.ranks, -1)
        distances = found.table(found.distances, np.inf)
        return Lists(found.table(found.ids), found.table(nodes), distances, found.n_geodesics)

    def diffused(self, rows: RowSource, seeds: Lists) -> Scores:
        return TableScores(local.diffused(rows, seeds.slots, self.seed_weights(seeds)))


class Spectral(SpectralRanking, BuiltRanking):
    """Over a build's graph. A query whose seeds it hardly knows takes its shortlist's instead."""

    decay = 1.75

    def __init__(self, index: SpectralIndex) -> None:
        super().__init__(index)
        self.strength = index.settings.options.nearest_weight / _USUAL_NEAREST_WEIGHT
        self.n_seeds = min(_SEEDS, index.settings.options.candidates or _SEEDS)

    def diffused(self, rows: RowSource, seeds: Lists) -> Scores:
        weights = np.broadcast_to(self.seed_weights(seeds), seeds.nodes.shape)
        return FilteredScores(self.index, self._low_pass, seeds.nodes, weights)

    def best_of(self, lists: Lists, queries: Queries, wanted: Wanted, depth: int) -> Neighbours:
        by_build = partial(super().best_of, wanted=wanted, depth=depth)
        length = wanted.candidates or self.index.settings.options.candidates or local.SHORTLIST
        shortlist = Local(min(length, local.LONGEST_SHORTLIST))
        return self._by_either_graph(
            lists,
            lambda some: by_build(lists.take(some), queries.take(some)),
            lambda some: shortlist.best(queries.take(some), wanted),
        )

    def reorder(
        self, given: Neighbours, rows: RowSource, points: Array | None, wanted: Wanted
    ) -> Neighbours:
        lists = self.lists(rows, given)
        return self._by_either_graph(
            lists,
            lambda some: self.reordered(lists.take(some), rows, wanted),
            lambda some: Local(GIVEN_ROWS).reorder(given.take(some), rows, None, wanted),
        )

    def _by_either_graph(
        self,
        lists: Lists,
        by_build: Callable[[Array], Neighbours],
        by_shortlist: Callable[[Array], Neighbours],
    ) -> Neighbours:
        seeds = lists.first(self.n_seeds)
        is_known = (seeds.nodes >= 0).sum(axis=1) >= _KNOWN_SHARE * (seeds.slots >= 0).sum(axis=1)
        parts = (np.flatnonzero(is_known), by_build), (np.flatnonzero(~is_known), by_shortlist)
        return Neighbours.in_order([(some, rank(some)) for some, rank in parts if len(some)])

    @cached_property
    def _low_pass(self) -> LowPass:
        """The short range helps the first hits, and the build's own α those further down."""
        alpha = self.index.settings.alpha
        # Diffusion over 𝒲 favours hubs, whose rows of it have the largest sums.
        sums = self.index.adjacency.sum(axis=1)
        low_pass = LowPass.with_hops(self.index, [min(local.ALPHA, alpha), alpha])
        return low_pass._replace(scales=1 / np.where(sums > 0, sums, 1).astype(np.float32))


class Fsr(BuiltRanking):
    """Fast Spectral Ranking as its paper has it: φφᵀy, with y from the query's nearest rows."""

    def __init__(self, index: SpectralIndex) -> None:
        super().__init__(index)
        self.n_seeds = min(index.settings.query_neighbours, index.settings.options.candidates or 64)

    def diffused(self, rows: RowSource, seeds: Lists) -> Scores:
        return FilteredScores(self.index, self._low_pass, seeds.nodes, closeness(seeds.distances))

    def reorder(
        self, given: Neighbours, rows: RowSource, points: Array | None, wanted: Wanted
    ) -> Neighbours:
        assert points is not None
        seeds = self.lists(rows, Queries(rows, points).nearest(self.plain(self.n_seeds, rows)))
        lists = self.lists(rows, given)
        diffused = self.diffused(rows, seeds).at(lists.nodes)
        return self.hits(lists, diffused, rows, wanted.group_by, UNLIMITED)

    @cached_property
    def _low_pass(self) -> LowPass:
        return LowPass.of_paper(self.index)


class Diffusion(Fsr):
    """The reference, which solves (I − α𝒲)x = (1 − α)y."""

    def most_queries(self, wanted: Wanted) -> int:
        return 4 * BLOCK_NUMBERS // self.index.settings.nodes

    def diffused(self, rows: RowSource, seeds: Lists) -> Scores:
        index = self.index
        observed = observations(index, seeds.nodes, closeness(seeds.distances))
        return TableScores(diffuse(index.adjacency, observed, index.settings.alpha).astype("f4"))


class Build:
    """An index with its rankings, so that what each derives from it is derived once."""

    def __init__(self, index: SpectralIndex) -> None:
        self.index, self.fsr = index, Fsr(index)
        self.rankings: dict[str, Ranking] = {
            "spectral": Spectral(index),
            "fsr": self.fsr,
            "diffusion": Diffusion(index),
        }


def ranking_named(
    name: object, find_build: Callable[[], Build | None], wanted: Wanted | None
) -> Ranking:
    """For a search of what is ``wanted``, or with None for candidates from elsewhere."""
    if (name := str(name)) not in _NAMES:
        argument = "rerank" if wanted else "by"
        raise InvalidInputError(f"{argument} must be one of {_NAMES}, not {name!r}")
    if name == "geodesic":
        return GEODESIC
    if name != "local" and (build := find_build()):
        return build.rankings[name]
    if name in ("fsr", "diffusion"):
        raise no_build()
    return Local.for_search(wanted) if wanted else Local(GIVEN_ROWS)


def no_build() -> CollectionError:
    return CollectionError(
        "there is no spectral build; first call build_spectral, or run "
        "`manifold-milvus build-spectral`"
    )
