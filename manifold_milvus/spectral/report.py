"""What a build is, and how far the rows have moved on since."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self, cast

import numpy as np
from scipy import sparse

from manifold_milvus.arrays import Array, ranges
from manifold_milvus.reports import Relevance, SpectralReport
from manifold_milvus.search.groups import Groups
from manifold_milvus.spectral.builder import SLOW_EIGENVALUE
from manifold_milvus.spectral.index import Settings, SpectralIndex
from manifold_milvus.spectral.local import SHORTLIST
from manifold_milvus.spectral.quality import gain

_WORTH_A_REBUILD = 0.1
# The rows whose points are compared: about so many in all, and at least so many of each tenant.
_SAMPLE_ROWS, _SAMPLE_OF_A_TENANT = 1000, 16


class Staleness(NamedTuple):
    """``share`` is that of the tenant that has changed most, if it exceeds that of all rows."""

    added: int = 0
    replaced: int = 0
    removed: int = 0
    share: float = 0.0
    tenant: Any = None

    @classmethod
    def of(
        cls,
        index: SpectralIndex,
        ids: Array,
        stamps: Array,
        tenants: Sequence[Any] | None,
        digests_of: Callable[[Array], Array],
    ) -> Self:
        """From the rows as they are now. ``digests_of`` reads the points of some ids."""
        tenant_of = np.zeros(len(ids), int) if tenants is None else Groups().numbers(tenants)
        count, built = tenant_of.max(initial=0) + 1, index.rows_of(ids)
        graph_of = index.array("starts").searchsorted(index.array("node_of_row"), "right") - 1
        owners = _owners(graph_of[built[built >= 0]], tenant_of[built >= 0], index, count)
        # A row that has changed tenants has left one graph, and is new to another.
        has_stayed = (built >= 0) & (owners[graph_of[built]] == tenant_of)
        left = np.delete(graph_of, built[has_stayed])

        rewritten = np.flatnonzero(has_stayed & (stamps != index.array("stamps")[built]))
        sample = rewritten[_sample(tenant_of[rewritten], count)]
        differs = digests_of(ids[sample]) != index.array("digests")[built[sample]]

        def per_tenant(numbers: Array, weights: Array | None = None) -> Array:
            return np.bincount(numbers, weights, count + 1)[:count]

        rates = per_tenant(tenant_of[sample], differs) / per_tenant(tenant_of[sample]).clip(1)
        replaced = rates * per_tenant(tenant_of[rewritten])
        added, removed = per_tenant(tenant_of[~has_stayed]), per_tenant(owners[left])
        shares = (added + replaced + removed) / (per_tenant(tenant_of) + removed).clip(1)
        # A small tenant that is new loses nothing, since a shortlist holds all of its rows.
        shares[(added == per_tenant(tenant_of)) & (removed == 0) & (added < SHORTLIST)] = 0
        overall = (added.sum() + replaced.sum() + len(left)) / max(len(ids) + len(left), 1)
        worst = None
        if tenants is not None and shares.any():
            worst = tenants[int(np.argmax(tenant_of == shares.argmax()))]
        share = float(max(shares.max(), overall))
        return cls(int(added.sum()), round(replaced.sum()), len(left), share, worst)


def _owners(graphs: Array, tenants: Array, index: SpectralIndex, count: int) -> Array:
    """The tenant that most of each graph's rows have now, or ``count`` if none is left.

    Of tenants that were merged, only the larger keeps its graph.
    """
    shape = index.settings.graphs, count
    votes = sparse.csr_array((np.ones(len(graphs)), (graphs, tenants)), shape)
    owners = votes.argmax(axis=1)
    is_main_graph = votes.argmax(axis=0)[owners] == np.arange(len(owners))
    return np.where((votes.sum(axis=1) > 0) & is_main_graph, owners, count)


def _sample(tenants: Array, count: int) -> Array:
    """A repeatable choice of places, with as many for each tenant."""
    order = np.lexsort((np.random.default_rng(0).random(len(tenants)), tenants))
    sizes = np.bincount(tenants, minlength=count)
    most = max(_SAMPLE_ROWS // count, _SAMPLE_OF_A_TENANT)
    return np.sort(order[ranges(np.cumsum(sizes) - sizes, sizes.clip(max=most))])


def report(settings: Settings, stale: Staleness, index_type: str = "FLAT") -> SpectralReport:
    options, relevance = settings.options, cast(Relevance | None, settings.relevance)
    held_out = gain(options.label or "", *settings.held_out) if settings.held_out else None
    sentences = [_rank_verdict(settings), _staleness_verdict(stale)]
    sentences += [trial["summary"] for trial in (held_out, relevance) if trial]
    return {
        "rank": settings.rank,
        "alpha": settings.alpha,
        "rows": settings.rows,
        "nodes": settings.nodes,
        "graphs": settings.graphs,
        "components": settings.components,
        "neighbours": settings.neighbours,
        "query_neighbours": settings.query_neighbours,
        "candidates": options.candidates,
        "partition_by": options.partition_by,
        "group_by": options.group_by,
        "pooling": options.pooling if options.group_by else None,
        "index_type": index_type,
        "eigenvalues": settings.eigenvalues.array.tolist(),
        "held_out": held_out,
        "relevance": relevance,
        "rows_added": stale.added,
        "rows_replaced": stale.replaced,
        "rows_removed": stale.removed,
        "staleness": stale.share,
        "stalest_tenant": stale.tenant,
        "rebuilt": False,
        "summary": " ".join(sentences),
    }


def _rank_verdict(settings: Settings) -> str:
    graph = f"The graph has {settings.nodes} nodes in {settings.components} components."
    last = settings.eigenvalues.array[-1]
    if settings.rank >= settings.nodes:
        return f"{graph} The rank is full."
    if last > SLOW_EIGENVALUE + 0.03 and not settings.held_out:
        return (
            f"{graph} The last of {settings.rank} eigenvalues is {last:.3f}, so a higher rank, or "
            "more neighbours, would come closer to diffusion."
        )
    return f"{graph} The last of {settings.rank} eigenvalues is {last:.3f}: the rank is enough."


def _staleness_verdict(stale: Staleness) -> str:
    if not stale.share:
        return "The build is up to date."
    worst = "" if stale.tenant is None else f", most of all for the tenant {stale.tenant!r}"
    advice = "rebuild now" if stale.share >= _WORTH_A_REBUILD else "no rebuild is needed yet"
    return (
        f"Since the build, {stale.added} rows were added, {stale.replaced} given another point and "
        f"{stale.removed} removed, so it is {stale.share:.0%} stale{worst}: {advice}."
    )
