"""Immutable, hash-consed terms: equal terms are one object, so common code is shared for free."""

from __future__ import annotations

import threading
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeVar
from weakref import WeakValueDictionary

_interned: WeakValueDictionary[tuple[Any, ...], Term] = WeakValueDictionary()
_interning = threading.RLock()


class _Interned(type):
    def __call__(cls, *fields: Any) -> Any:
        key = (cls, *fields)
        term = _interned.get(key)
        if term is None:
            term = super().__call__(*fields)
            term.digest = _digest((cls.__name__, *fields[: term.digested_fields]))
            term.axes = term.free_axes()
            with _interning:
                term = _interned.setdefault(key, term)
        return term


def _digest(field: Any) -> int:
    if isinstance(field, Term):
        return field.digest
    if isinstance(field, tuple):
        return hash(tuple(map(_digest, field)))
    return field if isinstance(field, int) else _text_digest(field)


@lru_cache(maxsize=4096)
def _text_digest(field: object) -> int:
    return zlib.crc32(str(field).encode())


class Term(metaclass=_Interned):
    """Subclasses are dataclasses with `eq=False`, built from positional arguments."""

    #: A hash that is the same in every process, so that sorted terms print the same source.
    digest: int
    #: How many of its leading fields the digest covers; None for all.
    digested_fields: int | None = None
    #: Each `Axis` that the term varies with.
    axes: frozenset[Any]

    @property
    def children(self) -> Sequence[Any]:
        """Terms, and plain integers where an index is constant."""
        return ()

    def rebuild(self, children: Sequence[Any]) -> Any:
        """This term over other children, simplified."""
        raise NotImplementedError

    def free_axes(self) -> frozenset[Any]:
        return axes_of(*self.children)

    def __reduce__(self) -> tuple[Any, ...]:
        """Through the constructor, which interns it."""
        return type(self), tuple(getattr(self, name) for name in self.__match_args__)  # type: ignore[attr-defined]


def axes_of(*terms: object) -> frozenset[Any]:
    found: frozenset[Any] = frozenset()
    for term in terms:
        if isinstance(term, Term) and not term.axes <= found:
            found = found | term.axes if found else term.axes
    return found


def walk(roots: Iterable[Any], stop: Callable[[Any], bool] | None = None) -> Iterator[Any]:
    """Each term once, children first, without those that `stop` accepts or what lies below them.

    It uses no recursion: a fused chain can be hundreds of operations deep.
    """
    seen: set[Term] = set()
    stack = [(root, False) for root in roots][::-1]
    while stack:
        term, expanded = stack.pop()
        if expanded:
            yield term
        elif isinstance(term, Term) and term not in seen and not (stop and stop(term)):
            seen.add(term)
            stack.append((term, True))
            stack.extend([(child, False) for child in reversed(term.children)])


Found = TypeVar("Found", bound=Term)


def find(cls: type[Found], roots: Iterable[Any]) -> list[Found]:
    return [term for term in walk(roots) if isinstance(term, cls)]


class Rewriter:
    """Replaces terms everywhere at once, and simplifies what stands above them.

    Every other term goes through `then`, after its children have.
    """

    def __init__(
        self, replacements: Mapping[Any, Any], then: Callable[[Any], Any] | None = None
    ) -> None:
        self._done = {old: new for old, new in replacements.items() if isinstance(old, Term)}
        self._then = then
        self.is_identity = not then and all(old is new for old, new in self._done.items())

    def __call__(self, root: Any) -> Any:
        if self.is_identity or not isinstance(root, Term):
            return root
        done = self._done
        for term in walk([root], done.__contains__):
            old = term.children
            new = [done.get(child, child) for child in old]
            rebuilt = term if new == list(old) else term.rebuild(new)
            done[term] = self._then(rebuilt) if self._then else rebuilt
        return done[root]
