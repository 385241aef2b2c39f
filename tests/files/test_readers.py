import io
import pickle
import zipfile

import numpy as np
import pandas as pd
import pytest
from scipy.io import savemat

from manifold_milvus import SPD, Euclidean, InvalidInputError, Kendall, admin
from manifold_milvus.admin.importing.inputs import Inputs
from manifold_milvus.formats import FileError, ReadOptions
from manifold_milvus.formats.files import FORMATS
from manifold_milvus.formats.text import open_text
from tests import oracles

MATRICES = oracles.covariances(5)
VECTORS = np.array([[1.5, -2.25, 3e-7], [4.0, 0.1, 6.125], [7.5, 8.0, -9.0], [0.5, 1.0, 2.0]])
SHAPES = np.arange(24).reshape(3, 4, 2) ** 2 / 4 - 3


def read(path, manifold, **options):
    """Points, ids and metadata as a reader gives them, with no size known beforehand."""
    chunks = list(Inputs([path], manifold, ReadOptions(**options)))
    ids = [id_ for chunk in chunks for id_ in chunk.ids or ()]
    metadata = [row for chunk in chunks for row in chunk.metadata or ()]
    return np.concatenate([chunk.points for chunk in chunks]), ids, metadata


def rows(points, separator=","):
    return "".join(separator.join(map(repr, row)) + "\n" for row in points.tolist())


def on_each_line(change):
    return lambda text: "".join(change(line) + "\n" for line in text.splitlines())


def semicolons(text):
    return text.replace(",", ";")


SAVED_AS = {
    "clean": lambda text: text,
    "semicolons": semicolons,
    "tabs": lambda text: text.replace(",", "\t"),
    "pipes": lambda text: text.replace(",", "|"),
    "spaces": lambda text: text.replace(",", "   "),
    "comma and space": lambda text: text.replace(",", ", "),
    "trailing separators in the body": lambda text: text.replace("\n", ",\n").replace(
        ",\n", "\n", text[0].isalpha()
    ),
    "padded": lambda text: text.replace(",", " , "),
    "decimal commas": lambda text: semicolons(text).replace(".", ","),
    "quoted decimal commas": on_each_line(
        lambda line: ",".join(f'"{cell}"'.replace(".", ",") for cell in line.split(","))
    ),
    "byte-order mark": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "no last newline": str.rstrip,
    "empty lines": lambda text: "\n" + text.replace("\n", "\n\n"),
    "empty rows": lambda text: text.replace("\n", "\n,,\n"),
    "trailing separators": on_each_line(lambda line: line + ","),
    "title": lambda text: "Recorded in May, 2024\n\n" + text,
    "padded title": lambda text: "Export" + "," * text.split("\n")[0].count(",") + "\n" + text,
    "excel hint": lambda text: "sep=;\n" + semicolons(text),
    "capitals": str.upper,
    "typeset minus": lambda text: text.replace(",-", ",−"),
}
LAYOUTS = {
    "matrix": ("spd", rows(MATRICES[0]), MATRICES[:1]),
    "labelled matrix": (
        "spd",
        "channel,C3,C4,Fz\n"
        + "".join(
            f"{n},{line}\n"
            for n, line in zip(["C3", "C4", "Fz"], rows(MATRICES[0]).split(), strict=True)
        ),
        MATRICES[:1],
    ),
    "flat matrices": ("spd", rows(MATRICES.reshape(5, 9)), MATRICES),
    "vectors": ("euclidean", rows(VECTORS), VECTORS),
    "named vectors": (
        "euclidean",
        "id,f1,f2,f3,age\n"
        + "".join(f"{n},{line},3{n}\n" for n, line in enumerate(rows(VECTORS).split())),
        VECTORS,
    ),
    "long landmarks": (
        "kendall",
        "specimen,landmark,x,y\n"
        + "".join(
            f"{s},{n},{x},{y}\n" for n in (3, 0, 1, 2) for s, (x, y) in enumerate(SHAPES[:, n])
        ),
        SHAPES,
    ),
    "wide landmarks": (
        "kendall",
        "x1,x2,x3,x4,y1,y2,y3,y4\n" + rows(SHAPES.transpose(0, 2, 1).reshape(3, 8)),
        SHAPES,
    ),
}


