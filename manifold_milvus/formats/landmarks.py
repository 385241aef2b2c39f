"""The landmark formats, for which no library reader exists."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from manifold_milvus.arrays import Array
from manifold_milvus.formats import source
from manifold_milvus.formats.points import missing_codes, with_missing_named
from manifold_milvus.formats.source import Chunk, FileError, Wanted, counts_up
from manifold_milvus.formats.text import open_text

RAS_TO_LPS = np.array([-1, -1, 1])
_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)(e[+-]?\d+)?|nan?", re.IGNORECASE | re.ASCII)
_PTS_COUNT = re.compile(r"n_points\s*:\s*(\d{1,9})", re.IGNORECASE | re.ASCII)
_TPS_FIELD = re.compile(r"([a-z]\w*)\s*=(.*)", re.IGNORECASE | re.ASCII)
_TPS_COUNT = re.compile(r"([0-9]{1,9})(?:\s+(.+))?")
_NTS_HEADER = re.compile(
    r"1 +(?P<rows>\d{1,9})(?P<row_labels>[lbe]?) +(?P<columns>\d{1,9})(?P<column_labels>l?)"
    r" +(?P<has_missing>[01])(?: +(?P<missing>[\d.+-]+))?(?: +dim *= *(?P<n_dims>[23]))?",
    re.ASCII,
)

Coordinates = list[float]
Line = tuple[int, str]


def stacked(
    path: Path, points: Sequence[Any], *, outlines: bool = False
) -> tuple[Array, dict[int, str]]:
    """One array, and what is wrong with the points that are not of the usual shape.

    A short outline repeats its last vertex, which changes nothing.
    """
    arrays = [np.asarray(point, float) for point in points]
    usual = Counter(array.shape for array in arrays).most_common(1)[0][0]
    if outlines:
        usual = (max(map(len, arrays)), *usual[1:])
    source.checked_chunk_rows(path, usual)
    source.require_size(path, 8 * len(arrays) * int(np.prod(usual)), 4 * source.LARGEST_TEXT_BYTES)
    stack, problems = np.full((len(arrays), *usual), np.nan), {}
    for row, array in enumerate(arrays):
        if outlines and len(array):
            array = array[np.arange(usual[0]).clip(max=len(array) - 1)]
        if array.shape == usual:
            stack[row] = array
        else:
            problems[row] = f"has shape {array.shape}, and most have {usual}; mend or drop it"
    return stack, problems


def read_pts(path: Path, wanted: Wanted) -> Iterator[Chunk]:
    """Coordinates between braces after ``n_points: N``, or Landmark Editor's named ones."""
    lines, labels = _lines(path), None
    texts = [text for _, text in lines]
    promised = next((int(match[1]) for match in map(_PTS_COUNT.fullmatch, texts) if match), None)
    versions = [place for place, text in enumerate(texts) if re.match(r"(?i)version +\d", text)]
    if "{" in texts or not versions:
        lines = _between_braces(path, lines)
    else:
        lines = lines[versions[0] + 1 :]
        if lines and re.fullmatch("[0-9]{1,9}", lines[0][1]):
            promised = int(lines.pop(0)[1])
        labels = [text.split()[0] for _, text in lines]
        lines = [(number, re.sub(r"^\S+\s*", "", text)) for number, text in lines]

    if not lines:
        raise FileError(
            path, "has no coordinates between a line '{' and a line '}'; is it cut short?"
        )
    if promised not in (None, len(lines)):
        raise FileError(path, f"promises {promised} landmarks but lists {len(lines)}; correct that")
    yield _one_shape(path, _shape(path, lines), labels)


def _between_braces(path: Path, lines: list[Line]) -> list[Line]:
    texts = [text for _, text in lines]
    if "{" not in texts or "}" not in texts:
        return []
    start, end = texts.index("{"), texts.index("}")
    if end + 1 < len(lines):
        number = lines[end + 1][0]
        raise FileError(path, f"line {number} follows the closing brace; keep one shape a file")
    return lines[start + 1 : end]


@dataclass
class _Specimen:
    line: int
    landmarks: list[Line] = field(default_factory=list)
    curves: list[Line] = field(default_factory=list)
    fields: dict[str, Any] = field(default_factory=dict)

    def metadata(self, without: str) -> dict[str, Any]:
        kept = {key: value for key, value in self.fields.items() if key != without}
        return {"specimen" if key == "id" else key: value for key, value in kept.items()}


