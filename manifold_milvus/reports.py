"""What the client and ``admin`` report. Each is a plain dict of JSON types."""

from typing import Any, Literal, NotRequired

# Before Python 3.12, pydantic describes only this TypedDict in OpenAPI.
from typing_extensions import TypedDict

from manifold_milvus.arrays import Id


class Gain(TypedDict):
    """Plain and spectral search on labelled rows, in percent."""

    label: str
    plain: dict[str, float]
    spectral: dict[str, float]
    gain: float
    helps: bool
    summary: str


class Relevance(TypedDict):
    """Plain and spectral search on judged queries: "ndcg", "recall" and "mrr" in percent.

    ``interval`` has each gain's 95% confidence interval. ``helps`` is None if the ids seem not to
    match. The counts are of queries without judgements, of relevant ids that no search can find,
    and of queries that are stored rows. A build of an earlier release has none.
    """

    queries: int
    limit: int
    plain: dict[str, float]
    spectral: dict[str, float]
    gain: dict[str, float]
    interval: dict[str, list[float]]
    helps: bool | None
    summary: str
    unjudged: NotRequired[int]
    unstored: NotRequired[int]
    own_rows: NotRequired[int]


class Comparison(Relevance):
    """What ``evaluate`` finds on judged queries.

    ``rankings`` has the measures and ``ms_per_query`` of "plain", of "local" and, where there is a
    build, of "spectral". ``losses`` has the queries whose nDCG falls most. ``unranked`` counts the
    queries that a given ranking lacks, and ``unstored_hits`` its hits that were dropped.
    """

    rankings: list[dict[str, Any]]
    losses: list[dict[str, Any]]
    unranked: int
    unstored_hits: int


class SpectralReport(TypedDict):
    """A build. ``held_out`` is there if it was tuned on a label, and ``relevance`` if on queries.

    ``rebuilt`` says whether this call made it.
    """

    rank: int
    alpha: float
    rows: int
    nodes: int
    graphs: int
    components: int
    neighbours: int
    query_neighbours: int
    candidates: int | None
    partition_by: str | None
    group_by: str | None
    pooling: str | None
    index_type: str
    eigenvalues: list[float]
    held_out: Gain | None
    relevance: Relevance | None
    rows_added: int
    rows_replaced: int
    rows_removed: int
    staleness: float
    stalest_tenant: int | str | None
    rebuilt: bool
    summary: str


class CollectionDescription(TypedDict):
    """A collection. ``exact`` says that its index allows proofs."""

    collection_name: str
    manifold: dict[str, Any]
    point_shape: list[int]
    count: int
    id_type: str
    partitions: list[str]
    fields: dict[str, str]
    partition_key: str | None
    ttl: int | None
    num_shards: int
    replica_number: int
    mmap: bool
    vector: str
    vector_dim: int
    vector_costs: dict[str, float]
    index_type: str
    index_params: dict[str, Any]
    exact: bool
    format: int | None
    attached: bool
    reindexing: bool
    spectral: SpectralReport | None


class Inserted(TypedDict):
    """The rows of an insert, with their given or generated ids."""

    insert_count: int
    ids: list[Id]


class Upserted(TypedDict):
    """The rows of an upsert."""

    upsert_count: int
    ids: list[Id]


class Updated(TypedDict):
    """The rows of an update."""

    update_count: int
    ids: list[Id]


class Deleted(TypedDict):
    """How many rows existed and were deleted."""

    delete_count: int


class ImportReport(TypedDict):
    """``plan`` says what became the points, the ids and the metadata, and what was left out."""

    collection: str
    manifold: str
    plan: dict[str, str]
    created: bool
    imported: int
    already_stored: int
    count: int
    skipped: list[dict[str, Any]]
    files_left_out: list[str]


class ExportReport(TypedDict):
    """The file, and how many rows it holds."""

    collection: str
    file: str
    count: int


class Verification(TypedDict):
    """``problems`` concern the whole collection, and ``damaged`` names rows by id."""

    collection: str
    ok: bool
    checked: int
    problems: list[str]
    damaged: list[dict[str, Any]]


Status = Literal["ok", "failed", "denied", "unavailable", "skipped"]


class CheckLine(TypedDict):
    check: str
    status: Status
    detail: str


class CheckReport(TypedDict):
    engine: str
    ok: bool
    missing_privileges: list[str]
    checks: list[CheckLine]
    seconds: float


class Trial(TypedDict):
    """One way to search. ``candidates`` is None for the default."""

    candidates: int | None
    recall: float
    certified: float
    geodesics: float
    ms_per_query: float


class _Drift(TypedDict):
    pole_drift: float
    vector: str
    refitted_vector: str
    sample_geodesics: dict[str, float]


class Evaluation(_Drift):
    """How a collection searches. ``relevance`` is there if it was given judged queries.

    ``spectral`` says whether spectral ranking helps. ``searches`` is empty if ``queries`` is 0.
    """

    collection: str
    count: int
    limit: int
    queries: int
    searches: list[Trial]
    spectral: dict[str, Any] | None
    relevance: Comparison | None
    recommendation: str
