"""Reshapes a nest of shifted loads. Both targets use these."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace

from torchfuse.ir.index import (
    Axis,
    Clamp,
    Index,
    Mirror,
    at_most,
    axis,
    bounds,
    by_varying_part,
    ceil_div,
    typical,
)
from torchfuse.ir.layout import by_stride
from torchfuse.ir.scalar import NonNegative, Reduction
from torchfuse.ir.term import Rewriter, Term, walk
from torchfuse.kernel.section import Section
from torchfuse.kernel.unrolling import unrolled_fold

#: The pieces of a row this short would be slivers of a vector.
_SHORT_ROW = 16


def oriented(section: Section, by_loads: bool = False) -> Section:
    """With the taps just outside the fastest of the other axes. Stores settle a tie, or loads."""
    form = section.form
    accesses = [(each.offset, each.dtype.itemsize) for each in section.accesses]
    order = by_stride(form.parallel, accesses if by_loads else reversed(accesses))
    return replace(section, axes=(*order[:-1], *form.reduced, *order[-1:]), is_of_window=True)


def spelled_out(section: Section) -> Section:
    """A loop, in which each tap has terms of its own."""
    taps = section.form.reduced

    def folded(term: Term) -> Term:
        return unrolled_fold(term, taps) if isinstance(term, Reduction) else term

    return section.with_stores(map(Rewriter({}, folded), section.stores))


def interior_and_borders(section: Section, axes: Collection[Axis]) -> list[Section]:
    """The part in which no position nears an edge of those axes, and the slabs around it.

    The interior's positions are known to be in range, so it has no clamps and no selects.
    """
    borders = []
    for whole in axes:
        is_sliver = whole is section.axes[-1] and at_most(whole.extent, _SHORT_ROW)
        is_free = all(whole in each.axes for each in section.stores) and not section.limits
        if is_free and not is_sliver and (inner := _interior(section, whole)):
            start, end = inner
            for first, last in (0, start), (end, whole.extent):
                if last != first:
                    slab = axis(whole.name, last - first)
                    borders.append(section.substituted(whole, first + slab, slab))
            middle = axis(whole.name, end - start)
            section = section.substituted(whole, start + middle, middle)
    return [section, *borders]


def _interior(section: Section, whole: Axis) -> tuple[Index, Index] | None:
    start: Index = 0
    end = whole.extent
    for condition in _conditions(section):
        step = by_varying_part(condition).get((whole,))
        if not isinstance(step, int):
            continue
        rest = condition - whole * step
        ends = bounds(rest)
        if ends is None or (not isinstance(rest, int) and rest.axes - {*section.form.reduced}):
            continue
        if step > 0:
            start = max(start, ceil_div(-ends[0], step), key=typical)
        else:
            end = min(end, ends[0] // -step + 1, key=typical)
    if (start, end) == (0, whole.extent) or 2 * typical(end - start) < typical(whole.extent):
        return None
    # With symbolic sizes a small tensor may have no interior.
    is_sure = at_most(0, start) and at_most(start, end) and at_most(end, whole.extent)
    return (start, end) if is_sure else None


def _conditions(section: Section) -> Iterator[Index]:
    """Indices that are not negative in the interior."""
    for term in walk(section.stores):
        match term:
            case NonNegative(index):
                yield index
            case Clamp(index, last) | Mirror(index, last):
                yield from (index, last - index)
