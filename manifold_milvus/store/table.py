"""Requests to any Milvus collection, split so that each stays under the engine's limits."""

import logging
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np

from manifold_milvus.arrays import Array, Id, spans
from manifold_milvus.errors import StoreError
from manifold_milvus.store.connection import (
    LARGEST_REPLY_BYTES,
    MESSAGE_BYTES,
    MOST_ROWS,
    Connection,
)
from manifold_milvus.store.filters import all_of, literal, one_of

Row = dict[str, Any]
# Enough to share a request's cost, few enough to overlap with the next. Lite also scores a whole
# request in one queries × rows array.
_QUERIES_PER_REQUEST = 512
# Lite searches unflushed rows several times more slowly, so writers flush at this many.
UNFLUSHED_ROWS = 1000
# So does a server, but it limits how often it flushes and is slowed by many small segments.
_SERVER_FLUSH_ROWS = 10_000
_SERVER_FLUSH_SECONDS = 60
# For each database and collection: the rows written since this process last flushed, and when.
_backlogs: dict[tuple[str, str], tuple[int, float]] = {}

logger = logging.getLogger(__name__)


def rows_per_reply(row_bytes: int) -> int:
    return int(np.clip(LARGEST_REPLY_BYTES // row_bytes, 1, MOST_ROWS))


@dataclass(frozen=True)
class Table:
    """The rows of a collection that pass ``filter`` and lie in ``partitions``."""

    connection: Connection
    name: str
    key: str = "id"
    filter: str = ""
    partitions: Sequence[str] | None = None

    def query(self, condition: str, fields: Sequence[str], **options: Any) -> list[Row]:
        found = self.connection.read(
            "query",
            self.name,
            filter=all_of(self.filter, condition),
            output_fields=list(fields),
            partition_names=self.partitions,
            **options,
        )
        return list(found)

    def count(self, condition: str = "") -> int:
        return int(self.query(condition, ["count(*)"])[0]["count(*)"])

    def id_pages(self, condition: str = "") -> Iterator[list[Id]]:
        """The matching ids in ascending order."""
        if self.connection.is_lite:
            # Lite walks every row for each request and limits no reply, so one request is best.
            rows = self.query(condition, [self.key], limit=2**31 - 1)
            ids = sorted(row[self.key] for row in rows)
            yield from (ids[page] for page in spans(len(ids), MOST_ROWS))
            return
        after = ""
        while rows := self.query(all_of(condition, after), [self.key], limit=MOST_ROWS):
            ids = sorted(row[self.key] for row in rows)
            yield ids
            after = f"{self.key} > {literal(ids[-1])}"

    def fetch(self, ids: Sequence[Id], fields: Sequence[str], row_bytes: int) -> list[Row]:
        """The rows that exist, in the order of ``ids``."""
        replies = self.connection.together(
            lambda part: self.query(one_of(self.key, ids[part]), fields),
            spans(len(ids), rows_per_reply(row_bytes)),
        )
        found = {row[self.key]: row for rows in replies for row in rows}
        return [found[id_] for id_ in ids if id_ in found]

    def search(
        self,
        field: str,
        vectors: Array,
        count: int,
        params: dict[str, Any],
        fields: Sequence[str] = (),
        hit_bytes: int = 1024,
    ) -> Iterator[Any]:
        """pymilvus's hits for each vector."""
        step = min(
            _QUERIES_PER_REQUEST,
            MESSAGE_BYTES // (4 * vectors.shape[1]),
            LARGEST_REPLY_BYTES // (count * hit_bytes),
            self._queries_that_fit_lite(vectors.shape[1], params["metric_type"]),
        )

        def request(part: slice) -> Any:
            return self.connection.read(
                "search",
                self.name,
                list(vectors[part]),
                anns_field=field,
                limit=count,
                filter=self.filter,
                partition_names=self.partitions,
                search_params=params,
                # Lite returns every field unless one is named.
                output_fields=list(fields) or [self.key],
            )

        return chain.from_iterable(self.connection.pipelined(request, spans(len(vectors), step)))

    def put(self, rows: list[Row], partition: str = "") -> None:
        """Store rows in one request, replacing any with the same key whole.

        A server's insert would store a row twice when pymilvus repeats a request whose answer was
        lost, or when two processes race for a key. Lite's upsert would keep the old row's fields.
        """
        verb = "insert" if self.connection.is_lite else "upsert"
        self.connection.call(verb, self.name, rows, partition_name=partition)

    def delete(self, ids: Sequence[Id], partition: str | None = None) -> None:
        for part in spans(len(ids), MOST_ROWS):
            condition = one_of(self.key, ids[part])
            self.connection.call("delete", self.name, filter=condition, partition_name=partition)
        if ids:
            self.wait_for_writes()  # a session on Milvus 2.3 does not wait for its own deletes

    def wait_for_writes(self) -> None:
        """Return once the server shows every acknowledged write, which one strong read ensures."""
        if not self.connection.is_lite:
            strong = replace(self, connection=self.connection.using(consistency_level="Strong"))
            strong.count()

    def flush(self, *, is_flat: bool = True, wait: bool = True) -> None:
        """Seal recent rows, so that they are indexed and searched at full speed."""
        connection = self.connection
        _backlogs[connection.address, self.name] = 0, time.monotonic()
        if connection.is_lite and not is_flat:
            # Lite indexes in the background and until then scans by L2, which can exhaust memory.
            # Loading waits for the index.
            with connection.lock(""):
                connection.call("release_collection", self.name)
                connection.call("flush", self.name)
                connection.load(self.name)
        else:
            connection.call("flush", self.name, _async=not wait, retry_on_rate_limit=wait)

    def settle(self, written: int, *, is_flat: bool = True) -> None:
        """Count newly written rows, and flush if enough have gathered."""
        key = self.connection.address, self.name
        rows, flushed_at = _backlogs.get(key, (0, float("-inf")))
        _backlogs[key] = rows + written, flushed_at
        if self.connection.is_lite:
            due = rows + written >= UNFLUSHED_ROWS
        else:
            rested = time.monotonic() - flushed_at > _SERVER_FLUSH_SECONDS
            due = rested and rows + written >= _SERVER_FLUSH_ROWS
        try:
            if due:
                self.flush(is_flat=is_flat, wait=False)
        except StoreError as error:
            logger.info("the rows are stored, but were not flushed: %s", error)

    def _queries_that_fit_lite(self, dim: int, metric: str) -> int:
        """Lite's L2 search of unflushed rows allocates queries × rows × dim floats."""
        if self.connection.is_lite and metric == "L2":
            return 2**26 // (UNFLUSHED_ROWS * dim)
        return MOST_ROWS
