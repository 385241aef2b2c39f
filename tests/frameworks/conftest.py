"""These run where the frameworks are installed, as by ``.ci/frameworks``."""

from importlib.util import find_spec

import numpy as np

collect_ignore = [
    file
    for file, package in {
        "test_langchain.py": "langchain_milvus",
        "test_llama_index.py": "llama_index",
    }.items()
    if not find_spec(package)
]

TEXTS = [f"{ring} {step}" for ring in ("inner", "outer") for step in range(100)]


def embed(text):
    """Two rings on the unit sphere, of which only spectral ranking follows one all the way."""
    ring, step = text.split()
    angle, height = 2 * np.pi * float(step) / 100, 0.6 * (ring == "outer")
    return (np.array([np.cos(angle), np.sin(angle), height]) / np.hypot(1, height)).tolist()
