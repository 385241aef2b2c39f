"""Imports that need an optional extra."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"this needs {error.name}: install manifold-milvus with its [{extra}] extra, "
            f'as in pip install ".[{extra}]"',
            name=error.name,
        ) from error
