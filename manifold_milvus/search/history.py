"""How long a shortlist recent proofs needed, so that most queries take one round."""

from collections import deque

from manifold_milvus.search.request import UNLIMITED, Wanted

_FIRST_RADIUS_SHORTLIST = 32
_FEWEST_PROOFS, _REMEMBERED_PROOFS = 8, 256
_MOST_KINDS = 64
_COVERED_SHARE = 0.95


class ShortlistHistory:
    """Threads share it without a lock, as a lost update costs only a little time."""

    def __init__(self) -> None:
        self._kinds: dict[tuple[int, str | None], _Proofs] = {}

    def first_length(self, wanted: Wanted) -> int:
        if wanted.limit == UNLIMITED:
            return _FIRST_RADIUS_SHORTLIST
        proofs = self._kinds.get((wanted.limit, wanted.group_by))
        if proofs is None or proofs.usual is None:
            return wanted.limit + wanted.limit // 2 + 4
        return max(proofs.usual, wanted.limit) + 1

    def record(self, wanted: Wanted, needed: list[int]) -> None:
        kind = wanted.limit, wanted.group_by
        if (proofs := self._kinds.get(kind)) is None:
            if len(self._kinds) > _MOST_KINDS:
                self._kinds = {}
            proofs = self._kinds[kind] = _Proofs()
        proofs.add(needed)


class _Proofs:
    def __init__(self) -> None:
        self.usual: int | None = None
        self._lengths = deque[int](maxlen=_REMEMBERED_PROOFS)
        self._added_since_sorting = 0

    def add(self, lengths: list[int]) -> None:
        self._lengths.extend(lengths[-_REMEMBERED_PROOFS:])
        self._added_since_sorting += len(lengths)
        if self._added_since_sorting >= max(_FEWEST_PROOFS, len(self._lengths) // 8):
            recent = sorted(self._lengths.copy())
            self.usual = recent[int(len(recent) * _COVERED_SHARE)]
            self._added_since_sorting = 0
