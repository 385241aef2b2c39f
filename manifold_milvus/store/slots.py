"""The small integers that stand for a collection's rows during one search."""

from collections import defaultdict
from itertools import count

import numpy as np

from manifold_milvus.arrays import Array, Id, padded
from manifold_milvus.schema import Columns
from manifold_milvus.store.versions import UNKNOWN


class Slots:
    """Each array, and each column of ``fields``, has an entry for each slot.

    The stamp is the one last seen, and the fields are those first seen.
    """

    def __init__(self, no_ids: Array) -> None:
        self.ids, self.stamps = no_ids, np.empty(0, np.int64)
        # Where its point is in the cache, or −1.
        self.point_rows = np.empty(0, int)
        self.fields: Columns = {}
        self.has_fields = np.empty(0, bool)
        # Those that were seen with two stamps, or with two values of a field.
        self.rewritten: set[int] = set()
        self._slot_of: defaultdict[Id, int] = defaultdict(count().__next__)

    def of(self, ids: Array) -> Array:
        """The slot of each id. One that is new gets the next."""
        slots = np.fromiter(map(self._slot_of.__getitem__, ids.tolist()), int, len(ids))
        if (length := len(self._slot_of)) > len(self.ids):
            self.ids = padded(self.ids, length, 0)
            self.ids[slots] = ids
            self.stamps = padded(self.stamps, length, UNKNOWN)
            self.point_rows = padded(self.point_rows, length, -1)
            self.has_fields = padded(self.has_fields, length, False)
        return slots

    def places_in(self, slots: Array) -> Array:
        """For every slot: where it last stands among these, or −1."""
        places = np.full(len(self.ids), -1)
        places[slots] = np.arange(len(slots))
        return places

    def note_stamps(self, slots: Array, stamps: Array) -> None:
        """A slot that had another stamp loses its point."""
        former, is_known = self.stamps[slots], stamps != UNKNOWN
        changed = slots[is_known & (former != UNKNOWN) & (former != stamps)]
        self.rewritten.update(changed.tolist())
        self.point_rows[changed] = -1
        self.stamps[slots] = np.where(is_known, stamps, former)

    def keep_fields(self, slots: Array, fields: Columns) -> None:
        """Of slots that have none yet."""
        (new,) = (~self.has_fields[slots]).nonzero()
        for name, column in fields.items():
            self.fields[name] = padded(self.fields.get(name, column[:0]), len(self.ids), 0)
            self.fields[name][slots[new]] = column[new]
        self.has_fields[slots] = True

    def compare_fields(self, slots: Array, fields: Columns) -> None:
        """Note the slots whose kept fields differ from these."""
        (known,) = self.has_fields[slots].nonzero()
        for name in fields.keys() & self.fields.keys():
            former, latest = self.fields[name][slots[known]], fields[name][known]
            differs = (former != latest) & (former == former)  # NaN differs from itself
            self.rewritten.update(slots[known[differs.nonzero()[0]]].tolist())
