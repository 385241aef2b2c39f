"""Generated filters, each with its meaning in Python."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

Fields = dict[str, Any]
TENANTS = [f"t{number}" for number in range(12)]
LEVELS = 7


class Condition(NamedTuple):
    """A row that lacks the value neither ``passes`` nor ``fails``."""

    text: str
    passes: Callable[[Fields], bool]
    fails: Callable[[Fields], bool]


ANY_ROW = Condition("", lambda _: True, lambda _: False)


def any_condition(rng: np.random.Generator, has_tags: bool, depth: int = 2) -> Condition:
    kind = rng.choice(["test", "and", "or", "not"], p=[0.35, 0.2, 0.3, 0.15]) if depth else "test"
    if kind == "test":
        return _any_test(rng, has_tags)
    left, right = (any_condition(rng, has_tags, depth - 1) for _ in range(2))
    if kind == "not":
        return Condition(f"not ({left.text})", left.fails, left.passes)
    passing, failing = (all, any) if kind == "and" else (any, all)
    return Condition(
        f"({left.text}) {kind} ({right.text})",
        lambda row: passing([left.passes(row), right.passes(row)]),
        lambda row: failing([left.fails(row), right.fails(row)]),
    )


def _any_test(rng: np.random.Generator, has_tags: bool) -> Condition:
    tenant, other = rng.choice(TENANTS, 2).tolist()
    level = int(rng.integers(LEVELS))
    tests = [
        _test("tenant", f'== "{tenant}"', lambda value: value == tenant),
        _test("tenant", f'in ["{tenant}", "{other}"]', lambda value: value in (tenant, other)),
        _test("tenant", f'!= "{tenant}"', lambda value: value != tenant),
        _test("tenant", f'like "{tenant}%"', lambda value: value.startswith(tenant)),
        _test("level", f"< {level}", lambda value: value < level),
        _test("level", f"in [{level}, 1]", lambda value: value in (level, 1)),
        _test("tag", f">= {level}", lambda value: value >= level),
        _test("tag", f"!= {level}", lambda value: value != level),
    ]
    return tests[rng.integers(len(tests) if has_tags else len(tests) - 2)]


def _test(key: str, relation: str, holds: Callable[[Any], bool]) -> Condition:
    return Condition(
        f"{key} {relation}",
        lambda row: key in row and holds(row[key]),
        lambda row: key in row and not holds(row[key]),
    )
