"""The shapes that a loop nest can have. The planner, the sections and the schedules share them."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence, Set
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from torchfuse.ir.index import Axis


@dataclass(frozen=True)
class Form:
    """A nest's axes in named groups. Each group is in memory order, with the slowest first."""

    #: What a report calls it, as a kernel's `kind`.
    name: ClassVar[str]

    axes: tuple[Axis, ...]
    #: The axes that one sweep runs over.
    reduced: tuple[Axis, ...]

    @cached_property
    def parallel(self) -> tuple[Axis, ...]:
        return tuple(each for each in self.axes if each not in self.reduced)

    @cached_property
    def _everything(self) -> frozenset[Axis]:
        return frozenset(self.axes)

    @property
    def groups(self) -> tuple[tuple[Axis, ...], ...]:
        """Each set of axes that something is reduced over."""
        return (self.reduced,)

    def covers(self, axes: Set[Axis]) -> bool:
        """Whether an access with these axes is the nest's main data: new at every point.

        In a layer norm the input is, and the weight, which every row reads again, is not.
        """
        return axes >= self._everything

    def visits_once(self, axes: Set[Axis]) -> bool:
        """Whether some part of the nest runs exactly once for each point of `axes`."""
        return axes in (self._everything, {*self.parallel})

    def can_repeat(self, axes: Set[Axis]) -> bool:
        """Whether a value with these axes can be stored, if storing it again does no harm."""
        return axes > {*self.parallel}


@dataclass(frozen=True)
class Loop(Form):
    """Nothing is reduced."""

    name = "loop"

    @property
    def groups(self) -> tuple[tuple[Axis, ...], ...]:
        return ()


@dataclass(frozen=True)
class Rows(Form):
    """The fastest axis is among the reduced ones."""

    name = "row"


@dataclass(frozen=True)
class Columns(Form):
    """The fastest axis is not reduced."""

    name = "column"


@dataclass(frozen=True)
class Mixed(Form):
    """Rows and columns of the same data, as in a norm's backward. Sweeps run along the rows."""

    name = "mixed"

    #: The axes that the columns are reduced over.
    down: tuple[Axis, ...]

    @property
    def groups(self) -> tuple[tuple[Axis, ...], ...]:
        return self.reduced, self.down

    def visits_once(self, axes: Set[Axis]) -> bool:
        return super().visits_once(axes) or axes == {*self.reduced}

    def can_repeat(self, axes: Set[Axis]) -> bool:
        return False


#: From the simplest. A kernel that has several reports the last.
FORMS = (Loop, Columns, Rows, Mixed)


def classify(axes: Sequence[Axis], reductions: Iterable[Collection[Axis]]) -> Form | None:
    """The form of a nest, from its axes in memory order and the axes of each of its reductions."""
    axes = tuple(axes)
    groups = {tuple(each for each in axes if each in over) for over in reductions}
    match sorted(groups, key=lambda group: axes[-1:] != group[-1:]):
        case []:
            return Loop(axes, ())
        case [only]:
            return Rows(axes, only) if axes[-1] in only else Columns(axes, only)
        case [along, down] if axes[-1] in along and {*along}.isdisjoint(down):
            return Mixed(axes, along, down)
    return None