def read_tps(path: Path, wanted: Wanted) -> Iterator[Chunk]:
    """SCALE, IMAGE and other fields become metadata. Where size counts, SCALE is applied too."""
    specimens = _parse_tps(path)
    lines = [one.landmarks + one.curves if wanted.curves else one.landmarks for one in specimens]
    shapes = [_shape(path, own) for own in lines]
    if 2 * sum(map(bool, shapes)) <= len(shapes):
        raise FileError(path, "has no landmarks; pass `--curves` to read the points of its curves")
    points, problems = stacked(path, shapes, outlines=wanted.family == "outlines")

    keys = list(dict.fromkeys(key for specimen in specimens for key in specimen.fields))
    id_key = source.id_name(path, keys, wanted) or ""
    ids = _specimen_ids(path, specimens, id_key, wanted)
    drops_curves = not wanted.curves and any(specimen.curves for specimen in specimens)
    chunk = Chunk(
        points,
        ids,
        [specimen.metadata(without=id_key if ids else "") for specimen in specimens],
        problems=problems,
        single=len(points) == 1,
        local_ids=ids is not None and ids[0] == "0" and counts_up(ids),  # as tpsDig numbers them
        points_from="the landmarks and curves" if wanted.curves else "the landmarks",
        ids_from=f"the lines {id_key.upper()}=",
        left_out=["the curves"] if drops_curves else [],
    )

    # The format has a code of its own for a missing landmark, which scaling would hide.
    chunk = with_missing_named(chunk, missing_codes(wanted, -1))
    if wanted.keeps_size and not wanted.unscaled and "scale" in keys:
        chunk = _scaled(path, chunk, specimens)
    problems = {row: f"(line {specimens[row].line}) {text}" for row, text in chunk.problems.items()}
    yield replace(chunk, problems=problems)


def _specimen_ids(
    path: Path, specimens: list[_Specimen], key: str, wanted: Wanted
) -> list[Any] | None:
    """Unless the user has named ``key``, its values are ids only if all are there and differ."""
    names = [specimen.fields.get(key, "") for specimen in specimens]
    if not wanted.id_column:
        return names if all(names) and len(set(names)) == len(names) else None
    if "" in names:
        line = specimens[names.index("")].line
        raise FileError(path, f"has no {key} for the specimen on line {line}")
    return names


def _scaled(path: Path, chunk: Chunk, specimens: list[_Specimen]) -> Chunk:
    scales = [specimen.fields.get("scale") for specimen in specimens]
    for specimen, scale in zip(specimens, scales, strict=True):
        if not (isinstance(scale, float) and scale > 0):
            raise FileError(
                path,
                f"has no SCALE= for the specimen on line {specimen.line}, and has it for others; "
                "add it, or to apply none, pass `--unscaled`",
            )
    points = chunk.points * np.array(scales)[:, None, None]
    return replace(chunk, points=points, points_from=f"{chunk.points_from}, times SCALE")


def _parse_tps(path: Path) -> list[_Specimen]:
    specimens: list[_Specimen] = []
    target: list[Line] = []
    owed, promise = 0, ""
    for number, line in _lines(path):
        match = _TPS_FIELD.fullmatch(line)
        key, value = (match[1].lower(), match[2].strip()) if match else ("", "")
        if owed and match:
            raise FileError(path, f"line {number} comes {owed} points too early for {promise}")
        if key in ("lm", "lm3"):
            specimens.append(_Specimen(number))
        if not specimens:
            if _NUMBER.fullmatch(line.split()[0]) and _NUMBER.fullmatch(line.split()[-1]):
                raise FileError(path, f"line {number} has coordinates before any LM= line")
            continue  # a title
        specimen = specimens[-1]
        if key in ("lm", "lm3", "points"):
            if not (count := _TPS_COUNT.fullmatch(value)):
                raise FileError(path, f"line {number} needs a count, not {value[:40]!r}")
            owed, promise = int(count[1]), f"{line[:40]} on line {number}"
            target = specimen.curves if key == "points" else specimen.landmarks
            if count[2] and key != "points":
                specimen.fields["id"] = count[2]
        elif not match:
            if not owed:
                raise FileError(path, f"line {number}, {line[:40]!r}, is past the end of {promise}")
            target.append((number, line))
            owed -= 1
        elif value and key not in ("curves", "outlines"):
            is_number = key == "scale" and _NUMBER.fullmatch(value) and np.isfinite(_number(value))
            specimen.fields[key] = _number(value) if is_number else value
    if owed:
        raise FileError(path, f"ends {owed} points short of {promise}")
    if not specimens:
        raise FileError(path, "has no LM= line")
    return specimens


