"""Every error that the library raises on purpose."""

from collections.abc import Sequence


class ManifoldMilvusError(Exception):
    """Base class of the library's errors."""


class InvalidInputError(ManifoldMilvusError, ValueError):
    """An argument, id, metadata value or file that cannot be used. Nothing was written."""


class InvalidPointError(InvalidInputError):
    """A point that is not on its manifold. ``index`` is the first bad row."""

    def __init__(self, index: int, problem: str) -> None:
        super().__init__(index, problem)
        self.index = index
        self.problem = problem

    def __str__(self) -> str:
        return f"row {self.index} {self.problem}"


class DuplicateIdError(InvalidInputError):
    """An id that is already stored, or that occurs twice in one batch."""


class ConvergenceError(ManifoldMilvusError, ArithmeticError):
    """An iteration found no answer, and no approximation is passed off as one."""


class CollectionError(ManifoldMilvusError):
    """A collection that is not in the state that the call needs."""


class CollectionNotFoundError(CollectionError):
    """No collection or alias has this name."""


class CollectionExistsError(CollectionError):
    """The name is taken."""


class CollectionBusyError(CollectionError):
    """A reindex holds the collection, so writes are refused."""


class SpecError(CollectionError):
    """The collection is not ours, is in a newer format, or has a damaged spec."""


class DamagedSpecError(SpecError):
    """The spec does not match its checksum. A reindex with the manifold rebuilds it."""


class StoreError(ManifoldMilvusError):
    """Milvus refused a request or could not be reached."""


class PartialWriteError(StoreError):
    """A write failed part-way.

    ``stored`` ids were acknowledged, ``uncertain`` ids were in flight, and the rest of the batch
    was never sent. Upserting the batch again is safe.
    """

    def __init__(
        self, cause: str, stored: Sequence[int | str], uncertain: Sequence[int | str]
    ) -> None:
        super().__init__(cause, stored, uncertain)
        self.cause = cause
        self.stored = list(stored)
        self.uncertain = list(uncertain)

    def __str__(self) -> str:
        return (
            f"the write stopped part-way: {len(self.stored)} rows are stored (.stored), "
            f"{len(self.uncertain)} may be (.uncertain), and the rest are not. "
            f"Send the batch again with upsert. Cause: {self.cause}"
        )
