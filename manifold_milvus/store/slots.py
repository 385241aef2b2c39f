"""The small integers that stand for a collection's rows during one search."""

from collections import defaultdict
from itertools import count

import numpy as np

from manifold_milvus.arrays import Array, Id
from manifold_milvus.schema import Columns
from manifold_milvus.store.versions import UNKNOWN


class Slots:
    """``ids``, ``stamps`` and the columns of ``fields`` have an entry for each slot.

    The stamp is the one last seen, and the fields are those first seen.
    """

    def __init__(self, no_ids: Array) -> None:
        self.ids, self.stamps = no_ids, np.empty(0, np.int64)
        self.fields: Columns = {}
        self._has_fields = np.empty(0, bool)
        # Those that were seen with two stamps, or with two values of a field.
        self.rewritten: set[int] = set()
        self._slot_of: defaultdict[Id, int] = defaultdict(count().__next__)

    def __len__(self) -> int:
        return len(self._slot_of)

    def of(self, ids: Array) -> Array:
        """The slot of each id. One that is new gets the next."""
        slots = np.fromiter(map(self._slot_of.__getitem__, ids.tolist()), int, len(ids))
        if len(self) > len(self.ids):
            self.ids = padded(self.ids, len(self), 0)
            self.ids[slots] = ids
            self.stamps = padded(self.stamps, len(self), UNKNOWN)
        return slots

    def places_in(self, slots: Array) -> Array:
        """For every slot: where it last stands among these, or −1."""
        places = np.full(len(self), -1)
        places[slots] = np.arange(len(slots))
        return places

    def note_stamps(self, slots: Array, stamps: Array) -> Array:
        """Remember these, and return the slots that had another."""
        former, is_known = self.stamps[slots], stamps != UNKNOWN
        changed: Array = slots[is_known & (former != UNKNOWN) & (former != stamps)]
        self.rewritten.update(changed.tolist())
        self.stamps[slots] = np.where(is_known, stamps, former)
        return changed

    def have_fields(self, slots: Array) -> Array:
        self._has_fields = padded(self._has_fields, len(self), False)
        return np.asarray(self._has_fields[slots])

    def keep_fields(self, slots: Array, fields: Columns) -> None:
        """Of slots that have none yet."""
        (new,) = (~self.have_fields(slots)).nonzero()
        for name, column in fields.items():
            self.fields[name] = padded(self.fields.get(name, column[:0]), len(self), 0)
            self.fields[name][slots[new]] = column[new]
        self._has_fields[slots] = True

    def compare_fields(self, slots: Array, fields: Columns) -> None:
        """Note the slots whose kept fields differ from these."""
        (known,) = self.have_fields(slots).nonzero()
        for name in fields.keys() & self.fields.keys():
            former, latest = self.fields[name][slots[known]], fields[name][known]
            differs = (former != latest) & (former == former)  # NaN differs from itself
            self.rewritten.update(slots[known[differs.nonzero()[0]]].tolist())


def padded(values: Array, length: int, filler: int) -> Array:
    if len(values) == length:
        return values
    longer = np.full((length, *values.shape[1:]), filler, values.dtype)
    longer[: len(values)] = values
    return longer