def read_nts(path: Path, wanted: Wanted) -> Iterator[Chunk]:
    """NTSYS's matrix: a specimen a row or, without ``dim=``, one specimen's landmark a row."""
    lines = [text for _, text in _lines(path) if text[0] not in "\"'"]
    if not lines or not (header := _NTS_HEADER.fullmatch(" ".join(lines[0].lower().split()))):
        raise FileError(path, "does not start with a line such as '1 20L 16 0 dim=2'")
    numbers, names = _nts_matrix(path, header, " ".join(lines[1:]).split())
    if header["has_missing"] == "1" and _NUMBER.fullmatch(header["missing"] or ""):
        numbers[numbers == _number(header["missing"])] = np.nan
    rows, columns = numbers.shape
    if columns in (2, 3):
        yield _one_shape(path, numbers, names)
        return

    n_dims = int(header["n_dims"] or (wanted.shape[-1] if wanted.shape else 0))
    if not n_dims or columns % n_dims:
        shapes = (f"{columns // n},{n}" for n in (2, 3) if columns % n == 0)
        options = source.choices("--shape", shapes)
        raise FileError(path, f"has no fitting dim= in its header; add it, or pass {options}")
    points = numbers.reshape(rows, -1, n_dims)
    yield Chunk(points, names, single=rows == 1, points_from="the rows", ids_from="the row labels")


def _nts_matrix(
    path: Path, header: re.Match[str], words: list[str]
) -> tuple[Array, list[str] | None]:
    """The numbers, and any row labels: those stand above (L), or begin (B) or end (E) each row."""
    rows, columns, labels = int(header["rows"]), int(header["columns"]), header["row_labels"]
    above = (rows if labels == "l" else 0) + (columns if header["column_labels"] else 0)
    width = columns + 1 if labels in ("b", "e") else columns
    if len(words) != (promised := above + rows * width) or not rows or not columns:
        raise FileError(path, f"has {len(words)} entries, and its header promises {promised}")

    cells = np.array(words[above:], object).reshape(rows, width)
    names = words[:rows] if labels == "l" else None
    if width > columns:
        place = 0 if labels == "b" else -1
        names, cells = cells[:, place].tolist(), np.delete(cells, place, axis=1)
    if strays := [cell for cell in cells.flat if not _NUMBER.fullmatch(cell)]:
        raise FileError(path, f"has {strays[0][:40]!r} where a number belongs")
    return np.vectorize(_number)(cells), names


def read_morphologika(path: Path, wanted: Wanted) -> Iterator[Chunk]:
    sections = _sections(path)
    texts = {name: [text for _, text in lines] for name, lines in sections.items()}
    sizes = ["".join(texts.pop(name, [])) for name in ("individuals", "landmarks", "dimensions")]
    if not all(re.fullmatch("[1-9][0-9]{0,8}", size) for size in sizes):
        raise FileError(
            path, "needs a count under each of [individuals], [landmarks], [dimensions]"
        )
    count, n_landmarks, n_dims = shape = tuple(map(int, sizes))
    numbers = np.array(_shape(path, sections.get("rawpoints", [])))
    if numbers.shape != (count * n_landmarks, n_dims):
        raise FileError(path, f"promises {shape} coordinates, and [rawpoints] has {numbers.shape}")

    names, keys = texts.pop("names", None), " ".join(texts.pop("labels", [])).split()
    values = [text.split() if len(keys) > 1 else [text] for text in texts.pop("labelvalues", [])]
    has_all_values = len(values) == count and all(len(row) == len(keys) for row in values)
    if (names and len(names) != count) or (values and not has_all_values):
        raise FileError(path, f"needs a line for each of {count} under [names] and [labelvalues]")
    yield Chunk(
        numbers.reshape(shape),
        names or None,
        [dict(zip(keys, row, strict=True)) for row in values] or None,
        points_from="[rawpoints]",
        ids_from="[names]",
        left_out=[f"[{name}]" for name in texts if name != "rawpoints"],
    )


