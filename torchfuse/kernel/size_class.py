"""Answers a schedule's questions about sizes, and remembers for which sizes the answers hold."""

from __future__ import annotations

from collections.abc import Mapping

from torchfuse.ir.index import Index, Symbol, at_most, evaluate, exact_quotient


class SizeClass:
    def __init__(self, values: Mapping[Symbol, int], aligned: bool = True) -> None:
        self.values = values
        #: Whether every tensor starts on a 16-byte boundary.
        self.aligned = aligned
        self._guards: dict[str, None] = {}

    @property
    def guards(self) -> list[str]:
        """Python conditions on the symbols."""
        return list(self._guards)

    def at_most(self, size: Index, limit: int) -> bool:
        if at_most(size, limit) or at_most(limit + 1, size):
            return at_most(size, limit)
        holds = evaluate(size, self.values) <= limit
        self._guards[f"{size} {'<=' if holds else '>'} {limit}"] = None
        return holds

    def exactly(self, symbol: Symbol) -> int:
        self._guards[f"{symbol} == {self.values[symbol]}"] = None
        return self.values[symbol]

    def among(self, size: Index, choices: tuple[int, ...]) -> bool:
        holds = evaluate(size, self.values) in choices
        if not isinstance(size, int):
            self._guards[f"{size} {'in' if holds else 'not in'} {set(choices)}"] = None
        return holds

    def divides(self, unit: int, size: Index) -> bool:
        if isinstance(size, int) or exact_quotient(size, unit) is not None:
            return not isinstance(size, int) or size % unit == 0
        holds = evaluate(size, self.values) % unit == 0
        self._guards[f"{size} % {unit} {'==' if holds else '!='} 0"] = None
        return holds

    def floor(self, size: Index, *marks: int) -> int:
        """A lower bound: the size itself if it is fixed, else the highest mark it reaches, or 0."""
        if isinstance(size, int):
            return size
        return next((m for m in sorted(marks, reverse=True) if not self.at_most(size, m - 1)), 0)

    def ceiling(self, size: Index, step: int = 2) -> int:
        """A bound on a size: itself if it is fixed, and otherwise the next power of `step`."""
        if isinstance(size, int):
            return size
        bound, value = step**2, evaluate(size, self.values)
        while bound < value:
            bound *= step
        self._guards[f"{bound // step if bound > step**2 else -1} < {size} <= {bound}"] = None
        return bound


def power_of_two_above(number: int) -> int:
    """The least power of two that is no smaller than `number`."""
    return 1 << max(number - 1, 0).bit_length()
