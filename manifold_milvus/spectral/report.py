"""What a build is, and how far the rows have moved on since."""

import numpy as np

from manifold_milvus.arrays import Array
from manifold_milvus.reports import Gain, SpectralReport
from manifold_milvus.spectral.building import SLOW_EIGENVALUE
from manifold_milvus.spectral.index import Quality, Settings
from manifold_milvus.spectral.live import State, View
from manifold_milvus.spectral.quality import helps, verdict

_STALE = 0.3


def gain(label: str, plain: Quality, spectral: Quality) -> Gain:
    return {
        "label": label,
        "plain": plain.model_dump(),
        "spectral": spectral.model_dump(),
        "gain": spectral.mean_average_precision - plain.mean_average_precision,
        "helps": helps(plain, spectral),
    }


def report(view: View, ids: Array, index_type: str = "FLAT") -> SpectralReport:
    """``ids`` are those of the rows as they are now."""
    settings, rows = view.index.settings, view.rows_of(ids)
    options, states = settings.options, view.states(rows)
    in_graph = int(np.sum(states == State.IN_GRAPH))
    added, removed = len(ids) - in_graph, max(settings.rows - in_graph, 0)
    novel = int(np.sum((states == State.NOVEL) & (rows >= 0)))
    staleness = (added + removed) / max(len(ids) + removed, 1)
    sentences = [_rank_verdict(settings), _staleness_verdict(staleness, added, novel, removed)]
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
        "held_out": gain(options.label or "", *settings.held_out) if settings.held_out else None,
        "rows_added": added,
        "rows_novel": novel,
        "rows_removed": removed,
        "staleness": staleness,
        "summary": " ".join(
            sentences + ([verdict(*settings.held_out)] if settings.held_out else [])
        ),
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


def _staleness_verdict(staleness: float, added: int, novel: int, removed: int) -> str:
    if not staleness:
        return "The build is up to date."
    advice = "rebuild now" if staleness > _STALE else "no rebuild is needed yet"
    return (
        f"Since the build, {added} rows were written ({novel} unlike any in the graph) and "
        f"{removed} removed, so it is {staleness:.0%} stale: {advice}."
    )
