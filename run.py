"""Run the example or the tests in an environment of their own. It needs only Python 3.11+.

python3 run.py example
python3 run.py test [PYTEST ARGUMENTS]
python3 run.py install EXTRAS          # only prepare .venv, with extras such as test,lint
"""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
PYTHON = ENVIRONMENT / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def install(extras):
    """Install once for each extra and each version of pyproject.toml."""
    version = hashlib.sha256((ROOT / "pyproject.toml").read_bytes()).hexdigest()[:12]
    marks = [ENVIRONMENT / f"installed-{extra}-{version}" for extra in extras.split(",")]
    if all(mark.exists() for mark in marks):
        return
    print(f"Installing into {ENVIRONMENT}; this takes a minute or two the first time.", flush=True)
    venv.create(ENVIRONMENT, with_pip=True)
    if subprocess.call([PYTHON, "-m", "pip", "install", "-q", "-e", f".[{extras}]"], cwd=ROOT):
        sys.exit("The installation failed; pip's message above says why.")
    for mark in marks:
        mark.touch()


def main(action="", *arguments):
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("manifold-milvus needs Python 3.11 or newer.")
    if action == "example":
        install("examples")
        return subprocess.call([PYTHON, "examples/textures.py", *arguments], cwd=ROOT)
    if action == "test":
        install("test")
        # Tests spend much of their time waiting for Milvus, so workers outnumber their threads.
        threads = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        command = [PYTHON, "-m", "pytest", "-q", "-n", "4", "--dist", "worksteal", *arguments]
        return subprocess.call(command, cwd=ROOT, env=os.environ | threads)
    if action == "install" and arguments:
        return install(arguments[0])
    return __doc__


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
