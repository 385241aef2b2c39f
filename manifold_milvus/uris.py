"""Telling a database of Milvus Lite from a server."""

import os
from pathlib import Path


def lite_folder(uri: str | os.PathLike[str]) -> Path | None:
    """Where the database is or will be, if the URI names one of Lite's."""
    return Path(uri).expanduser().absolute() if os.fspath(uri).endswith(".db") else None


def lacks_folder(uri: str | os.PathLike[str]) -> bool:
    """Whether opening this URI would make a new database."""
    folder = lite_folder(uri)
    return folder is not None and not folder.exists()
