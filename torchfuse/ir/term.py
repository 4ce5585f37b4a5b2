"""Immutable, hash-consed terms: equal terms are one object, so common code is shared for free."""

from __future__ import annotations

import threading
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import WeakValueDictionary

if TYPE_CHECKING:
    from torchfuse.ir.index import Axis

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
    #: The loop axes that the term varies with.
    axes: frozenset[Axis]

    @property
    def children(self) -> Sequence[Any]:
        """Terms, and plain integers where an index is constant."""
        return ()

    def rebuild(self, children: Sequence[Any]) -> Any:
        """This term over other children, simplified."""
        raise NotImplementedError

    def free_axes(self) -> frozenset[Axis]:
        return axes_of(*self.children)

    def __reduce__(self) -> tuple[Any, ...]:
        """Through the constructor, which interns it."""
        return type(self), tuple(getattr(self, name) for name in self.__match_args__)  # type: ignore[attr-defined]


def axes_of(*terms: object) -> frozenset[Axis]:
    found: frozenset[Axis] = frozenset()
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


def find(kind: type[Found], roots: Iterable[Any]) -> list[Found]:
    return [term for term in walk(roots) if isinstance(term, kind)]


class Rewriter:
    """Replaces terms everywhere at once, and simplifies what stands above them."""

    def __init__(self, replacements: Mapping[Any, Any]) -> None:
        self._done = {old: new for old, new in replacements.items() if isinstance(old, Term)}
        self.is_identity = all(old is new for old, new in self._done.items())

    def __call__(self, root: Any) -> Any:
        if self.is_identity or not isinstance(root, Term):
            return root
        done = self._done
        for term in walk([root], done.__contains__):
            old = term.children
            new = [done.get(child, child) for child in old]
            done[term] = term if new == list(old) else term.rebuild(new)
        return done[root]
