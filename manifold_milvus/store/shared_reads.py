"""Strong reads of a few ids each, which concurrent writers make together.

Each waits for the server's clock, and a server lets only about ten wait at once.
"""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future

import numpy as np

from manifold_milvus.arrays import Array, positions
from manifold_milvus.schema import Columns, take
from manifold_milvus.search.ids import ID

_GATHERING_SECONDS = 0.01
_FEW_IDS = 256


class SharedReads:
    """A read begins only after all its callers have come, so it sees what each must see."""

    def __init__(self) -> None:
        self._lock, self._under_way = threading.Lock(), 0
        self._gathering: tuple[list[Array], Future[Columns]] | None = None

    def rows(self, ids: Array, read: Callable[[Array], Columns]) -> Columns:
        if len(ids) > _FEW_IDS:
            return read(ids)
        with self._lock:
            leads = self._gathering is None
            wanted, answer = self._gathering = self._gathering or ([], Future())
            wanted.append(ids)
        if leads:
            self._lead(wanted, answer, read)
        found = answer.result()
        return take(found, positions(ids, found[ID]) >= 0)

    def _lead(
        self, wanted: list[Array], answer: Future[Columns], read: Callable[[Array], Columns]
    ) -> None:
        try:
            try:
                time.sleep(_GATHERING_SECONDS if self._under_way else 0)
            finally:
                with self._lock:
                    self._gathering, self._under_way = None, self._under_way + 1
            answer.set_result(read(np.unique(np.concatenate(wanted))))
        except BaseException as error:
            answer.set_exception(error)
        finally:
            with self._lock:
                self._under_way -= 1