@pytest.mark.parametrize("form", SAVED_AS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_tables_as_people_save_them(tmp_path, layout, form):
    manifold, text, expected = LAYOUTS[layout]
    (tmp_path / "A.CSV").write_bytes(SAVED_AS[form](text).encode())
    np.testing.assert_array_equal(read(tmp_path / "A.CSV", manifold)[0], expected)


def test_tables_from_data_frames_and_r(tmp_path):
    path, wide = tmp_path / "a.csv", np.hstack([VECTORS, VECTORS])
    for index in (True, False):
        pd.DataFrame(wide).to_csv(path, index=index)
        np.testing.assert_array_equal(read(path, "euclidean")[0], wide)
    path.write_text(
        '"a" "b" "c"\n'
        + "".join(f'"{n}" {line}\n' for n, line in enumerate(rows(VECTORS, " ").splitlines()))
    )
    np.testing.assert_array_equal(read(path, "euclidean")[0], VECTORS)
    np.savetxt(path, VECTORS, header="a b c")
    np.testing.assert_array_equal(read(path, "euclidean")[0], VECTORS)
    path.write_text(rows(oracles.covariances(4, 2).reshape(4, 4)))
    assert read(path, "spd", shape=(2, 2))[0].shape == (4, 2, 2)


def test_labels_in_a_table_keep_their_type(tmp_path):
    (tmp_path / "a.csv").write_text(
        'id,x,y,code,n,gain,note\n007,1,2,01,5,0.5,"a, ""b"""\nNA,3,4,02,,1,NA\n'
    )
    _, ids, metadata = read(tmp_path / "a.csv", "euclidean", columns=["x", "y"])
    assert ids == ["007", "NA"]
    assert metadata == [
        {"code": "01", "n": 5, "gain": 0.5, "note": 'a, "b"'},
        {"code": "02", "n": None, "gain": 1.0, "note": "NA"},
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("a,b\n", "no rows"),
        ("1.5,2\n3,4 m\n5,6\n", "line 2 has '4 m'"),
        ("1.5,abc\n3,4\n5,6\n", "line 1 may be a header"),
        ("0,1\n0.5,2\n", "--header"),
        ("1,2\n3,4\n5,6,7\n", "line 3 has more"),
        ("1,234;2,500\n3,000;4,125\n", "decimals or thousands"),
        ("1.234;2,5\n3,5;4,5\n", "line 1 has '1.234'"),
        ("a1,a2,b1,b2\n1,2,3,4\n", "--columns"),
        ("w,x,y,z\n0.5,1,2,3\n", "--columns x..z"),
        ("id,x,y\na,1,2\nb,3,4\nSum,4,6\n", "line 4 has 'Sum'"),
        ("id,x,y\n,1,2\n", "line 2 has no id"),
        ("x,y\n1,2\n3,4\nTotal,6\n", "line 4 has 'Total'"),
    ],
)
def test_an_ambiguous_table_names_the_cause(tmp_path, text, message):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(FileError, match=message):
        read(tmp_path / "a.csv", "euclidean")


