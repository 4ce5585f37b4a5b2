"""The open blocks of a function, and the terms that already have a name in them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from torchfuse.ir.term import Term


class _Known(NamedTuple):
    text: str
    depth: int
    #: The buffers and variables that it was computed from, of those that the function changes.
    sources: frozenset[Hashable]


class Scopes:
    """A block joins its parent only when it closes, so what is hoisted out of it comes first."""

    def __init__(self, changing: Iterable[Hashable]) -> None:
        self._lines: list[list[str]] = [[]]
        self._terms: list[list[Term]] = [[]]
        #: For each block, what its own bindings hide.
        self._hidden: list[dict[Term, _Known]] = [{}]
        self._known: dict[Term, _Known] = {}
        #: For each buffer or variable that changes, the outermost block in which it is up to date.
        self._current_at = dict.fromkeys(changing, 0)
        self._computed_from: dict[Hashable, list[Term]] = defaultdict(list)

    @property
    def depth(self) -> int:
        return len(self._lines) - 1

    def add(self, line: str, depth: int = -1) -> None:
        self._lines[depth].append(line)

    def open(self) -> None:
        self._lines.append([])
        self._terms.append([])
        self._hidden.append({})

    def close(self) -> list[str]:
        depth = self.depth
        for term in self._terms.pop():
            if term in self._known and self._known[term].depth == depth:
                del self._known[term]
        self._known |= self._hidden.pop()
        for place, at in self._current_at.items():
            if at == depth:
                self._current_at[place] = depth - 1
        return self._lines.pop()

    def knows(self, term: Term) -> bool:
        return term in self._known

    def text(self, term: Term) -> str:
        return self._known[term].text

    def bind(self, term: Term, text: str) -> None:
        """Records the text of a term, until the innermost block closes."""
        if term in self._known and self._known[term].depth < self.depth:
            self._hidden[-1][term] = self._known[term]
        self._known[term] = _Known(text, self.depth, frozenset())
        self._terms[-1].append(term)

    def hoist(self, term: Term, text: str, place: Hashable = None) -> int:
        """Binds a term, which reads `place`, in the outermost block that can hold it."""
        depth, sources = 0, frozenset[Hashable]()
        if place in self._current_at:
            depth, sources = self._current_at[place], frozenset([place])
        for part in (*term.children, *term.axes):
            if known := self._known.get(part):
                depth = max(depth, known.depth)
                sources = sources | known.sources if known.sources else sources
        self._known[term] = _Known(text, depth, sources)
        self._terms[depth].append(term)
        for each in sources:
            self._computed_from[each].append(term)
        return depth

    def change(self, places: Iterable[Hashable]) -> None:
        """Forgets each term that was computed from these buffers or variables."""
        for place in places:
            self._current_at[place] = self.depth
            for term in self._computed_from.pop(place, ()):
                self._known.pop(term, None)
