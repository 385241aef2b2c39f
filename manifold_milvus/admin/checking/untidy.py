"""A collection as users have them, drawn from a seed, and the things that happen to it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any

import numpy as np

from manifold_milvus.admin.checking.conditions import (
    ANY_ROW,
    LEVELS,
    TENANTS,
    Condition,
    Fields,
    any_condition,
)
from manifold_milvus.admin.checking.model import Model, Row, expect
from manifold_milvus.admin.checking.spaces import EUCLIDEAN, SPACES, SPHERE, Cloud
from manifold_milvus.admin.reindexing import reindex
from manifold_milvus.arrays import Array, Id
from manifold_milvus.client import ManifoldClient
from manifold_milvus.errors import RefusedError
from manifold_milvus.schema import Description, Field, IndexInfo


class UntidyCollection(ABC):
    """What both kinds share. Each edit changes the collection and its ``model`` alike."""

    is_attached = False
    has_tags = True

    def __init__(self, client: ManifoldClient, name: str, rng: np.random.Generator) -> None:
        self.client, self.name, self.rng = client, name, rng
        self._engine, self._serials = client.catalog.engine, count()
        self.has_text_ids = self.chance(0.4)
        self._has_partition_key = self.chance(0.3)
        self._has_shards = self.chance(0.3) and self._engine.capabilities.distributed
        self.cloud, self.model = self._create()
        for _ in range(rng.integers(1, 3)):
            self.add()
            self.seal()
        self.add()

    def chance(self, probability: float) -> bool:
        return bool(self.rng.random() < probability)

    def one_of(self, *choices: Any) -> Any:
        return choices[self.rng.integers(len(choices))]

    def some_ids(self, most: int) -> list[Id]:
        """A run of those that were added together, or a scattered few."""
        ids = list(self.model.rows)
        if self.chance(0.5):
            return ids[-most:]
        return [ids[row] for row in self.rng.permutation(len(ids))[:most]]

    def condition(self) -> Condition:
        return any_condition(self.rng, self.has_tags) if self.chance(0.6) else ANY_ROW

    def points(self, count: int) -> Array:
        return self.cloud.points(count)

    def edits(self) -> list[Callable[[], None]]:
        return [self.add, self.seal, self.replace, self.edit, self.repeat, self.delete]

    def add(self) -> None:
        # They are not in the order of their arrival, so segments interleave.
        numbers = self.rng.integers(-(10**6), 10**9, self.rng.integers(100, 600)).tolist()
        ids = dict.fromkeys(f"row {n}" if self.has_text_ids else n for n in numbers)
        self._store("insert", [id_ for id_ in ids if id_ not in self.model.rows])

    def seal(self) -> None:
        self._engine.flush(self.name)

    def replace(self) -> None:
        self._store("upsert", self.some_ids(40))

    def edit(self) -> None:
        """Another tool moves rows to other tenants, and leaves their points as they are."""
        self._rewrite("upsert", self.some_ids(300), self._fields)

    def repeat(self) -> None:
        """A job is run again, and inserts its rows once more."""
        ids = self.some_ids(400)
        for _ in range(self.one_of(1, 1, 4)):
            self._rewrite("insert", ids, lambda _: {"note": f"note {next(self._serials)}"})

    def delete(self) -> None:
        ids = self.some_ids(len(self.model.rows) // 8)
        self._plainly("delete", ids=ids)
        for id_ in ids:
            del self.model.rows[id_]
        self.client.count(self.name, consistency_level="Strong")  # an old server dates no delete

    @abstractmethod
    def _create(self) -> tuple[Cloud, Model]: ...

    @abstractmethod
    def _send(self, verb: str, rows: dict[Id, Row]) -> None:
        """Insert or upsert them."""

    def _store(self, verb: str, ids: list[Id]) -> None:
        points = self.points(len(ids))
        rows = {id_: Row(point, self._fields(id_)) for id_, point in zip(ids, points, strict=True)}
        self._send(verb, rows)
        for id_, row in rows.items():
            self.model.rows[id_] = (
                [*self.model.rows.get(id_, []), row] if verb == "insert" else [row]
            )

    def _fields(self, id_: Id) -> Fields:
        level, tag = self.rng.integers(LEVELS, size=2).tolist()
        fields = {"tenant": self.one_of(*TENANTS), "level": level}
        fields["note"] = f"note {next(self._serials)}"
        return fields | {"tag": tag} if self.has_tags and str(id_)[-1] > "2" else fields

    def _rewrite(self, verb: str, ids: list[Id], changes: Callable[[Id], Fields]) -> None:
        """Read rows through plain pymilvus, change some fields, and write them back."""
        found = self._plainly("query", ids=ids, output_fields=["*"], consistency_level="Strong")
        stored = {row["id"]: dict(row) for row in found}
        edited = {id_: changes(id_) for id_ in ids if id_ in stored}
        if edited:
            self._plainly(verb, data=[stored[id_] | fields for id_, fields in edited.items()])
        for id_, fields in edited.items():
            copies = self.model.rows[id_]
            read = next(copy for copy in copies if copy.fields["note"] == stored[id_]["note"])
            written = Row(read.point, read.fields | fields)
            self.model.rows[id_] = [*copies, written] if verb == "insert" else [written]

    def _plainly(self, verb: str, **arguments: Any) -> Any:
        method = getattr(self.client.milvus, verb)
        request = partial(method, self.name, timeout=self._engine.timeout, **arguments)
        return self._engine.call(verb.title(), self.name, request)


class OwnCollection(UntidyCollection):
    def edits(self) -> list[Callable[[], None]]:
        edits = [*super().edits(), self.delete_by_filter]
        return [*edits, self.reindex] if self._engine.capabilities.renames_safely else edits

    def delete_by_filter(self) -> None:
        condition = any_condition(self.rng, self.has_tags)
        ids = self.model.sure_ids(condition)
        if len(ids) < len(self.model.rows) / 2:
            deleted = self.client.delete(self.name, filter=condition.text)
            expect(f"rows deleted by {condition.text}", len(ids), deleted["delete_count"])
            for id_ in ids:
                del self.model.rows[id_]

    def reindex(self) -> None:
        """While another tool edits rows. An edit that is refused must not happen either."""
        batches = np.array(self.some_ids(300), object).reshape(-1, 1)
        with ThreadPoolExecutor(1) as pool:
            work = pool.submit(reindex, self.client, self.name)
            for ids in batches.tolist():
                with suppress(RefusedError):  # the collection may be between its two names
                    self._rewrite("upsert", ids, self._fields)
                if wait([work], 0.01).done:
                    break
            work.result()

    def _create(self) -> tuple[Cloud, Model]:
        space = self.one_of(*SPACES)
        cloud, elsewhere = Cloud(space, self.rng), Cloud(space, self.rng)
        self.client.create_collection(
            self.name,
            space.manifold,
            self.one_of(None, cloud.points(200), cloud.points(2), elsewhere.points(50)),
            id_type=str if self.has_text_ids else int,
            fields={"tenant": str, "level": int},
            partition_key="tenant" if self._has_partition_key else None,
            num_shards=2 if self._has_shards else None,
        )
        return cloud, Model(space)

    def _send(self, verb: str, rows: dict[Id, Row]) -> None:
        points, fields = zip(*rows.values(), strict=True)
        getattr(self.client, verb)(self.name, np.array(points), list(rows), list(fields))


class OthersCollection(UntidyCollection):
    """One that plain pymilvus fills, and that is attached."""

    is_attached = True

    def points(self, count: int) -> Array:
        points = self.cloud.points(count)
        if self._metric == "COSINE":
            points *= self.rng.uniform(0.1, 10, (count, 1))
        return points.astype(np.float32).astype(float)

    def edits(self) -> list[Callable[[], None]]:
        return [*super().edits(), self.embed_again]

    def embed_again(self) -> None:
        """Rows are inserted once more, with other vectors and fields."""
        self._store("insert", self.some_ids(200))

    def _create(self) -> tuple[Cloud, Model]:
        self._metric, self.has_tags = self.one_of("L2", "L2", "COSINE", "IP"), self.chance(0.5)
        space = EUCLIDEAN if self._metric == "L2" else SPHERE
        text: Any = {"type": "VARCHAR", "params": {"max_length": "64"}}
        key: Any = text if self.has_text_ids else {"type": "INT64"}
        fields = (
            Field(name="id", primary=True, **key),
            Field.of("vector", "FLOAT_VECTOR", dim=space.manifold.point_shape[0]),
            Field(name="tenant", partition_key=self._has_partition_key, **text),
            Field(name="level", type="INT64"),
            Field(name="note", **text),
        )
        shards = 2 if self._has_shards else 1
        self._engine.create(Description(self.name, fields, dynamic=self.has_tags, shards=shards))
        index = IndexInfo(field="vector", type="FLAT", metric=self._metric)
        self._engine.create_index(self.name, index)
        self._engine.load(self.name)
        return Cloud(space, self.rng), Model(space, has_scores=True)

    def _send(self, verb: str, rows: dict[Id, Row]) -> None:
        data = [{"id": id_, "vector": row.point, **row.fields} for id_, row in rows.items()]
        self._plainly(verb, data=data)
        if not self.model.rows:  # under IP, its vectors must show that they have unit length
            self.client.attach(self.name)