def test_options_settle_ambiguous_tables(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("1,234;2,500\n")
    assert read(path, "euclidean", decimal=",")[0].tolist() == [[1.234, 2.5]]
    path.write_text("0,1\n5,2\n")
    assert [len(read(path, "euclidean", header=header)[0]) for header in (True, False)] == [1, 2]
    path.write_text("a1,a2,b1,b2\n1,2,3,4\n")
    assert read(path, "euclidean", columns=["b*"])[0].tolist() == [[3, 4]]
    for encoding in ("utf-16", "cp1252", "utf-8"):
        path.write_bytes("id,x,y\nZoë,1,2\n".encode(encoding))
        assert read(path, "euclidean")[1] == ["Zoë"]
    path.write_text("id,x,y\n" + "a,1,2\n" * 800_000 + "Zoë,1,2\n", "utf-8")
    assert open_text(path).read().endswith("Zoë,1,2\n")


@pytest.mark.parametrize(
    "array",
    [MATRICES, np.asfortranarray(MATRICES), MATRICES.astype(">f8"), MATRICES.reshape(5, 9)],
    ids=["plain", "fortran", "big-endian", "flat"],
)
def test_numpy_files(tmp_path, array):
    np.save(tmp_path / "a.npy", array)
    np.testing.assert_array_equal(read(tmp_path / "a.npy", "spd")[0], MATRICES)
    np.savez_compressed(
        tmp_path / "a.npz", covs=array, IDs=list("abcde"), gain=[1, 2, np.nan, 4, 5], rate=256
    )
    points, ids, metadata = read(tmp_path / "a.npz", "spd")
    np.testing.assert_array_equal(points, MATRICES)
    assert (ids, metadata[1:3]) == (list("abcde"), [{"gain": 2}, {"gain": None}])


def test_numpy_files_that_are_ambiguous_or_unsafe(tmp_path):
    np.savez(tmp_path / "two.npz", train=MATRICES, test=2 * MATRICES)
    with pytest.raises(FileError, match=r"--key train.*--key test"):
        read(tmp_path / "two.npz", "spd")
    np.testing.assert_array_equal(read(tmp_path / "two.npz", "spd", key="test")[0], 2 * MATRICES)
    np.save(tmp_path / "order.npy", np.moveaxis(MATRICES, 0, -1))
    np.testing.assert_array_equal(read(tmp_path / "order.npy", "spd")[0], MATRICES)

    class Trap:
        def __reduce__(self):
            return (tmp_path / "unpickled").touch, ()

    np.savez(tmp_path / "objects.npz", points=MATRICES[:1], label=np.array([Trap()]))
    (tmp_path / "pickle.npy").write_bytes(pickle.dumps(Trap()))
    np.save(tmp_path / "objects.npy", np.array([[Trap()]]))
    assert read(tmp_path / "objects.npz", "spd")[1:] == ([], [])
    for name, message in (("objects.npy", "no set of square"), ("pickle.npy", "cannot be read")):
        with pytest.raises(FileError, match=message):
            read(tmp_path / name, "spd")
    assert not (tmp_path / "unpickled").exists()


def test_a_small_file_that_claims_a_huge_array_is_refused(tmp_path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "<f8", "fortran_order": False, "shape": (10**12, 3, 3)}
    )
    (tmp_path / "a.npy").write_bytes(header.getvalue())
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr("points.npy", header.getvalue())
    savemat(tmp_path / "a.mat", {"C": np.zeros((3, 3, 7))})
    dims = (np.array(shape, "<i4").tobytes() for shape in ([3, 3, 7], [3, 3, 2**30]))
    (tmp_path / "a.mat").write_bytes((tmp_path / "a.mat").read_bytes().replace(*dims))
    (tmp_path / "a.tps").write_text("LM=999999999\n1 2\n")
    (tmp_path / "a.pts").write_text("n_points: 999999999\n{\n1 2\n}\n")
    for suffix, message in {
        "npy": "too small",
        "npz": "too small",
        "mat": "limit",
        "tps": "short",
        "pts": "lists 1",
    }.items():
        with pytest.raises(FileError, match=message):
            read(tmp_path / f"a.{suffix}", "spd")


@pytest.mark.parametrize("count", [1, 3, 5])
def test_matlab_stacks_along_the_last_axis(tmp_path, count):
    names = np.array(list("abcde")[:count], object)
    cells = np.fromiter(MATRICES[:count], object)
    for stack in (np.squeeze(np.moveaxis(MATRICES[:count], 0, -1)), cells):
        savemat(
            tmp_path / "a.mat",
            {"C": stack, "ids": np.arange(count) * 1.0, "who": names, "notes": {"a": [1, 2]}},
        )
        points, ids, metadata = read(tmp_path / "a.mat", "spd")
        np.testing.assert_array_equal(points, MATRICES[:count])
        assert (ids, metadata[-1]) == (list(range(count)), {"who": names[-1]})


def test_four_matlab_rotations_are_not_three_poses(tmp_path):
    savemat(tmp_path / "a.mat", {"R": np.dstack([np.eye(3)] * 4)})
    np.testing.assert_array_equal(read(tmp_path / "a.mat", "rotation")[0], [np.eye(3)] * 4)


