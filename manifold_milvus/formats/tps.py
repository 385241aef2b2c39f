"""Rohlf's TPS files of landmarks, curves and scales."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from manifold_milvus.formats.chunks import Chunk, Refusal, counts_up
from manifold_milvus.formats.landmarks import NUMBER, Line, parse_number, parse_shape, read_lines
from manifold_milvus.formats.names import id_name
from manifold_milvus.formats.options import WantedPoints
from manifold_milvus.formats.points import stacked, with_missing_named

_TPS_FIELD = re.compile(r"([a-z]\w*)\s*=(.*)", re.IGNORECASE | re.ASCII)
_TPS_COUNT = re.compile(r"([0-9]{1,9})(?:\s+(.+))?")


@dataclass
class _Specimen:
    line: int
    landmarks: list[Line] = field(default_factory=list)
    curves: list[Line] = field(default_factory=list)
    fields: dict[str, Any] = field(default_factory=dict)


def read_tps(path: Path, wanted: WantedPoints) -> Iterator[Chunk]:
    """SCALE, IMAGE and other fields become metadata. Where size counts, SCALE is applied too."""
    specimens = _parse_tps(path)
    lines = [one.landmarks + one.curves if wanted.curves else one.landmarks for one in specimens]
    shapes = [parse_shape(own) for own in lines]
    if 2 * sum(map(bool, shapes)) <= len(shapes):
        raise Refusal("has no landmarks; pass `--curves` to read the points of its curves")
    points, problems = stacked(shapes, outlines=wanted.family == "outlines")

    metadata = [specimen.fields for specimen in specimens]
    keys = list(dict.fromkeys(key for fields in metadata for key in fields))
    id_key = id_name(keys, wanted) or ""
    ids = [fields.get(id_key, "") for fields in metadata]
    if wanted.id_column and "" in ids:
        raise Refusal(f"has no {id_key} for the specimen on line {specimens[ids.index('')].line}")
    # Unless the user has named the field, its values are ids only if all are there and differ.
    has_ids = wanted.id_column or (all(ids) and len(set(ids)) == len(ids))
    for fields in metadata:
        if has_ids:
            del fields[id_key]
        if "id" in fields:
            fields["specimen"] = fields.pop("id")
    drops_curves = not wanted.curves and any(specimen.curves for specimen in specimens)
    chunk = Chunk(
        points,
        ids if has_ids else None,
        metadata,
        problems=problems,
        single=len(points) == 1,
        local_ids=ids[0] == "0" and counts_up(ids),  # as tpsDig numbers them
        points_from="the landmarks and curves" if wanted.curves else "the landmarks",
        ids_from=f"the lines {id_key.upper()}=",
        left_out=["the curves"] if drops_curves else [],
    )

    # The format has a code of its own for a missing landmark, which scaling would hide.
    chunk = with_missing_named(chunk, wanted, -1)
    if wanted.keeps_size and not wanted.unscaled and "scale" in keys:
        scales = np.array(list(map(_scale, specimens)))
        chunk = chunk.changed(points * scales[:, None, None], "times SCALE")
    problems = {row: f"(line {specimens[row].line}) {text}" for row, text in chunk.problems.items()}
    yield replace(chunk, problems=problems)


def _scale(specimen: _Specimen) -> float:
    if isinstance(scale := specimen.fields.get("scale"), float) and scale > 0:
        return scale
    raise Refusal(
        f"has no SCALE= for the specimen on line {specimen.line}, and has it for others; add it, "
        "or to apply none, pass `--unscaled`"
    )


def _parse_tps(path: Path) -> list[_Specimen]:
    specimens: list[_Specimen] = []
    target: list[Line] = []
    owed, promise = 0, ""
    for number, line in read_lines(path):
        match = _TPS_FIELD.fullmatch(line)
        key, value = (match[1].lower(), match[2].strip()) if match else ("", "")
        if owed and match:
            raise Refusal(f"line {number} comes {owed} points too early for {promise}")
        if key in ("lm", "lm3"):
            specimens.append(_Specimen(number))
        if not specimens:
            if NUMBER.fullmatch(line.split()[0]) and NUMBER.fullmatch(line.split()[-1]):
                raise Refusal(f"line {number} has coordinates before any LM= line")
            continue  # a title
        specimen = specimens[-1]
        if key in ("lm", "lm3", "points"):
            if not (count := _TPS_COUNT.fullmatch(value)):
                raise Refusal(f"line {number} needs a count, not {value[:40]!r}")
            owed, promise = int(count[1]), f"{line[:40]} on line {number}"
            target = specimen.curves if key == "points" else specimen.landmarks
            if count[2] and key != "points":
                specimen.fields["id"] = count[2]
        elif not match:
            if not owed:
                raise Refusal(f"line {number}, {line[:40]!r}, is past the end of {promise}")
            target.append((number, line))
            owed -= 1
        elif key == "scale" and NUMBER.fullmatch(value) and np.isfinite(parse_number(value)):
            specimen.fields[key] = parse_number(value)
        elif value and key not in ("curves", "outlines"):
            specimen.fields[key] = value
    if owed:
        raise Refusal(f"ends {owed} points short of {promise}")
    if not specimens:
        raise Refusal("has no LM= line")
    return specimens