def _sections(path: Path) -> dict[str, list[Line]]:
    """The lines under each [heading], without comments."""
    sections: dict[str, list[Line]] = {}
    current: list[Line] = []
    for number, line in _lines(path):
        if heading := re.fullmatch(r"\[(\w+)\]\s*(.*)", line):
            current = sections[heading[1].lower()] = []
            if heading[2]:
                current.append((number, heading[2]))
        elif not line.startswith("'"):
            current.append((number, line))
    return sections


def read_fcsv(path: Path, wanted: Wanted) -> Iterator[Chunk]:
    """3D Slicer's fiducials, in LPS. A file that does not say is in RAS, as is one that says 0."""
    lines = _lines(path)
    is_lps = any(re.match(r"(?i)\W*coordinatesystem *= *(lps|1)", text) for _, text in lines)
    lines = [(number, text) for number, text in lines if text.lstrip('"')[:1] != "#"]
    rows = [next(csv.reader([text])) for _, text in lines]
    if not rows:
        raise FileError(path, "has no landmarks")
    places = [
        (n, " ".join(c.strip() or "nan" for c in row[1:4]))
        for (n, _), row in zip(lines, rows, strict=True)
    ]
    points = np.array(_shape(path, places, 3)) * (1 if is_lps else RAS_TO_LPS)
    yield _one_shape(path, points, ["".join(row[11:12]) for row in rows], "in LPS")


def read_markups(path: Path, markups: Any) -> Iterator[Chunk]:
    """3D Slicer's markups JSON, in LPS. Its lists of points follow each other."""
    points, labels = list[Array](), list[str]()
    for markup in markups:
        signs = RAS_TO_LPS if markup.get("coordinateSystem", "LPS").upper() == "RAS" else 1
        for point in markup.get("controlPoints", ()):
            is_placed = not re.match("(?i)undefined|missing", str(point.get("positionStatus")))
            place = point.get("position") if is_placed else [np.nan] * 3
            is_triple = isinstance(place, list) and len(place) == 3
            if not is_triple or not all(type(number) in (int, float) for number in place):
                raise FileError(
                    path, f"has no three numbers for its control point {len(points) + 1}"
                )
            points.append(signs * np.array(place, float))
            labels.append(str(point.get("label", "")))
    if not points:
        raise FileError(path, "has no control points")
    yield _one_shape(path, points, labels, "in LPS")


def _one_shape(path: Path, landmarks: Any, labels: list[str] | None, note: str = "") -> Chunk:
    points = stacked(path, [landmarks])[0]
    return Chunk(points, labels=labels, single=True, points_from=f"the landmarks {note}".strip())


def _lines(path: Path) -> list[Line]:
    source.require_size(path, path.stat().st_size, source.LARGEST_TEXT_BYTES)
    with open_text(path) as stream:  # DOS programs end a file with 0x1A
        lines = enumerate((line.replace("\x1a", "").strip() for line in stream), 1)
        return [(number, text) for number, text in lines if text and not text.startswith("```")]


def _shape(path: Path, lines: Sequence[Line], n_dims: int = 0) -> list[Coordinates]:
    """Commas are decimal marks between spaces or semicolons, and separators otherwise."""
    points = []
    for number, line in lines:
        cells = re.split(r",\s+|[\s;]+", line.replace("−", "-"))
        if len(cells) == 1 and "." in line:
            cells = line.split(",")
        has_usual_length = len(cells) == n_dims if n_dims else len(cells) in (2, 3)
        if not has_usual_length or not all(map(_NUMBER.fullmatch, cells)):
            expected = f"{n_dims or '2 or 3'} numbers with spaces between"
            raise FileError(path, f"line {number}, {line[:40]!r}, is not {expected}")
        points.append(list(map(_number, cells)))
        n_dims = len(cells)
    return points


def _number(text: str) -> float:
    return np.nan if text[0] in "nN" else float(text.replace(",", "."))
