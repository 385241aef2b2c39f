"""The three rankings that a build offers."""

from functools import cached_property

import numpy as np

from manifold_milvus.arrays import BLOCK_NUMBERS, Array
from manifold_milvus.errors import InvalidInputError
from manifold_milvus.search.queries import Queries
from manifold_milvus.search.request import Wanted
from manifold_milvus.search.source import RowSource
from manifold_milvus.spectral.diffusion import diffuse
from manifold_milvus.spectral.graph import closeness
from manifold_milvus.spectral.index import SpectralIndex
from manifold_milvus.spectral.ranking import GraphRanking, Lists
from manifold_milvus.spectral.scores import (
    FilteredScores,
    LowPass,
    Scores,
    TableScores,
    observations,
)

SEEDS, _HEAD = 30, 10
_SEED_DECAY = 1.75
# The short range helps the first hits, and the build's own α those further down.
_SHORT_ALPHA = 0.9
# The rank that counts for every row after the seeds.
_FAR_RANK = 100
_USUAL_NEAREST_WEIGHT = 4


class Spectral(GraphRanking):
    """Starts from a ranking, and keeps it in the score. With i a row's rank from 1:

    y = i^−1.75 on the first 30 rows, and score = F / (1 + ln i)², where F is y diffused.
    """

    head, needs_queries = _HEAD, False

    @property
    def n_seeds(self) -> int:
        return min(SEEDS, self.index.settings.options.candidates or SEEDS)

    def diffused(self, seeds: Lists) -> Scores:
        weights = np.arange(1, seeds.nodes.shape[1] + 1) ** -_SEED_DECAY
        weights = np.broadcast_to(weights, seeds.nodes.shape)
        return FilteredScores(self.index, self._low_pass, seeds.nodes, weights)

    def scores(self, diffused: Array) -> Array:
        ranks = np.arange(1, diffused.shape[1] + 1)
        ranks[self.n_seeds :] = _FAR_RANK
        strength = self.index.settings.options.nearest_weight / _USUAL_NEAREST_WEIGHT
        peaks = diffused[:, : self.n_seeds].max(axis=1, keepdims=True, initial=1e-30)
        return np.asarray(np.maximum(diffused, 0) / peaks / (1 + strength * np.log(ranks)) ** 2)

    @cached_property
    def _low_pass(self) -> LowPass:
        alpha = self.index.settings.alpha
        # Diffusion over 𝒲 favours hubs, whose rows of it have the largest sums.
        sums = self.index.adjacency.sum(axis=1)
        low_pass = LowPass.with_hops(self.index, [min(_SHORT_ALPHA, alpha), alpha])
        return low_pass._replace(scales=1 / np.where(sums > 0, sums, 1).astype(np.float32))


class Fsr(GraphRanking):
    """Fast Spectral Ranking as its paper has it: φφᵀy, with y from the query's nearest rows."""

    @property
    def n_seeds(self) -> int:
        settings = self.index.settings
        return min(settings.query_neighbours, settings.options.candidates or 64)

    def diffused(self, seeds: Lists) -> Scores:
        return FilteredScores(self.index, self._low_pass, seeds.nodes, closeness(seeds.distances))

    def seeds_for(self, given: Lists, rows: RowSource, points: Array | None) -> Lists:
        assert points is not None
        nearest = Queries(rows, points).nearest(self.plain(self.n_seeds, rows))
        return self.lists(rows, nearest)

    @cached_property
    def _low_pass(self) -> LowPass:
        return LowPass.of_paper(self.index)


class Diffusion(Fsr):
    """The reference, which solves (I − α𝒲)x = (1 − α)y."""

    def most_queries(self, wanted: Wanted) -> int:
        return 4 * BLOCK_NUMBERS // self.index.settings.nodes

    def diffused(self, seeds: Lists) -> Scores:
        index = self.index
        observed = observations(index, seeds.nodes, closeness(seeds.distances))
        return TableScores(diffuse(index.adjacency, observed, index.settings.alpha).astype("f4"))


METHODS: dict[str, type[GraphRanking]] = {"spectral": Spectral, "fsr": Fsr, "diffusion": Diffusion}


class Build:
    """An index with its rankings, so that what each derives from it is derived once."""

    def __init__(self, index: SpectralIndex) -> None:
        self.index = index
        self.rankings = {name: method(index) for name, method in METHODS.items()}


def is_spectral(argument: str, name: object) -> bool:
    """Whether a ranking needs a build, or an error if there is no such ranking."""
    if (name := str(name)) != "geodesic" and name not in METHODS:
        raise InvalidInputError(f"{argument} must be one of {('geodesic', *METHODS)}, not {name!r}")
    return name != "geodesic"
