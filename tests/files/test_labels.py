"""Labels are matched exactly before letter case is ignored, in blocks as in files."""

import pytest

from manifold_milvus.formats import FileError
from tests.files.test_readers import read

ONE = "Fz,2.0,0.1,0.2\nCz,0.1,3.0,0.3\nPz,0.2,0.3,4.0\n"


def test_columns_that_differ_only_in_case_stay_apart(tmp_path):
    (tmp_path / "a.csv").write_text("id,r,R,p\n1,0.1,10.5,7.5\n")
    (tmp_path / "b.csv").write_text("id,p,R,r\n2,7.5,10.5,0.1\n")
    assert read(tmp_path, "euclidean")[0].tolist() == [[0.1, 10.5, 7.5]] * 2
    assert read(tmp_path, "euclidean", columns=["R", "r"])[0].tolist() == [[10.5, 0.1]] * 2


@pytest.mark.parametrize("in_one_file", [True, False])
def test_blocks_are_aligned_as_files_are(tmp_path, in_one_file):
    def matrices(other):
        texts = [f"{ONE}\n{other}"] if in_one_file else [ONE, other]
        for number, text in enumerate(texts):
            (tmp_path / f"{number}.csv").write_text(text)
        return read(tmp_path, "spd")[0].tolist()

    first, second = matrices("PZ,4.0,0.3,0.2\nCZ,0.3,3.0,0.1\nFZ,0.2,0.1,2.0\n")
    assert first == second
    with pytest.raises(FileError, match="labels Oz where earlier points have Cz"):
        matrices(ONE.replace("Cz", "Oz"))
