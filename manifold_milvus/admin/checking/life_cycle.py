"""Scratch collections, taken through their whole life."""

import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import partial
from typing import Any

import numpy as np

from manifold_milvus.admin.checking.comparisons import drop_scratch, try_draw
from manifold_milvus.admin.checking.model import WrongAnswerError, expect
from manifold_milvus.admin.checking.spaces import affine_invariant
from manifold_milvus.admin.reindexing import reindex
from manifold_milvus.admin.verification import verify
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
_LAST_STEP = "clean up"
_MOMENT = datetime(2026, 1, 2, 3, 4, 5, 6, UTC)
_IDS = list(range(_ROWS))
_FIELDS = [{"tenant": f"t{id_ % 3}", "seen": _MOMENT} for id_ in _IDS]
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
    "id not in [1, 2]": [0, 3, 4, 5, 6],
    'not (tenant in ["t1", "t2"])': [0, 3, 6],
}


class _UnavailableError(Exception):
    """The engine does not offer what a step would try."""


def check(client: ManifoldClient, seed: int = 0) -> CheckReport:
    """Compare tidy and untidy scratch collections with brute force, two at a time at most.

    A line is "denied" for want of a privilege, and "unavailable" if the engine lacks a feature,
    which the library then refuses by name. ``ok`` says that none failed or was denied.

    ``seed`` draws the first untidy collection. A failure names its own, so that it can be repeated.
    """
    started, trial = time.monotonic(), _Trial(client, whole_number("seed", seed, least=0))
    try:
        with progress("checking", len(trial.steps), "checks") as advance:
            for title, step in trial.steps.items():
                trial.run(title, step)
                advance(1)
    finally:
        trial.run(_LAST_STEP, trial.clean_up)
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
    """Each step returns a detail for its line of the report."""

    def __init__(self, client: ManifoldClient, seed: int) -> None:
        self._client, self._name = client, f"manifold_check_{secrets.token_hex(4)}"
        signals = np.random.default_rng(0).normal(size=(_ROWS + 12, 3, 8))
        points = signals @ signals.swapaxes(1, 2)
        self._points, self._queries = np.split((points + points.swapaxes(1, 2)) / 2, [_ROWS])
        self._made: list[str] = []
        self._obstacle = ""
        self.lines: list[CheckLine] = []
        self.privileges: set[str] = set()
        self.steps: dict[str, Callable[[], str]] = {
            "create": self.create,
            "insert": self.insert,
            "search": partial(self._compare_search, self._name),
            "proof": self.proof,
            "typed fields": self.typed_fields,
            "scans": self.scans,
            "filters": self.filters,
            "partitions": self.partitions,
            "reindex with an alias": self.reindex_with_an_alias,
            "spectral ranking": self.spectral_ranking,
            "text ids partition key and ttl": self.text_ids_partition_key_and_ttl,
            "approximate index": partial(self._option, "_index", index_type="AUTOINDEX"),
            "optional fields": partial(self._option, "_optional", fields={"price": float | None}),
            "mmap": partial(self._option, "_mmap", mmap=True),
            "replicas": partial(self._option, "_replicas", replica_number=2),
            "untidy collection": partial(self._draw, seed),
            "another untidy collection": partial(self._draw, seed + 1),
        }

    def run(self, title: str, step: Callable[[], str]) -> None:
        status: Status = "ok"
        try:
            if self._obstacle and title != _LAST_STEP:
                status, detail = "skipped", self._obstacle
            else:
                detail = step()
        except _UnavailableError as error:
            status, detail = "unavailable", str(error)
        except (ManifoldMilvusError, WrongAnswerError) as error:
            status, detail = "failed", ", ".join([str(error), *getattr(error, "__notes__", ())])
            causes = [error, error.__cause__]
            if denial := next((c for c in causes if isinstance(c, AccessDeniedError)), None):
                status, detail = "denied", str(error if title == _LAST_STEP else denial)
                self.privileges.add(denial.privilege)
            if title in ("create", "insert") or isinstance(error, UnreachableError):
                self._obstacle = f"{title} did not pass"
        self.lines.append({"check": title, "status": status, "detail": detail})

    def create(self) -> str:
        self._create("", fields={"tenant": str, "seen": datetime})
        return "with typed fields"

    def insert(self) -> str:
        self._client.insert(self._name, self._points, _IDS, _FIELDS)
        try:
            self._client.insert(self._name, self._points[1], 0, _FIELDS[:1])
        except DuplicateIdError:
            self._compare_rows(self._name)
            return f"{_ROWS} rows read back bit for bit, and a stored id is refused"
        raise WrongAnswerError("a stored id was inserted again")

    def proof(self) -> str:
        if not self._client.describe_collection(self._name)["exact"]:
            raise _UnavailableError("this service has no exact index, so nothing is certified")
        expect("certified", True, self._client.search(self._name, self._queries).certified.all())
        return "every query is certified"

    def typed_fields(self) -> str:
        params = {"tenant": "t1", "seen": _MOMENT}
        condition = "tenant == {tenant} and seen == {seen}"
        rows = self._client.query(self._name, condition, ["seen"], filter_params=params)
        expect("rows", [{"id": id_, "seen": _MOMENT} for id_ in _IDS[1::3]], rows)
        return "text and dates filter and come back"

    def scans(self) -> str:
        for level in ("Strong", "Session", "Bounded", "Eventually"):
            expect(f"ids at {level}", _IDS, self._ids("", level))
        pages = self._client.query_iterator(self._name, 70, output_fields=["id"])
        expect("ids by pages", _IDS, [row["id"] for page in pages for row in page])
        return "every row is found at each consistency level"

    def filters(self) -> str:
        self._client.update(self._name, range(len(_ODD_VALUES)), _ODD_VALUES)
        for text, expected in _FILTERS.items():
            condition = f"id < {len(_ODD_VALUES)} and ({text})"
            expect(text, expected, self._ids(condition))
            (hits,) = self._client.search(self._name, self._queries[0], condition).ids
            expect(f"hits of {text}", expected, sorted(hits.tolist()))
        return "negations, missing keys and None are treated as on every engine"

    def partitions(self) -> str:
        self._client.create_partition(self._name, "moved")
        self._client.upsert(self._name, self._points[30], 30, [_FIELDS[30]], partition_name="moved")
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
        self._client.insert(name, self._points, _IDS)
        return self._compare_search(name)

    def _reserve(self, suffix: str) -> str:
        """A name for the next collection. The former ones go, as a plan may allow only a few."""
        self._drop_all()
        self._made.append(self._name + suffix)
        return self._made[-1]

    def _create(self, suffix: str, **options: Any) -> str:
        name = self._reserve(suffix)
        self._client.create_collection(name, SPD(n=3), self._points, **options)
        return name

    def _ids(self, filter: str, level: str | None = None) -> list[int]:
        rows = self._client.query(self._name, filter, ["id"], consistency_level=level)
        return [row["id"] for row in rows]

    def _compare_rows(self, name: str) -> None:
        rows = {row["id"]: row["point"].tobytes() for row in self._client.query(name)}
        expect("count", _ROWS, self._client.count(name))
        expect("equal points", True, rows == {id_: self._points[id_].tobytes() for id_ in _IDS})

    def _compare_search(self, name: str) -> str:
        results = self._client.search(name, self._queries)
        for query, found in zip(self._queries, results.ids, strict=True):
            nearest = np.argsort(affine_invariant(query, self._points))[:10]
            expect("nearest ids", nearest.tolist(), found.tolist())
        return "equal to brute force"