def test_matlab_vectors_and_landmarks(tmp_path):
    savemat(tmp_path / "a.mat", {"X": VECTORS, "y": [1, 2, 3, 4]}, do_compression=True)
    np.testing.assert_array_equal(read(tmp_path / "a.mat", "sphere", shape=(3,))[0], VECTORS)
    savemat(tmp_path / "a.mat", {"L": np.moveaxis(SHAPES, 0, -1)})
    np.testing.assert_array_equal(read(tmp_path / "a.mat", "kendall")[0], SHAPES)


def test_parquet(tmp_path):
    path, labels = (
        tmp_path / "a.parquet",
        {"id": list("abcde"), "day": pd.date_range("2024-01-01", periods=5).date},
    )
    for columns in (
        {"cov": MATRICES.tolist()},
        {"cov": list(MATRICES.reshape(5, 9))},
        {f"c{n}": column for n, column in enumerate(MATRICES.reshape(5, 9).T)},
    ):
        pd.DataFrame(columns | labels, index=[9, 7, 5, 4, 1]).to_parquet(path)
        points, ids, metadata = read(path, "spd")
        np.testing.assert_array_equal(points, MATRICES)
        assert (ids, metadata[0]) == (list("abcde"), {"day": "2024-01-01"})
    pd.DataFrame({"v": [[1.0, 2], [3, 4], [5]]}).to_parquet(path)
    with pytest.raises(FileError, match="row 2"):
        read(path, "euclidean")


@pytest.mark.parametrize("suffix", [suffix[1:] for suffix in FORMATS])
@pytest.mark.parametrize("content", [b"", b"PK\x03\x04\xff\xfe" * 40], ids=["empty", "noise"])
def test_a_damaged_file_is_named(tmp_path, suffix, content):
    (tmp_path / f"bad.{suffix}").write_bytes(content)
    with pytest.raises(FileError, match=f"bad.{suffix}"):
        read(tmp_path, "spd")


def test_read_points_names_the_file_and_row(tmp_path):
    np.save(tmp_path / "a.npy", MATRICES[0])
    np.save(tmp_path / "b.npy", MATRICES[1:])
    (tmp_path / "._a.npy").write_bytes(b"resource fork")
    np.testing.assert_array_equal(admin.read_points([tmp_path], SPD(n=3)), MATRICES)
    np.save(tmp_path / "c.npy", [MATRICES[0], -MATRICES[0]])
    with pytest.raises(InvalidInputError, match=r"row 1 of .*c\.npy is not positive definite"):
        admin.read_points([tmp_path], SPD(n=3))
    with pytest.raises(FileError, match=r"no set of points of shape \(4,\)"):
        admin.read_points([tmp_path / "a.npy"], Euclidean(n=4))


def test_the_real_landmark_tables(data):
    folder = data.folder() / "landmarks"
    assert admin.read_points(
        [folder / "data_landmark_mosquito_wings.csv"], Kendall(n_landmarks=18)
    ).shape == (127, 18, 2)
    outlines = read(folder / "data_outline_mosquito_wings.csv", "kendall")[0]
    np.testing.assert_array_equal(outlines, data.mosquito_outlines())


def test_names_and_labels_are_not_coordinates(tmp_path):
    path, frame = tmp_path / "a.csv", pd.DataFrame(VECTORS, list("pqrs"), list("abc"))
    frame.to_csv(path)
    frame.to_parquet(tmp_path / "a.parquet")
    assert (
        read(path, "euclidean")[1] == read(tmp_path / "a.parquet", "euclidean")[1] == list("pqrs")
    )
    path.write_text("Unnamed: 0,a,b,labels\n0,1,2,7\n1,3,4,8\n")
    assert read(path, "euclidean")[0].tolist() == [[1, 2], [3, 4]]
    path.write_text("lm,x,y\n" + "".join(f"LM{n},{n},0\n" for n in range(1, 13)))
    assert read(path, "kendall")[0][0, :, 0].tolist() == list(range(1, 13))
    savemat(tmp_path / "a.mat", {"v": VECTORS[:, :1]})
    assert read(tmp_path / "a.mat", "euclidean")[0].shape == (1, 4)
