"""Every way to read an untidy collection, each compared with its model."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from manifold_milvus.admin.checking.conditions import ANY_ROW
from manifold_milvus.admin.checking.model import Search, WrongAnswerError, expect
from manifold_milvus.admin.checking.untidy import OthersCollection, OwnCollection, UntidyCollection
from manifold_milvus.admin.exporting import export_collection
from manifold_milvus.admin.importing.job import import_collection, import_files
from manifold_milvus.admin.verification import verify
from manifold_milvus.arrays import Array
from manifold_milvus.client import ManifoldClient
from manifold_milvus.errors import ManifoldMilvusError
from manifold_milvus.search.results import SearchResults
from manifold_milvus.store.layout import Fields

_OUTPUT_FIELDS: tuple[list[str], ...] = ([], ["tenant", "note"], ["note", "point"], ["*"])


def try_draw(client: ManifoldClient, name: str, seed: int, edits: int = 6) -> str:
    """Draw a collection, and compare it with its model after each edit. It says what was drawn.

    It makes the collections ``name`` and ``name_copy``, which are left to ``drop_scratch``.
    """
    step = "creation"
    try:
        kind = OthersCollection if seed % 2 else OwnCollection
        untidy = kind(client, name, np.random.default_rng(seed))
        reads = Reads(untidy)
        for _ in range(edits):
            edit = untidy.one_of(*untidy.edits())
            for action in (edit, *reads.after_each_edit()):
                step = action.__name__
                action()
        for action in (reads.verify, reads.copy, reads.build):
            step = action.__name__
            action()
    except (WrongAnswerError, ManifoldMilvusError) as error:
        error.add_note(f"at {step.replace('_', ' ')}, with seed {seed}")
        raise
    cloud, owner = untidy.cloud, "attached" if untidy.is_attached else "own"
    return f"{owner}, {cloud.space.manifold.kind}, distances of {cloud.spread:.0e}"


def drop_scratch(client: ManifoldClient, name: str) -> None:
    """With all that belongs to it, be it ours or attached."""
    engine = client.catalog.engine
    if (found := engine.describe(name)) and not Fields.found_in(found):
        client.detach(name)
        engine.drop(name)
    client.drop_collection(name)


class Reads:
    def __init__(self, untidy: UntidyCollection) -> None:
        self._untidy, self._model = untidy, untidy.model
        self._client, self._name = untidy.client, untidy.name
        self._is_exact = self._client.describe_collection(self._name)["exact"]
        self._snapshot = self._client.snapshot(self._name)
        # The same queries come again after each edit, so that whatever is cached gets used.
        self._queries = untidy.points(12)

    def after_each_edit(self) -> list[Callable[[], None]]:
        return [*[self.search] * 4, self.get, self.query, self.iterators, self.snapshot]

    def search(self) -> None:
        level = self._untidy.one_of(None, None, None, "Strong")
        search = partial(self._client.search, self._name, consistency_level=level)
        self._compare_search(search, self._is_exact)

    def snapshot(self) -> None:
        self._snapshot.refresh()
        expect("rows in the snapshot", sorted(self._model.rows), self._snapshot.ids.tolist())
        self._compare_search(self._snapshot.search, is_exact=True)

    def get(self) -> None:
        ids = self._untidy.some_ids(self._untidy.one_of(5, 5000))
        absent = "absent" if self._untidy.has_text_ids else -(2**40)
        names = self._untidy.one_of(*_OUTPUT_FIELDS[1:])
        found = self._client.get(self._name, [absent, *ids], names)
        self._model.judge_rows(found, ids, ANY_ROW, names)

    def query(self) -> None:
        condition, limit = self._untidy.condition(), self._untidy.one_of(None, None, 7, 300)
        names = self._untidy.one_of(["id"], *_OUTPUT_FIELDS[1:])
        found = self._client.query(self._name, condition.text, names, limit=limit)
        sure = self._model.sure_ids(condition)
        if len(found) == limit:
            sure = [id_ for id_ in sure if id_ <= found[-1]["id"]]
        self._model.judge_rows(found, sure, condition, names)

    def iterators(self) -> None:
        client, name, condition = self._client, self._name, self._untidy.condition()
        rows = [
            row for page in client.query_iterator(name, 700, None, condition.text) for row in page
        ]
        self._model.judge_rows(rows, self._model.sure_ids(condition), condition, ["*"])

        search = Search(self._queries[0], condition, ["note"], limit=50)
        pages = list(client.search_iterator(name, search.point, 20, condition.text, 50, ["note"]))
        hits = [hit for page in pages for hit in page]
        self._model.judge_hits(hits, search, is_exact=all(page.certified for page in pages))

    def verify(self) -> None:
        report, rows = verify(self._client, self._name), self._model.rows
        surplus = self._client.count(self._name) - len(rows)
        expect("verify's verdict", not surplus, report["ok"])
        named = [damage["id"] for damage in report["damaged"]]
        expect("whether verify names repeated keys", bool(surplus), bool(named))
        expect("keys wrongly named", [], [id_ for id_ in named if len(rows[id_]) == 1])

    def copy(self) -> None:
        client, copy = self._client, f"{self._name}_copy"
        if self._untidy.is_attached:
            import_collection(client, copy, self._name, self._untidy.cloud.space.manifold)
        else:
            with TemporaryDirectory() as folder:
                export_collection(client, self._name, path := Path(folder, "rows.parquet"))
                import_files(client, copy, [path])
        self._model.judge_rows(client.query(copy), sorted(self._model.rows), ANY_ROW, ["*"])
        client.drop_collection(copy)

    def build(self) -> None:
        report = self._client.build_spectral(self._name, rank=4)
        expect("rows of the build", len(self._model.rows), report["rows"])

    def _compare_search(self, search: Callable[..., SearchResults], is_exact: bool) -> None:
        untidy = self._untidy
        points, own_ids = self._some_queries()
        shared = untidy.condition()
        conditions = [untidy.condition() if untidy.chance(0.1) else shared for _ in points]
        limit, offset = untidy.one_of(1, 10, 10, 120), untidy.one_of(0, 0, 0, 5)
        radius = untidy.one_of(np.inf, np.inf, untidy.cloud.spread / 2)
        group_by = untidy.one_of(None, None, None, "level", "tenant")
        candidates = untidy.one_of(None, None, None, None, limit + offset + 5)
        names = untidy.one_of(*_OUTPUT_FIELDS)
        results = search(
            None if own_ids else points,
            [condition.text for condition in conditions],
            limit,
            names,
            ids=own_ids or None,
            offset=offset,
            radius=radius,
            group_by_field=group_by,
            candidates=candidates,
        )
        if is_exact and not candidates:
            expect("queries without a proof", 0, int(np.sum(~results.certified)))
        names = [*names, group_by] if group_by else names
        for number, hits in enumerate(results):
            left_out = own_ids[number] if own_ids else None
            options = names, limit, offset, radius, group_by, left_out
            asked = Search(points[number], conditions[number], *options)
            self._model.judge_hits(hits, asked, is_exact=results.certified[number])

    def _some_queries(self) -> tuple[Array, list[Any]]:
        """Points, with their ids if they are stored rows."""
        rows, count = self._model.rows, self._untidy.one_of(1, len(self._queries))
        single = [id_ for id_ in self._untidy.some_ids(count) if len(rows[id_]) == 1]
        if single and self._untidy.chance(0.25):
            return np.array([rows[id_][0].point for id_ in single]), single
        return self._queries[:count], []
