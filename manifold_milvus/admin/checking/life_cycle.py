"""Scratch collections, taken through their whole life."""

import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any

import numpy as np
from scipy.linalg import eigvalsh

from manifold_milvus.admin.checking.comparisons import drop_scratch, try_draw
from manifold_milvus.admin.checking.model import WrongAnswerError, expect
from manifold_milvus.admin.reindexing import reindex
from manifold_milvus.admin.verification import verify
from manifold_milvus.arrays import Array
from manifold_milvus.client import ManifoldClient
from manifold_milvus.errors import (
    AccessDeniedError,
    DuplicateIdError,
    InvalidInputError,
    ManifoldMilvusError,
    UnreachableError,
)
from manifold_milvus.manifolds import SPD
from manifold_milvus.progress import progress
from manifold_milvus.reports import CheckLine, CheckReport, Status
from manifold_milvus.search.request import whole_number

_ROWS = 300
_MOMENT = datetime(2026, 1, 2, 3, 4, 5, 6, UTC)
_AWKWARD_IDS = ['" or id != "', "back\\slash", "new\nline", "é😀", "\U00020bb7", ""]
_ODD_VALUES = [{"key": 3}, {"key": 4}, {}, {"key": None}, {"key": "3"}, {"key": [3]}, {"key": []}]
# Each filter with the rows of _ODD_VALUES that pass.
_FILTERS = {
    "key == 3": [0],
    "key != 3": [1, 4],
    "not (key > 3)": [0],
    "key not in [4, 5]": [0, 4],
    "exists key": [0, 1, 4, 5, 6],
    "key is null": [2, 3],
    "json_contains(key, 3)": [5],
    "not json_contains(key, 3)": [0, 1, 2, 3, 4, 6],
    'key like "3%"': [4],
}


class _UnavailableError(Exception):
    """The engine does not offer what a step would try."""


def check(client: ManifoldClient, seed: int = 0) -> CheckReport:
    """Compare tidy and untidy scratch collections with brute force, two at a time at most.

    A line is "denied" for want of a privilege, and "unavailable" if the engine lacks a feature,
    which the library then refuses by name. ``ok`` says that none failed or was denied.

    Parameters
    ----------
    seed : int, default 0
        Of the first untidy collection. A failure names its own, so that it can be drawn again.
    """
    started, trial = time.monotonic(), _Trial(client, whole_number("seed", seed, least=0))
    try:
        with progress("checking", len(trial.steps), "checks") as advance:
            for step in trial.steps:
                trial.run(step)
                advance(1)
    finally:
        trial.run(trial.clean_up, always=True)
    return {
        "engine": client.catalog.engine.capabilities.name,
        "ok": not any(line["status"] in ("failed", "denied") for line in trial.lines),
        "missing_privileges": sorted(trial.privileges),
        "checks": trial.lines,
        "seconds": round(time.monotonic() - started, 1),
    }


@contextmanager
def _if_offered() -> Iterator[None]:
    try:
        yield
    except InvalidInputError as error:
        raise _UnavailableError(str(error)) from error


