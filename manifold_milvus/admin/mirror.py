"""Keeping a copy equal to a collection that is being written, and checking it row for row."""

import hashlib
import json
from collections.abc import Callable

import numpy as np

from manifold_milvus.admin.verification import checkable_pages, row_damage
from manifold_milvus.arrays import Array, positions
from manifold_milvus.engine import Scope
from manifold_milvus.errors import InvalidInputError, StoreError
from manifold_milvus.progress import progress
from manifold_milvus.schema import METADATA, Columns, take
from manifold_milvus.search.ids import ID
from manifold_milvus.store.collection import WHOLE_ROWS, Collection
from manifold_milvus.store.layout import PARTITION, STAMP
from manifold_milvus.store.versions import UNKNOWN, Versions, new_stamp
from manifold_milvus.store.writer import requests_for

_LAST_ROUNDS = 3
_MISSED = -1


class Mirror:
    """``heartbeat`` is called after each step, as a sign of life."""

    def __init__(self, target: Collection, heartbeat: Callable[[], None]) -> None:
        self._target, self._heartbeat = target, heartbeat
        self._copied = Versions(target.as_ids(()), np.empty(0, np.int64))
        self._carried = [ID, PARTITION, METADATA, *target.layout.scalars]
        # Without its TTL, so that a row which expires meanwhile is still accounted for.
        self._everything = Scope(target.description)

    def follow(self, source: Collection, scope: Scope | None = None) -> int:
        """Copy and check what has changed since the last call, and say how many rows that was."""
        scope = scope or source.scope()
        current = source.strongly().versions(scope)
        self._heartbeat()
        written, removed = current.since(self._copied)
        is_first = not len(self._copied.ids)
        self._target.delete(removed)
        copies, expected = [written[:0]], [np.empty(0, np.uint64)]
        stamps = [np.empty(0, np.int64)]
        with progress("copying", len(written)) as advance:
            for rows in source.strongly().pages(WHOLE_ROWS, scope, [PARTITION], written):
                copies.append(rows[ID])
                stamps.append(rows[STAMP])
                expected.append(self._copy(source, rows, new=is_first))
                advance(len(rows[ID]))
                self._heartbeat()
        ids, found = np.concatenate(copies), np.concatenate(stamps)
        self._check(ids, np.concatenate(expected))

        # A row that had gone, or that came in another version, is left to the next round.
        is_as_listed = (found == UNKNOWN) | (found == current.stamps[positions(current.ids, ids)])
        missed = written[positions(ids[is_as_listed], written) < 0]
        current.stamps[positions(current.ids, missed)] = _MISSED
        self._copied = current
        return len(written) + len(removed)

    def finish(self, source: Collection) -> None:
        """The last round, with writers waiting. It raises unless both then hold the same rows."""
        for _ in range(_LAST_ROUNDS):
            scope = source.scope()
            self.follow(source, scope)
            ids, stamps = self._copied
            counted = source.count(scope)
            is_whole = counted == len(ids) or counted == source.count_among(ids, scope)
            is_copied = _MISSED not in stamps and self._target.count(self._everything) == len(ids)
            if is_whole and is_copied:
                return
        raise StoreError(
            f"the copy has other rows than the {counted} of the original, which is unchanged; "
            "stop any writes through plain pymilvus, and run it again"
        )

    def _copy(self, source: Collection, rows: Columns, *, new: bool) -> Array:
        target, points = self._target, source.layout.points(rows)
        if problems := target.manifold.problems(points):
            row, problem = min(problems.items())
            raise InvalidInputError(f"the stored point of id {rows[ID].tolist()[row]!r} {problem}")
        # A row keeps its stamp, and with it its age.
        columns = {name: rows[name] for name in self._carried} | target.layout.point_columns(points)
        columns[STAMP] = np.where(rows[STAMP] == UNKNOWN, new_stamp(), rows[STAMP])
        digests, lengths = self._digests(points, rows)
        sizes = lengths + target.layout.point_bytes + 4 * target.layout.vector_dim
        for part in requests_for(sizes):
            target.put(take(columns, part), new=new)
        target.backlog.rows += len(points)
        capabilities = target.engine.capabilities
        if target.backlog.is_due(capabilities) and not capabilities.flush_seconds:
            target.flush(wait=False)
        return digests

    def _check(self, ids: Array, expected: Array) -> None:
        target, found = self._target, [expected[:0]]
        with progress("checking the copy", len(ids)) as advance:
            for rows in checkable_pages(target, ids, self._everything):
                if damage := next(row_damage(target, rows), None):
                    id_, problem = damage
                    raise StoreError(
                        f"in the copy, id {id_!r} {problem}. The original is unchanged"
                    )
                found.append(self._digests(target.layout.points(rows), rows)[0])
                advance(len(rows[ID]))
                self._heartbeat()
        if not np.array_equal(np.concatenate(found), expected):
            raise StoreError("the copy differs from the original, which is unchanged; try again")

    def _digests(self, points: Array, rows: Columns) -> tuple[Array, Array]:
        """A hash of each row, and the length of its text."""
        values = zip(*(rows[name].tolist() for name in self._carried), strict=True)
        texts = [_canonical_json(row).encode() for row in values]
        hashes = (
            hashlib.blake2b(packed.tobytes() + text, digest_size=8).digest()
            for packed, text in zip(self._target.manifold.pack(points), texts, strict=True)
        )
        return np.frombuffer(b"".join(hashes), np.uint64), np.fromiter(map(len, texts), int)


_canonical_json = json.JSONEncoder(sort_keys=True).encode
