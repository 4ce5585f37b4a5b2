"""The loop IR, and its printer. Expressions are already text here; structure is not."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import TypeAlias


@dataclass
class Block:
    """A loop, branch or function. Its header may span lines."""

    header: str
    body: list[Statement] = field(default_factory=list)


@dataclass(frozen=True)
class ThreadReduce:
    """Each of `threads` threads, `stride` apart, holds part of `state` and must get the whole."""

    state: str
    reducer: str
    state_type: str
    threads: int
    stride: int


Statement: TypeAlias = "str | Block | ThreadReduce"


def render(statements: Iterable[Statement]) -> str:
    return "\n".join(_lines(statements, ""))


def _lines(statements: Iterable[Statement], indent: str) -> Iterator[str]:
    for statement in statements:
        assert not isinstance(statement, ThreadReduce), "the cross-thread pass has not run"
        text = statement if isinstance(statement, str) else f"{statement.header} {{".lstrip()
        yield from (indent + line for line in text.split("\n"))
        if isinstance(statement, Block):
            yield from _lines(statement.body, indent + "  ")
            yield indent + "}"


def call(function: str, arguments: Iterable[str], width: int = 92) -> str:
    """`function(arguments)`, broken into lines."""
    lines = [f"{function}("]
    for argument in arguments:
        if len(lines[-1]) + len(argument) > width:
            lines[-1:] = lines[-1].rstrip(), "    "
        lines[-1] += f"{argument}, "
    return "\n".join(lines).removesuffix(", ") + ")"
