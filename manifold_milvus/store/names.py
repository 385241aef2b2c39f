"""The names of collections, and of the hidden ones that serve them."""

import hashlib
import re

from manifold_milvus.errors import InvalidInputError
from manifold_milvus.search.ids import RESERVED_PREFIX

RETIRED_PREFIX = f"{RESERVED_PREFIX}retired_"
# On a hidden collection: the name of the one that it was made for.
OWNER_PROPERTY = "manifold_milvus.owner"

ATTACHED_PROPERTY = "manifold_milvus.attached"
SPECTRAL_PROPERTY = "manifold_milvus.spectral"
# The number of the spectral build that began last.
BUILD_NUMBER_PROPERTY = "manifold_milvus.builds"
# What an import has made its points with, and the names of their rows or coordinates.
DESCRIPTOR_PROPERTY = "manifold_milvus.descriptor"
LABELS_PROPERTY = "manifold_milvus.labels"
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,254}")


def is_name(name: object) -> bool:
    return isinstance(name, str) and bool(_NAME.fullmatch(name))


def check_name(name: str, what: str = "collection") -> str:
    if not is_name(name) or name.startswith(RESERVED_PREFIX):
        raise InvalidInputError(
            f"{name!r} cannot name a {what}: use up to 255 letters, digits and underscores, "
            f"starting with neither a digit nor {RESERVED_PREFIX!r}"
        )
    return name


def helper_prefix(role: str, name: str) -> str:
    return f"{RESERVED_PREFIX}{role}_{hashlib.sha256(name.encode()).hexdigest()[:12]}"


def retired_name(name: str) -> str:
    """Where a collection waits, still readable, while its rebuilt copy takes its name."""
    return helper_prefix("retired", name)


def copy_name(name: str, token: str) -> str:
    return f"{helper_prefix('next', name)}_{token}"


def spec_name(checksum: str) -> str:
    return f"{RESERVED_PREFIX}spec_{checksum}"


def spectral_prefix(checksum: str) -> str:
    return f"{RESERVED_PREFIX}spectral_{checksum}"
