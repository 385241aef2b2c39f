import subprocess
import sys

import pytest

from examples import gallery


@pytest.mark.parametrize(
    ("example", "expected"),
    [
        ("textures", "same neighbours: True"),
        ("embeddings", "spectral: 8"),
        ("hybrid", "nDCG@10"),
        ("proof", "prove the 5 nearest"),
        ("custom_manifold", "1 certified"),
    ],
)
def test_examples_run(example, expected, tmp_path, pytestconfig):
    script = pytestconfig.rootpath / "examples" / f"{example}.py"
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert expected in done.stdout
    assert (tmp_path / "output" / f"{example}.png").exists() == (
        example in ("textures", "embeddings", "proof")
    )


@pytest.mark.parametrize("name", gallery.NAMES)
def test_the_gallery_says_what_its_examples_print(name, tmp_path):
    gallery.write_page(name, tmp_path)
    fresh, kept = ((at / f"{name}.md").read_text("utf-8") for at in (tmp_path, gallery.GALLERY))
    assert fresh == kept, "run examples/gallery.py"
