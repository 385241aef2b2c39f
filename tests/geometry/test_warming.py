import os
import pty
import subprocess
import sys

import pytest

AFTER_WARMING = """
import re
from pathlib import Path

from manifold_milvus import warm_up
from manifold_milvus.kernels import dispatch

warm_up()
source = "".join(file.read_text() for file in Path(dispatch.__file__).parents[1].rglob("*.py"))
called = set(re.findall(r'(?:compiled\\((?:"\\w+")?\\)|\\bkernels(?=\\.add_))\\.(\\w+)', source))
assert len(called) > 12
print(sorted(called - {kernel.__name__ for kernel in dispatch._compiled_kernels}))
"""
ONE_KERNEL = """
import numpy as np
from manifold_milvus.kernels.symmetric import symmetrize

symmetrize(np.ones((2, 2, 2)))
"""


def test_warming_up_leaves_no_kernel_to_compile():
    done = subprocess.run([sys.executable, "-c", AFTER_WARMING], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("[]\n", "")


def test_a_terminal_is_told_why_the_first_call_is_slow(tmp_path):
    def said():
        screen, terminal = pty.openpty()
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
        command = [sys.executable, "-c", ONE_KERNEL]
        subprocess.run(command, env=environment, stderr=terminal, check=True)
        os.write(terminal, b".")
        text = os.read(screen, 1000).decode()
        os.close(screen)
        os.close(terminal)
        return text

    assert "compiles its kernels" in said()
    assert said() == "."


@pytest.mark.parametrize("setting", ["enable", "disable"])
def test_compiling_leaves_garbage_collection_as_it_was(setting):
    program = f"import gc; gc.{setting}()\n{ONE_KERNEL}\nprint(gc.isenabled())"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == f"{setting == 'enable'}\n"
