"""The loop IR, and its printer. Expressions are already text here; structure is not."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import TypeAlias

_WIDTH = 92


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


def call(function: str, arguments: Iterable[str]) -> str:
    """`function(arguments)`, with the arguments on lines of their own if they are many."""
    lines = [""]
    for argument in arguments:
        if len(lines[-1]) + len(argument) > _WIDTH:
            lines.append("")
        lines[-1] += f"{argument}, "
    start = "\n    " if len(lines[0]) > _WIDTH // 2 else ""
    return f"{function}({start}" + "\n    ".join(map(str.rstrip, lines)).removesuffix(",") + ")"
