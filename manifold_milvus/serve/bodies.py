"""What callers may send."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictInt, StrictStr

from manifold_milvus.search.ids import POINT
from manifold_milvus.serve.limits import MOST_HITS, MOST_QUERIES, MOST_ROWS

Id = Annotated[StrictInt | StrictStr, Field(description="An integer may be sent as text.")]
Ids = Annotated[list[Id], Field(max_length=MOST_ROWS)]
Hits = Annotated[int, Field(ge=1, le=MOST_HITS)]
Points = Annotated[
    list[Any],
    Field(description="One point or a list of them. A complex number is a pair [real, imaginary]."),
]
Hit = Annotated[
    dict[str, Any],
    Field(description='As Milvus returns it, with its id under the primary key\'s name or "id".'),
]
Candidates = Annotated[list[Id | Hit], Field(max_length=MOST_ROWS)]
Ranking = Literal["geodesic", "spectral", "local", "fsr"]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid")

    def options(self, *excluded: str) -> dict[str, Any]:
        return {name: value for name, value in self if value is not None and name not in excluded}


class Read(Body):
    output_fields: Annotated[list[str], Field(max_length=256)] | None = None
    partition_names: Annotated[list[str], Field(max_length=256)] | None = None
    consistency_level: Literal["Strong", "Session", "Bounded", "Eventually"] | None = None

    @property
    def has_points(self) -> bool:
        return not {POINT, "*"}.isdisjoint(self.output_fields or ())


class Search(Read):
    data: Points | None = None
    ids: Annotated[list[Id], Field(max_length=MOST_QUERIES)] | None = None
    filter: str | list[str] = ""
    filter_params: dict[str, Any] | list[dict[str, Any]] | None = None
    limit: Hits | None = Field(None, description=f"10, or with a radius {MOST_HITS}.")
    offset: int = Field(0, ge=0, le=MOST_HITS)
    radius: float | None = Field(None, ge=0)
    candidates: int | None = Field(None, ge=1, le=16_384)
    group_by_field: str | None = None
    rerank: Ranking = "geodesic"
    search_params: dict[str, Any] | None = None


class Rerank(Read):
    data: Points | None = None
    candidate_ids: Annotated[list[Candidates] | Candidates, Field(max_length=MOST_ROWS)]
    by: Ranking = "geodesic"
    limit: Hits | None = None
    group_by_field: str | None = None
    filter: str = ""
    filter_params: dict[str, Any] | None = None


class Get(Read):
    ids: Ids


class Upsert(Body):
    data: Points
    ids: Ids | None = None
    metadata: list[dict[str, Any]] | dict[str, list[Any]] | None = None
    partition_name: str | None = None


class Delete(Body):
    ids: Ids | None = None
    filter: str = ""
    filter_params: dict[str, Any] | None = None
    partition_name: str | None = None
