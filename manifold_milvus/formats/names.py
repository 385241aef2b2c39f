"""Finding the ids and the points among a file's names, and listing names in a message."""

from collections.abc import Iterable, Sequence

from manifold_milvus.formats.chunks import Refusal, question
from manifold_milvus.formats.options import WantedPoints

ID_NAMES = "ids", "id", "_id"


def find_name(names: Iterable[str], *wanted: str | None) -> str | None:
    """The first of ``wanted`` that is among ``names``, in any letter case."""
    names = list(names)
    known = {name.casefold(): name for name in names} | {name: name for name in names}
    found = (known.get(name, known.get(name.casefold())) for name in wanted if name)
    return next((name for name in found if name), None)


def label_order(own: Sequence[str], known: Sequence[str]) -> list[int] | None:
    """Where each of the ``known`` labels stands among ``own``, if they are the same ones.

    Letter case is ignored only where that leaves the labels distinct.
    """
    for spelt in (str, str.casefold):
        place = {spelt(label): number for number, label in enumerate(own)}
        if len(place) == len(own) == len(known) and place.keys() == set(map(spelt, known)):
            return [place[spelt(label)] for label in known]
    return None


def id_name(names: Sequence[str], wanted: WantedPoints) -> str | None:
    if wanted.id_column is None:
        return find_name(names, wanted.joined_by, *ID_NAMES)
    if name := find_name(names, wanted.id_column):
        return name
    raise Refusal(f"has no {wanted.id_column!r} to take ids from, only {listed(names)}")


def points_name(names: Sequence[str], plausible: Sequence[str], wanted: WantedPoints) -> str:
    """Of the named things in a file, the one that holds the points."""
    if name := find_name(names, *([wanted.key] if wanted.key else ["points", "point"])):
        return name
    if len(plausible) == 1 and not wanted.key:
        return plausible[0]
    if not plausible:
        raise Refusal(f"has no {wanted} among {listed(names)}")
    cause = f"has no {wanted.key!r}" if wanted.key else f"has several sets of {wanted}"
    raise question(cause, "--key", plausible[:8])


def listed(names: Sequence[str], most: int = 8) -> str:
    shown = [*names[: most - 2], f"… {len(names) - most + 1} more …", *names[-1:]]
    return ", ".join(shown if len(names) > most else names) or "nothing"
