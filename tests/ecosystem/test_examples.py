import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("example", "expected"),
    [
        ("textures", "same neighbours: True"),
        ("embeddings", "spectral: 8"),
        ("eeg", "180 certified"),
        ("hybrid", "nDCG@10"),
        ("proof", "prove the 5 nearest"),
        ("shapes", "Lyra"),
        ("outlines", "bull's-eye"),
        ("custom_manifold", "1 certified"),
    ],
)
def test_examples_run(example, expected, tmp_path, pytestconfig):
    script = pytestconfig.rootpath / "examples" / f"{example}.py"
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert expected in done.stdout
    assert (tmp_path / "output" / f"{example}.png").exists() == (
        example in ("textures", "embeddings", "outlines", "shapes", "proof")
    )
