"""Landmarks in .pts, NTSYS, Morphologika, 3D Slicer and TPS files, which no library reads."""

import csv
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from manifold_milvus.formats.chunks import Chunk, Refusal, counts_up, question
from manifold_milvus.formats.limits import LARGEST_TEXT_BYTES, require_size
from manifold_milvus.formats.names import id_name
from manifold_milvus.formats.options import WantedPoints
from manifold_milvus.formats.points import stacked, with_missing_named
from manifold_milvus.formats.text import open_text

NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)(e[+-]?\d+)?|nan?", re.IGNORECASE | re.ASCII)
RAS_TO_LPS = np.array([-1, -1, 1])
_PTS_COUNT = re.compile(r"n_points\s*:\s*(\d{1,9})", re.IGNORECASE | re.ASCII)
_NTS_HEADER = re.compile(
    r"1 +(?P<rows>\d{1,9})(?P<row_labels>[lbe]?) +(?P<columns>\d{1,9})(?P<column_labels>l?)"
    r" +(?P<has_missing>[01])(?: +(?P<missing>[\d.+-]+))?(?: +dim *= *(?P<n_dims>[23]))?",
    re.ASCII,
)

Line = tuple[int, str]
_TPS_FIELD = re.compile(r"([a-z]\w*)\s*=(.*)", re.IGNORECASE | re.ASCII)
_TPS_COUNT = re.compile(r"([0-9]{1,9})(?:\s+(.+))?")


def read_lines(path: Path, *comments: str) -> list[Line]:
    """Those that are not empty, and do not start with one of ``comments``."""
    require_size(path.stat().st_size, LARGEST_TEXT_BYTES)
    with open_text(path) as stream:  # DOS programs end a file with 0x1A
        lines = enumerate((line.replace("\x1a", "").strip() for line in stream), 1)
        return [(n, text) for n, text in lines if text and not text.startswith(("```", *comments))]


def parse_shape(lines: Sequence[Line], n_dims: int = 0) -> list[list[float]]:
    """Commas are decimal marks between spaces or semicolons, and separators otherwise."""
    points = []
    for number, line in lines:
        cells = re.split(r",\s+|[\s;]+", line.replace("−", "-"))
        if len(cells) == 1 and "." in line:
            cells = line.split(",")
        has_usual_length = len(cells) == n_dims if n_dims else len(cells) in (2, 3)
        if not has_usual_length or not all(map(NUMBER.fullmatch, cells)):
            expected = f"{n_dims or '2 or 3'} numbers with spaces between"
            raise Refusal(f"line {number}, {line[:40]!r}, is not {expected}")
        points.append(list(map(parse_number, cells)))
        n_dims = len(cells)
    return points


def parse_number(text: str) -> float:
    return np.nan if text[0] in "nN" else float(text.replace(",", "."))


def _one_shape(landmarks: Any, labels: list[str] | None, account: str = "the landmarks") -> Chunk:
    if not len(landmarks):
        raise Refusal("has no landmarks; is it cut short?")
    return Chunk(stacked([landmarks])[0], labels=labels, single=True, points_from=account)


def read_pts(path: Path, wanted: WantedPoints) -> Iterator[Chunk]:
    """Coordinates between braces after ``n_points: N``, or Landmark Editor's named ones."""
    lines, labels = read_lines(path), None
    texts = [text for _, text in lines]
    promised = next((int(match[1]) for match in map(_PTS_COUNT.fullmatch, texts) if match), None)
    versions = [place for place, text in enumerate(texts) if re.match(r"(?i)version +\d", text)]
    if "{" in texts and "}" in texts:
        if after := lines[texts.index("}") + 1 :]:
            raise Refusal(f"line {after[0][0]} follows the closing brace; keep one shape a file")
        lines = lines[texts.index("{") + 1 : -1]
    elif "{" in texts or not versions:
        raise Refusal("has no coordinates between a line '{' and a line '}'; is it cut short?")
    else:
        lines = lines[versions[0] + 1 :]
        if lines and re.fullmatch("[0-9]{1,9}", lines[0][1]):
            promised = int(lines.pop(0)[1])
        labels = [text.split()[0] for _, text in lines]
        lines = [(number, re.sub(r"^\S+\s*", "", text)) for number, text in lines]
    if promised not in (None, len(lines)):
        raise Refusal(f"promises {promised} landmarks but lists {len(lines)}; correct that")
    yield _one_shape(parse_shape(lines), labels)


