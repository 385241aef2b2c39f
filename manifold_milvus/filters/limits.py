"""How large a filter may be. With these, its time and memory are bounded for each row."""

from collections.abc import Collection
from typing import Any

from manifold_milvus.filters.tree import Filter, leaves

LONGEST_TEXT = 100_000
DEEPEST_NESTING = 100
MOST_TESTS = 1000
LONGEST_PATTERN = 256
MOST_VALUES = 200_000
MOST_VALUE_CHARACTERS = 8_000_000


def check_text(text: str) -> None:
    if len(text) > LONGEST_TEXT:
        raise ValueError(
            f"it has more than {LONGEST_TEXT:,} characters; pass long lists in filter_params"
        )


def check_depth(depth: int) -> None:
    if depth > DEEPEST_NESTING:
        raise ValueError(f"it is nested more than {DEEPEST_NESTING} deep; flatten it")


def check_pattern(pattern: str) -> None:
    if len(pattern) > LONGEST_PATTERN:
        raise ValueError(f"a pattern has more than {LONGEST_PATTERN} characters; shorten it")


def check_tests(filter: Filter) -> None:
    if sum(1 for _ in leaves(filter)) > MOST_TESTS:
        raise ValueError(f"it has more than {MOST_TESTS:,} tests; join them with 'key in [...]'")


class Allowance:
    """What is left for a filter's parameters. One that is named twice counts twice."""

    def __init__(self) -> None:
        self._values, self._characters = MOST_VALUES, MOST_VALUE_CHARACTERS

    def spend(self, values: Collection[Any]) -> None:
        self._values -= len(values)
        if self._values >= 0:
            self._characters -= sum(len(value) for value in values if isinstance(value, str))
        if self._values < 0 or self._characters < 0:
            raise ValueError(
                f"its parameters have more than {MOST_VALUES:,} values or "
                f"{MOST_VALUE_CHARACTERS:,} characters; split it over several calls"
            )