class _Trial:
    """Each step is a method, which is named after what it checks and returns a detail."""

    def __init__(self, client: ManifoldClient, seed: int) -> None:
        self._seed = seed
        self._client, self._name = client, f"manifold_check_{secrets.token_hex(4)}"
        signals = np.random.default_rng(0).normal(size=(_ROWS + 12, 3, 8))
        self._points, self._queries = np.split(signals @ signals.swapaxes(1, 2), [_ROWS])
        self._held: dict[int, Array] = {}
        self._made: list[str] = []
        self._obstacle = ""
        self.lines: list[CheckLine] = []
        self.privileges: set[str] = set()
        self.steps: list[Callable[[], str]] = [
            self.create,
            self.insert,
            self.search,
            self.proof,
            self.typed_fields,
            self.scans,
            self.filters,
            self.negated_filters,
            self.partitions,
            self.reindex_with_an_alias,
            self.spectral_ranking,
            self.text_ids_partition_key_and_ttl,
            self.approximate_index,
            self.optional_fields,
            self.mmap,
            self.replicas,
            self.untidy_collection,
            self.another_untidy_collection,
        ]

    def run(self, step: Callable[[], str], *, always: bool = False) -> None:
        status: Status = "ok"
        try:
            if self._obstacle and not always:
                status, detail = "skipped", self._obstacle
            else:
                detail = step()
        except _UnavailableError as error:
            status, detail = "unavailable", str(error)
        except (ManifoldMilvusError, WrongAnswerError) as error:
            status, detail = "failed", ", ".join([str(error), *getattr(error, "__notes__", ())])
            causes = [error, error.__cause__]
            if denial := next((c for c in causes if isinstance(c, AccessDeniedError)), None):
                status, detail = "denied", str(error if step == self.clean_up else denial)
                self.privileges.add(denial.privilege)
            if step in (self.create, self.insert) or isinstance(error, UnreachableError):
                self._obstacle = f"{step.__name__} did not pass"
        self.lines.append(
            {"check": step.__name__.replace("_", " "), "status": status, "detail": detail}
        )

    def create(self) -> str:
        self._create("", fields={"tenant": str, "seen": datetime})
        return "with typed fields"

    def insert(self) -> str:
        self._write(self._client.insert, range(_ROWS), self._points)
        try:
            self._write(self._client.insert, [0], self._points[1:2])
        except DuplicateIdError:
            self._compare_rows(self._name)
            return f"{_ROWS} rows read back bit for bit, and a stored id is refused"
        raise WrongAnswerError("a stored id was inserted again")

    def search(self) -> str:
        self._compare_search(self._name)
        return "equal to brute force"

    def proof(self) -> str:
        if not self._client.describe_collection(self._name)["exact"]:
            raise _UnavailableError("this service has no exact index, so nothing is certified")
        expect("certified", True, self._client.search(self._name, self._queries).certified.all())
        return "every query is certified"

    def typed_fields(self) -> str:
        params = {"tenant": "t1", "seen": _MOMENT}
        condition = "tenant == {tenant} and seen == {seen}"
        rows = self._client.query(self._name, condition, ["seen"], filter_params=params)
        expect("rows", [{"id": id_, "seen": _MOMENT} for id_ in self._held if id_ % 3 == 1], rows)
        return "text and dates filter and come back"

    def scans(self) -> str:
        for level in ("Strong", "Session", "Bounded", "Eventually"):
            rows = self._client.query(self._name, "", ["id"], consistency_level=level)
            expect(f"ids at {level}", list(self._held), [row["id"] for row in rows])
        pages = self._client.query_iterator(self._name, 70, output_fields=["id"])
        expect("ids by pages", list(self._held), [row["id"] for page in pages for row in page])
        return "every row is found at each consistency level"

    def negated_filters(self) -> str:
        for text, expected in {
            "id < 5 and id not in [1, 2]": [0, 3, 4],
            'id < 5 and not (tenant in ["t1", "t2"])': [0, 3],
        }.items():
            rows = self._client.query(self._name, text, ["id"])
            expect(text, expected, [row["id"] for row in rows])
            (hits,) = self._client.search(self._name, self._queries[0], text).ids
            expect(f"hits of {text}", expected, sorted(hits.tolist()))
        return "queries and searches leave out the listed values"

    def filters(self) -> str:
        self._client.update(self._name, range(len(_ODD_VALUES)), _ODD_VALUES)
        for text, expected in _FILTERS.items():
            rows = self._client.query(self._name, f"id < {len(_ODD_VALUES)} and ({text})", ["id"])
            expect(text, expected, [row["id"] for row in rows])
        return "missing keys and None are treated as on every engine"

    def partitions(self) -> str:
        self._client.create_partition(self._name, "moved")
        self._write(self._client.upsert, [30], self._points[30:31], partition_name="moved")
        expect("rows", 1, self._client.count(self._name, partition_names=["moved"]))
        self._compare_rows(self._name)
        return "a row moves, and stays one"

    def spectral_ranking(self) -> str:
        self._client.build_spectral(self._name, rank=_ROWS)
        ranked, diffused = (
            self._client.search(self._name, self._queries, rerank=method).scores
            for method in ("fsr", "diffusion")
        )
        expect("scores equal to diffusion's", True, np.allclose(ranked, diffused, atol=1e-4))
        return "equal to diffusion at full rank"

    def reindex_with_an_alias(self) -> str:
        alias = f"{self._name}_alias"
        self._client.catalog.engine.create_alias(alias, self._name)
        with _if_offered():
            reindex(self._client, self._name)
        self._compare_rows(alias)
        self._compare_search(alias)
        report = verify(self._client, self._name)
        expect("problems", [], report["problems"] + report["damaged"])
        return "the rows and the alias are kept"

    def text_ids_partition_key_and_ttl(self) -> str:
        count, options = len(_AWKWARD_IDS), {"fields": {"tenant": int}, "partition_key": "tenant"}
        name = self._create("_text", id_type=str, ttl=3600, **options)
        for shift in (0, 1):
            tenants = {"tenant": np.arange(count) + shift}
            self._client.upsert(name, self._points[:count], _AWKWARD_IDS, tenants)
        expect("rows", count, self._client.count(name))
        expect("rows of two keys", 2, self._client.count(name, "tenant in [1, 2]"))
        expect("ids", _AWKWARD_IDS, [row["id"] for row in self._client.get(name, _AWKWARD_IDS)])
        return "awkward ids match, and a row that changes its key stays one"

    def approximate_index(self) -> str:
        return self._option("_index", index_type="AUTOINDEX")

    def optional_fields(self) -> str:
        return self._option("_optional", fields={"price": float | None})

    def mmap(self) -> str:
        return self._option("_mmap", mmap=True)

    def replicas(self) -> str:
        return self._option("_replicas", replica_number=2)

    def untidy_collection(self) -> str:
        return self._draw(self._seed)

    def another_untidy_collection(self) -> str:
        return self._draw(self._seed + 1)

    def clean_up(self) -> str:
        try:
            self._drop_all()
        except AccessDeniedError as error:
            raise WrongAnswerError(f"{error}, and drop {self._name}* by hand") from error
        return "no scratch collection is left"

    def _draw(self, seed: int) -> str:
        name = self._reserve(f"_{seed}")
        self._made.append(f"{name}_copy")
        return f"seed {seed}: {try_draw(self._client, name, seed)}"

    def _drop_all(self) -> None:
        while self._made:
            drop_scratch(self._client, self._made[-1])
            self._made.pop()

    def _option(self, suffix: str, **options: Any) -> str:
        with _if_offered():
            name = self._create(suffix, **options)
        self._client.insert(name, list(self._held.values()), list(self._held))
        self._compare_search(name)
        return "equal to brute force"

    def _reserve(self, suffix: str) -> str:
        """A name for the next collection. The former ones go, as a plan may allow only a few."""
        self._drop_all()
        self._made.append(self._name + suffix)
        return self._made[-1]

    def _create(self, suffix: str, **options: Any) -> str:
        self._client.create_collection(
            name := self._reserve(suffix), SPD(n=3), self._points, **options
        )
        return name

    def _write(self, verb: Callable[..., Any], ids: Any, points: Array, **options: Any) -> None:
        points = (points + points.swapaxes(1, 2)) / 2
        metadata = [{"tenant": f"t{id_ % 3}", "seen": _MOMENT} for id_ in ids]
        verb(self._name, points, ids, metadata, **options)
        self._held |= dict(zip(ids, points, strict=True))

    def _compare_rows(self, name: str) -> None:
        rows = {row["id"]: row["point"].tobytes() for row in self._client.query(name)}
        expect("count", len(self._held), self._client.count(name))
        expect("equal points", True, rows == {i: p.tobytes() for i, p in self._held.items()})

    def _compare_search(self, name: str) -> None:
        ids, results = np.array(list(self._held)), self._client.search(name, self._queries)
        for query, found in zip(self._queries, results.ids, strict=True):
            logs = np.log([eigvalsh(point, query) for point in self._held.values()])
            nearest = ids[np.argsort(np.linalg.norm(logs, axis=1))[:10]]
            expect("nearest ids", nearest.tolist(), found.tolist())
