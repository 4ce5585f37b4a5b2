"""Whole packs for rows that start or end within one.

A row's packs begin `Skew` elements before it does, where its main tensor has a boundary of 16
bytes. Lanes outside the row are masked. The skew comes from offsets and never from addresses, so
the order of a sum still depends on shapes alone.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from torchfuse.ir.index import (
    Axis,
    Index,
    Residue,
    at_most,
    bounds,
    by_varying_part,
    ceil_div,
    fixed,
    stride_along,
)
from torchfuse.ir.scalar import Load
from torchfuse.ir.term import Rewriter, axes_of, find
from torchfuse.kernel.memory import Access, Buffer, Store
from torchfuse.kernel.section import Section
from torchfuse.kernel.size_class import SizeClass

#: In a shorter row, too many lanes would be idle.
_FEWEST_PACKS = 12
_NARROWEST_BYTES = 8
#: Neighbouring threads that make it worth relaying a store, whose ends are stored in pieces.
RELAY_THREADS = 16


class Skew(Axis):
    """A thread works it out for each pack. It makes no term vary: a weight stays a weight."""

    def free_axes(self) -> frozenset[Axis]:
        return frozenset()


def is_multiple(index: Index, unit: int, sizes: SizeClass) -> bool:
    def is_congruent(part: tuple[Index, ...]) -> bool:
        return len(part) == 1 and isinstance(part[0], Residue) and part[0].divisor % unit == 0

    steps = by_varying_part(index)
    index += sum((p[0].children[0] - p[0]) * n for p, n in steps.items() if is_congruent(p))
    return all(sizes.divides(unit, step) for step in by_varying_part(index).values())


def is_out_of_line(accesses: Iterable[Access], along: Axis, sizes: SizeClass) -> bool:
    """Whether the rows of one of them leave a thread less than 8 bytes for each access."""
    return sizes.aligned and any(
        not is_multiple(each.offset - along, max(1, _NARROWEST_BYTES // each.dtype.itemsize), sizes)
        for each in accesses
        if each.buffer.in_global_memory and stride_along(each.offset, along) == 1
    )


def stores_out_of_line(section: Section, sizes: SizeClass) -> bool:
    """Of those that it makes at each point."""
    stores = (each for each in section.stores if section.form.covers(each.axes))
    return is_out_of_line(stores, section.axes[-1], sizes)


def leader(section: Section, along: Axis) -> Access | None:
    """The access that packs line up with. A store, if any: only a load can be shifted cheaply."""
    in_order = (
        each
        for each in section.accesses
        if each.buffer.in_global_memory and stride_along(each.offset, along) == 1
        if not find(Load, [each.offset])
    )
    return max(in_order, key=lambda each: (len(each.axes), isinstance(each, Store)), default=None)


def peeled(
    section: Section, lane: Axis, sizes: SizeClass, down: Axis | None, in_step: bool, relays: bool
) -> tuple[Section, Axis] | None:
    """With an axis of packs, and `lane`, in the place of the fastest. None if that is no gain."""
    fastest, width = section.axes[-1], fixed(lane.extent)
    if width == 1 or not (first := leader(section, fastest)):
        return None
    length, start = section.trips(fastest), first.offset - fastest
    lengths = [fastest.extent, *by_varying_part(section.limit(fastest) or 0).values()]
    in_line = is_multiple(start, width, sizes)
    if all(sizes.divides(width, n) for n in lengths) and (in_line or isinstance(first, Load)):
        return None
    is_whole = in_line and sizes.divides(width, fastest.extent)
    if not is_whole and sizes.at_most(fastest.extent, _FEWEST_PACKS * width):
        return None
    # A thread that keeps a state for each of its columns must meet the same ones in every row.
    keeps_columns = in_step or relays or (down and down in axes_of(start % width))
    origin = 0 if in_line or keeps_columns else start
    stores = (s.offset - fastest for s in section.stores if section.form.covers(s.axes))
    if not relays and not all(is_multiple(each - origin, width, sizes) for each in stores):
        return None
    skew = Skew("skew", width) if origin != 0 else 0
    packs = Axis(f"{fastest}o", ceil_div(fastest.extent + (width - 1) * (skew != 0), width))
    position = packs * width + lane - skew
    rest = replace(section, limits=tuple(x for x in section.limits if x[0] is not fastest))
    section = rest.substituted(fastest, position, packs, lane)
    return replace(section, limits=(*section.limits, (position, length))), packs


def lanes_in_row(section: Section, lane: Axis) -> tuple[Index, Index] | None:
    """The lanes at which the row starts and stops. They may lie outside the pack."""
    for position, length in section.limits:
        if position is not lane and lane in axes_of(position):
            start = position - lane
            return -start if find(Skew, [start]) else 0, length - start
    return None


def boundary(section: Section, lane: Axis) -> tuple[Skew | None, Index]:
    """The skew, and the offset that it makes a multiple of a pack."""
    skews = find(Skew, (position for position, _ in section.limits))
    first = leader(section, lane)
    return (skews[0], Rewriter({lane: 0})(first.offset)) if skews and first else (None, 0)


def known_ends(sections: Iterable[Section]) -> dict[Buffer, Index]:
    """For each buffer, how many elements it is sure to have. A load may take them all unasked."""
    ends: dict[Buffer, Index] = {}
    for access in (each for section in sections for each in section.accesses):
        parts = [axes_of(*part) for part in by_varying_part(access.offset)]
        # The bounds of a sum are reached only if its terms vary apart from each other.
        if sum(map(len, parts)) == len(axes_of(access.offset)):
            reach = bounds(access.offset)
            if reach and at_most(ends.get(access.buffer, 0), reach[1] + 1):
                ends[access.buffer] = reach[1] + 1
    return ends
