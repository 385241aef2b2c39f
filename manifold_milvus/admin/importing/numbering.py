"""Ids for the rows of files that have none, so that no file is stored twice.

A property remembers each file's range of ids under its checksum, which lets an interrupted import
run again. A mended file has another checksum, and is known by the points that it still shares.
"""

import hashlib
import random
import time
from collections import defaultdict
from collections.abc import Sequence
from operator import methodcaller
from pathlib import Path

import numpy as np

from manifold_milvus.arrays import Array, Id, draw
from manifold_milvus.errors import DuplicateIdError
from manifold_milvus.manifolds import Manifold
from manifold_milvus.search.ids import ID, LOWEST_GENERATED_ID, converted, is_whole
from manifold_milvus.search.projection import Projection
from manifold_milvus.store.collection import Collection
from manifold_milvus.store.writer import Writer

_RANGE_PROPERTY = "manifold_milvus.import."
_PROBES = 16
_INVALID = 0


def next_free(ids: Sequence[Id]) -> int:
    """The number after the largest of these ids, leaving generated ones aside."""
    numbers = (int(id_) for id_ in ids if is_whole(id_))
    return 1 + max((n for n in numbers if 0 <= n < LOWEST_GENERATED_ID), default=-1)


def point_hashes(manifold: Manifold, points: Array) -> Array:
    """A hash of each point as it is stored, without ``arrays.digests``'s call for each row.

    It is odd, which keeps 0 for a row that is not valid.
    """
    words = np.ascontiguousarray(manifold.pack(points)).view(np.uint64)
    factors = np.random.default_rng(0).integers(0, 2**63, words.shape[1], np.uint64) * 2 + 1
    mixed = (words ^ (words >> 32)) * factors
    return np.asarray((mixed ^ (mixed >> 29)).sum(axis=1) | 1)


def assign_ids(
    collection: Collection, files: dict[Path, Array], part: str, lowest: int, may_replace: bool
) -> dict[Path, Array]:
    """The ids for each file's rows, given their digests, with 0 for a row that is not valid."""
    ranges, keys = _reserved(collection), {path: _range_key(path, part) for path in files}
    firsts: dict[str, Path] = {}
    for path, key in keys.items():
        if (first := firsts.setdefault(key, path)) != path:
            raise DuplicateIdError(f"{path} is a copy of {first}; leave one out")
    unknown = [path for path in files if keys[path] not in ranges]
    ids = {path: np.full(len(digests), -1) for path, digests in files.items()}
    if unknown:
        stored = collection.strongly().ids().tolist()
        lowest = max(lowest, next_free(stored))
        first_ids = range(max(map(len, files.values())))  # which the rows may have been given
        earlier = _EarlierFiles(collection, list(ranges.values()) or [first_ids], stored)
        for path in unknown:
            if (reused := earlier.ids_for(path, files[path], may_replace)) is not None:
                ids[path], keys[path] = reused, f"{keys[path]}.{len(ranges)}"
    counts = {keys[path]: int((ids[path] < 0).sum()) for path in unknown}
    ranges = _reserve(collection, {key: count for key, count in counts.items() if count}, lowest)
    for path, numbers in ids.items():
        if (open_rows := numbers < 0).any():
            numbers[open_rows] = ranges[keys[path]].start + np.arange(open_rows.sum())
    return ids


class _EarlierFiles:
    """The stored rows of each range, with a few of their digests as a probe."""

    def __init__(
        self, collection: Collection, ranges: list[range], stored: list[int | str]
    ) -> None:
        self._collection, self._ranges = collection, ranges
        numbers = np.sort(np.array([int(id_) for id_ in stored if is_whole(id_)], int))
        self._members = [numbers[slice(*numbers.searchsorted([r.start, r.stop]))] for r in ranges]
        probes = [members[draw(len(members), _PROBES)] for members in self._members]
        found = self._digests(np.concatenate([numbers[:0], *probes]))
        self._probes = [
            np.array([found.get(n, 1) for n in ids.tolist()], np.uint64) for ids in probes
        ]

    def ids_for(self, path: Path, digests: Array, may_replace: bool) -> Array | None:
        """If this is a new version of an earlier file: its rows' ids, and −1 for new rows."""
        related = [
            number
            for number, probe in enumerate(self._probes)
            if len(probe) and np.isin(probe, digests).mean() >= 0.25
        ]
        if not related:
            return None
        stored = self._digests(np.concatenate([self._members[number] for number in related]))
        holders = defaultdict(list)
        for id_, digest in reversed(stored.items()):
            holders[digest].append(id_)
        # Distinct points, so that files of few values do not pass for each other.
        shared = len(holders.keys() & set(digests.tolist()))
        is_revision = shared >= len(stored) / 2 or (shared >= len(stored) / 4 and shared >= 2)
        if not is_revision:
            return None
        ids = np.array([holders[m].pop() if holders.get(m) else -1 for m in digests.tolist()], int)

        # A mended row takes the id that follows its predecessor's, if no other row has it.
        taken, ranges = set(ids.tolist()), [self._ranges[number] for number in related]
        for row in np.flatnonzero(ids < 0).tolist():
            guess = int(ids[row - 1]) + 1 if row else min(r.start for r in ranges)
            if guess in taken or (row and ids[row - 1] < 0) or not any(guess in r for r in ranges):
                continue
            if guess in stored and digests[row] != _INVALID and not may_replace:
                raise DuplicateIdError(
                    f"{path} is a changed copy of a file that was imported before, and its row "
                    f"{row} differs from the stored id {guess}; pass `--upsert` to replace such "
                    "rows, or --ids to store the file as new rows"
                )
            ids[row] = guess
            taken.add(guess)
        return ids

    def _digests(self, numbers: Array) -> dict[int, int]:
        collection, found = self._collection, dict[int, int]()
        ids = collection.as_ids(converted(numbers.tolist(), collection.spec.id_type))
        for rows in collection.pages(Projection(point=True), ids=ids):
            digests = point_hashes(collection.manifold, collection.layout.points(rows))
            found |= dict(zip(map(int, rows[ID].tolist()), digests.tolist(), strict=True))
        return found


def _reserved(collection: Collection) -> dict[str, range]:
    return {
        key: range(*map(int, value.split(":")))
        for key, value in collection.reopened().properties.items()
        if key.startswith(_RANGE_PROPERTY)
    }


def _reserve(collection: Collection, wanted: dict[str, int], lowest: int) -> dict[str, range]:
    """All ranges, after adding one of each wanted length."""
    ranges = _reserved(collection)
    wanted = {key: count for key, count in wanted.items() if key not in ranges}
    while wanted:
        start = max([lowest, *(taken.stop for key, taken in ranges.items() if key not in wanted)])
        claims, first = {}, start
        for key, count in wanted.items():
            claims[key], start = f"{start}:{start + count}", start + count
        Writer(collection).change(methodcaller("set_properties", claims))
        ranges = _reserved(collection)
        rivals = (taken for key, taken in ranges.items() if key not in wanted)
        if not any(taken.start < start and first < taken.stop for taken in rivals):
            break
        time.sleep(random.random())  # another import claimed the same numbers at the same moment
    return ranges


def _range_key(path: Path, part: str) -> str:
    with path.open("rb") as stream:
        digest = hashlib.file_digest(stream, lambda: hashlib.sha256(part.encode()))
    return _RANGE_PROPERTY + digest.hexdigest()[:16]
