"""The Python blocks of each page run in order, as one program."""

import re
import shlex
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from manifold_milvus import ManifoldClient, cli
from tests import oracles

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL
    )


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda p: p.name
)
def test_python_blocks_run(page, tmp_path):
    # UMAP is no dependency, so its block runs only where it happens to be installed.
    code = [block for block in blocks(page, "python") if "umap" not in block or find_spec("umap")]
    (tmp_path / "page.py").write_text("\n".join(code), "utf-8")
    done = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_evaluation_gives_the_verdict_that_its_page_shows(tmp_path, monkeypatch, capsys):
    page = ROOT / "docs/evaluating.md"
    test_python_blocks_run(page, tmp_path)
    monkeypatch.chdir(tmp_path)
    (command,), (verdict,) = blocks(page, "sh"), blocks(page, "text")
    assert cli.main(shlex.split(command)[1:]) == 0
    assert verdict.strip() in capsys.readouterr().out


@pytest.mark.parametrize("page", ["README.md", "docs/command.md"])
def test_command_lines_run(page, tmp_path, monkeypatch, rng):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MANIFOLD_MILVUS_URI", "photos.db")
    np.savez("covariances.npz", covs=oracles.covariances(50), subject=np.arange(50) % 5)
    with ManifoldClient("photos.db") as client:
        client.milvus.create_collection("photos", dimension=4)
        client.milvus.insert(
            "photos", [{"id": n, "vector": rng.random(4).tolist()} for n in range(50)]
        )
    lines = "".join(blocks(ROOT / page, "sh")).splitlines()
    commands = [
        shlex.split(line, comments=True)[1:] for line in lines if line.startswith("manifold-milvus")
    ]
    assert commands
    assert [cli.main(command) for command in commands] == [0] * len(commands)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w-]", "", h.lower().replace(" ", "-")) for h in headings]