def read_nts(path: Path, wanted: WantedPoints) -> Iterator[Chunk]:
    """NTSYS's matrix: a specimen a row or, with two or three columns, a landmark a row."""
    lines = [text for _, text in read_lines(path, '"', "'")]
    if not lines or not (header := _NTS_HEADER.fullmatch(" ".join(lines[0].lower().split()))):
        raise Refusal("does not start with a line such as '1 20L 16 0 dim=2'")
    # Row labels stand above the numbers (L), or begin (B) or end (E) each row.
    rows, columns, labels = int(header["rows"]), int(header["columns"]), header["row_labels"]
    above = (rows if labels == "l" else 0) + (columns if header["column_labels"] else 0)
    words, width = " ".join(lines[1:]).split(), columns + (labels in ("b", "e"))
    if len(words) != (promised := above + rows * width) or not rows or not columns:
        raise Refusal(f"has {len(words)} entries, and its header promises {promised}")
    names, cells = words[:rows] if labels == "l" else None, words[above:]
    if width > columns:
        of_labels = slice(0 if labels == "b" else columns, None, width)
        names = cells[of_labels]
        del cells[of_labels]
    if strays := [cell for cell in cells if not NUMBER.fullmatch(cell)]:
        raise Refusal(f"has {strays[0][:40]!r} where a number belongs")

    numbers = np.reshape(list(map(parse_number, cells)), (rows, columns))
    if header["has_missing"] == "1" and NUMBER.fullmatch(header["missing"] or ""):
        numbers[numbers == parse_number(header["missing"])] = np.nan
    if columns in (2, 3):
        yield _one_shape(numbers, names)
        return
    n_dims = int(header["n_dims"] or (wanted.shape[-1] if wanted.shape else 0))
    if not n_dims or columns % n_dims:
        shapes = (f"{columns // n},{n}" for n in (2, 3) if columns % n == 0)
        raise question("has no fitting dim= in its header", "--shape", shapes)
    points = numbers.reshape(rows, -1, n_dims)
    yield Chunk(points, names, single=rows == 1, points_from="the rows", ids_from="the row labels")


def read_morphologika(path: Path, wanted: WantedPoints) -> Iterator[Chunk]:
    sections, current = dict[str, list[Line]](), list[Line]()
    for number, line in read_lines(path, "'"):
        if heading := re.fullmatch(r"\[(\w+)\]\s*(.*)", line):
            current = sections[heading[1].lower()] = []
            line = heading[2]
        if line:
            current.append((number, line))
    numbers = np.array(parse_shape(sections.pop("rawpoints", [])))
    texts = {name: [text for _, text in lines] for name, lines in sections.items()}
    sizes = ["".join(texts.pop(name, [])) for name in ("individuals", "landmarks", "dimensions")]
    if not all(re.fullmatch("[1-9][0-9]{0,8}", size) for size in sizes):
        raise Refusal("needs a count under each of [individuals], [landmarks], [dimensions]")
    count, n_landmarks, n_dims = shape = tuple(map(int, sizes))
    if numbers.shape != (count * n_landmarks, n_dims):
        raise Refusal(f"promises {shape} coordinates, and [rawpoints] has {numbers.shape}")

    names, keys = texts.pop("names", None), " ".join(texts.pop("labels", [])).split()
    values = [text.split() if len(keys) > 1 else [text] for text in texts.pop("labelvalues", [])]
    has_all_values = len(values) == count and all(len(row) == len(keys) for row in values)
    if (names and len(names) != count) or (values and not has_all_values):
        raise Refusal(f"needs a line for each of {count} under [names] and [labelvalues]")
    yield Chunk(
        numbers.reshape(shape),
        names or None,
        [dict(zip(keys, row, strict=True)) for row in values] or None,
        points_from="[rawpoints]",
        ids_from="[names]",
        left_out=[f"[{name}]" for name in texts],
    )


def read_fcsv(path: Path, wanted: WantedPoints) -> Iterator[Chunk]:
    """3D Slicer's fiducials. A file that does not say is in RAS, as is one that says 0."""
    is_lps = any(re.match(r"(?i)\W*coordinatesystem *= *(lps|1)", t) for _, t in read_lines(path))
    rows = {number: next(csv.reader([text])) for number, text in read_lines(path, "#", '"#')}
    places = [(n, " ".join(cell.strip() or "nan" for cell in row[1:4])) for n, row in rows.items()]
    points = np.reshape(parse_shape(places, 3), (-1, 3)) * (1 if is_lps else RAS_TO_LPS)
    yield _one_shape(points, ["".join(row[11:12]) for row in rows.values()], "the landmarks in LPS")


def read_markups(markups: Any) -> Iterator[Chunk]:
    """3D Slicer's markups JSON. Its lists of points follow each other."""
    points, labels = list[Any](), list[str]()
    for markup in markups:
        signs = RAS_TO_LPS if markup.get("coordinateSystem", "LPS").upper() == "RAS" else 1
        for point in markup.get("controlPoints", ()):
            is_placed = not re.match("(?i)undefined|missing", str(point.get("positionStatus")))
            place = point.get("position") if is_placed else [np.nan] * 3
            is_triple = isinstance(place, list) and len(place) == 3
            if not is_triple or not all(type(number) in (int, float) for number in place):
                raise Refusal(f"has no three numbers for its control point {len(points) + 1}")
            points.append(signs * np.array(place, float))
            labels.append(str(point.get("label", "")))
    yield _one_shape(points, labels, "the landmarks in LPS")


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
