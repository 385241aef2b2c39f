"""Keeping a copy equal to a collection that is being written, and checking it row for row."""

import json
from collections.abc import Callable

import numpy as np

from manifold_milvus.admin.verification import checkable_pages, row_damage
from manifold_milvus.arrays import Array, digests, positions
from manifold_milvus.engine import Scope
from manifold_milvus.errors import InvalidInputError, InvalidPointError, StoreError
from manifold_milvus.schema import METADATA, Columns, take
from manifold_milvus.search.ids import ID
from manifold_milvus.store.collection import WHOLE_ROWS, Collection
from manifold_milvus.store.layout import PARTITION, STAMP
from manifold_milvus.store.versions import UNKNOWN, Versions, new_stamps, with_fields
from manifold_milvus.store.writer import requests_for


class Mirror:
    """``heartbeat`` is called after each step, as a sign of life."""

    def __init__(self, target: Collection, heartbeat: Callable[[], None]) -> None:
        self._target, self._heartbeat = target, heartbeat
        # The versions of the rows that were copied, as the source had them and as the copy has.
        self._originals = self._copies = target.no_versions
        self._is_empty = True
        self._carried = [ID, PARTITION, METADATA, *target.layout.scalars]

    def follow(self, source: Collection) -> int:
        """Copy and check what has changed since the last call, and say how many rows that was."""
        source = source.strongly()
        if self._is_empty:
            written, removed = source.ids(), self._originals.ids
        else:
            written, removed = self._versions(source, source.scope()).since(self._originals)
        self._apply(source, written, removed)
        return len(written) + len(removed)

    def finish(self, source: Collection) -> None:
        """The last round before the swap, while this library's writers wait."""
        self.follow(source)
        source.require_no_strays()
        if (counted := self._target.count(self._everything)) != len(self._copies.ids):
            raise StoreError(
                f"the copy has {counted} rows where {len(self._copies.ids)} were copied; the "
                "original is unchanged, so run it again"
            )

    def catch_up(self, original: Collection, successor: Collection) -> None:
        """After the swap, bring over what other tools wrote to the original in its last moments."""
        original, self._target = original.strongly(), successor
        written, removed = self._versions(original, original.scope()).since(self._originals)
        # A row that has been written to the successor as well has its later version there.
        ids = np.concatenate([written, removed])
        now = self._versions(successor.strongly(), self._everything, ids)
        later = np.concatenate(now.since(self._copies))
        self._apply(original, *(some[positions(later, some) < 0] for some in (written, removed)))

    @property
    def _everything(self) -> Scope:
        """Without the TTL, so that a row which expires meanwhile is still accounted for."""
        return Scope(self._target.description)

    def _versions(self, source: Collection, scope: Scope, ids: Array | None = None) -> Versions:
        return source.edits(scope, [PARTITION], ids, self._heartbeat)

    def _apply(self, source: Collection, written: Array, removed: Array) -> None:
        is_first, self._is_empty = self._is_empty, False
        self._target.delete(removed)
        originals, hashes = [source.no_versions], [np.empty(0, np.int64)]
        for rows in source.pages(WHOLE_ROWS, extra=[PARTITION], ids=written, task="copying"):
            originals.append(source.edits_of(rows, [PARTITION]))
            hashes.append(self._copy(source, rows, new=is_first))
            self._heartbeat()
        copied = Versions.joined(originals)
        copies = self._checked(copied.ids, np.concatenate(hashes))
        self._originals = Versions.joined([self._originals.without(copied.ids, removed), copied])
        self._copies = Versions.joined([self._copies.without(copied.ids, removed), copies])

    def _copy(self, source: Collection, rows: Columns, *, new: bool) -> Array:
        target = self._target
        try:
            points = target.manifold.validate(source.layout.points(rows))
        except InvalidPointError as error:
            id_ = rows[ID].tolist()[error.index]
            raise InvalidInputError(f"the stored point of id {id_!r} {error.problem}") from None
        # A row keeps its stamp, and with it its age.
        columns = {name: rows[name] for name in self._carried} | target.layout.point_columns(points)
        columns[STAMP] = np.where(rows[STAMP] == UNKNOWN, new_stamps(len(points)), rows[STAMP])
        hashes, lengths = self._digests(points, rows)
        sizes = lengths + target.layout.point_bytes + 4 * target.layout.vector_dim
        for part in requests_for(sizes):
            target.put(take(columns, part), new=new)
        target.backlog.rows += len(points)
        capabilities = target.engine.capabilities
        if target.backlog.is_due(capabilities) and not capabilities.flush_seconds:
            target.flush(wait=False)
        return hashes

    def _checked(self, ids: Array, expected: Array) -> Versions:
        target, found, versions = self._target, [expected[:0]], [self._target.no_versions]
        for rows in checkable_pages(target, ids, self._everything):
            if damage := next(row_damage(target, rows), None):
                id_, problem = damage
                raise StoreError(f"in the copy, id {id_!r} {problem}. The original is unchanged")
            found.append(self._digests(target.layout.points(rows), rows)[0])
            versions.append(target.edits_of(rows, [PARTITION]))
            self._heartbeat()
        if not np.array_equal(np.concatenate(found), expected):
            raise StoreError("the copy differs from the original, which is unchanged; try again")
        return Versions.joined(versions)

    def _digests(self, points: Array, rows: Columns) -> tuple[Array, Array]:
        """A hash of each row, and the length of its text."""
        values = zip(*(rows[name].tolist() for name in self._carried), strict=True)
        texts = [_canonical_json(row).encode() for row in values]
        hashes = with_fields(digests(self._target.manifold.pack(points)), texts)
        return hashes, np.fromiter(map(len, texts), int)


_canonical_json = json.JSONEncoder(sort_keys=True).encode
