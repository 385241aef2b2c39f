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
from manifold_milvus.search.projection import Projection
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
        # Of the rows that were copied: their stamps, and digests of all that they held.
        self._copied = self._contents = Versions(target.as_ids(()), np.empty(0, np.int64))
        self._carried = [ID, PARTITION, METADATA, *target.layout.scalars]

    @property
    def _everything(self) -> Scope:
        """Without the TTL, so that a row which expires meanwhile is still accounted for."""
        return Scope(self._target.description)

    def follow(self, source: Collection) -> int:
        """Copy and check the rows that have new stamps, and say how many that was."""
        scope = source.scope()
        current = source.strongly().versions(scope)
        self._heartbeat()
        written, removed = current.since(self._copied)
        ids, found = self._apply(source, scope, written, removed)

        # A row that had gone, or that came in another version, is left to the next round.
        is_as_listed = (found == UNKNOWN) | (found == current.stamps[positions(current.ids, ids)])
        missed = written[positions(ids[is_as_listed], written) < 0]
        current.stamps[positions(current.ids, missed)] = _MISSED
        self._copied = current
        return len(written) + len(removed)

    def finish(self, source: Collection) -> None:
        """The last round, with this library's writers waiting."""
        for _ in range(_LAST_ROUNDS):
            self.follow(source)
            if _MISSED not in self._copied.stamps:
                break
        if (counted := self._target.count(self._everything)) != len(self._contents.ids):
            raise StoreError(
                f"the copy has {counted} rows where {len(self._contents.ids)} were copied; the "
                "original is unchanged, so run it again"
            )

    def notice_edits(self, source: Collection) -> None:
        """Have the next round copy the rows that another tool has edited without a new stamp."""
        edited, _ = self._contents_of(source.strongly(), source.scope()).since(self._contents)
        self._copied.stamps[positions(edited, self._copied.ids) >= 0] = _MISSED

    def catch_up(self, retired: Collection, frozen_successor: Callable[[], Collection]) -> None:
        """After the swap, bring over what other tools wrote to the original in its last moments."""
        scope = retired.scope()
        written, removed = self._contents_of(retired.strongly(), scope).since(self._contents)
        if not len(written) + len(removed):
            return
        self._target = frozen_successor()
        # A row that has been written to the successor as well has its later version there.
        latest, ids = self._target.strongly(), np.concatenate([written, removed])
        stamped = latest.fetch(ids, Projection(), self._everything)
        restamped = Versions(stamped[ID], stamped[STAMP]).since(self._copied)[0]
        unstamped = self._copied.ids[self._copied.stamps == UNKNOWN]
        edits = self._contents_of(latest, self._everything, ids).since(self._contents)
        later = np.concatenate([restamped[positions(unstamped, restamped) < 0], *edits])
        written, removed = (some[positions(later, some) < 0] for some in (written, removed))
        self._apply(retired, scope, written, removed)

    def _apply(self, source: Collection, scope: Scope, written: Array, removed: Array) -> Versions:
        """Copy and delete rows, and give the stamps with which the former were found."""
        is_first = not len(self._contents.ids) and self._target.name != source.name
        self._target.delete(removed)
        copies, stamps, digests = [written[:0]], [np.empty(0, np.int64)], [np.empty(0, np.int64)]
        with progress("copying", len(written)) as advance:
            for rows in source.strongly().pages(WHOLE_ROWS, scope, [PARTITION], written):
                copies.append(rows[ID])
                stamps.append(rows[STAMP])
                digests.append(self._copy(source, rows, new=is_first))
                advance(len(rows[ID]))
                self._heartbeat()
        ids, expected = np.concatenate(copies), np.concatenate(digests)
        self._check(ids, expected)

        is_kept = positions(np.concatenate([ids, removed]), self._contents.ids) < 0
        kept_ids, kept_digests = (column[is_kept] for column in self._contents)
        self._contents = Versions(np.append(kept_ids, ids), np.append(kept_digests, expected))
        return Versions(ids, np.concatenate(stamps))

    def _contents_of(self, source: Collection, scope: Scope, ids: Array | None = None) -> Versions:
        found, digests = [source.as_ids(())], [np.empty(0, np.int64)]
        for rows in source.pages(WHOLE_ROWS, scope, [PARTITION], ids):
            found.append(rows[ID])
            digests.append(self._digests(source.layout.points(rows), rows)[0])
            self._heartbeat()
        return Versions(np.concatenate(found), np.concatenate(digests))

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
        return np.frombuffer(b"".join(hashes), np.int64), np.fromiter(map(len, texts), int)


_canonical_json = json.JSONEncoder(sort_keys=True).encode
