"""The table of rules. A rule takes a `Site` and an op's arguments, and gives its results."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

Rule = Callable[..., Any]
AnyRule = TypeVar("AnyRule", bound=Rule)

#: By the name of an op, "sum", or of one overload, "max.dim", which wins.
RULES: dict[str, Rule] = {}


class Unsupported(Exception):  # noqa: N818  (it is no error)
    """This use of the op stays with ATen, for the reason given."""


def rule(names: str) -> Callable[[AnyRule], AnyRule]:
    def register(function: AnyRule) -> AnyRule:
        for name in names.split():
            assert name not in RULES, name
            RULES[name] = function
        return function

    return register


def find_rule(name: str, overload: str) -> Rule | None:
    return RULES.get(f"{name}.{overload}") or RULES.get(name)
