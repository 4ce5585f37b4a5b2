"""Finds the accesses that, over several rows, make up one run of memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torchfuse.ir.index import Axis, Index, bounds, fixed, stride_along
from torchfuse.ir.layout import volume
from torchfuse.ir.scalar import Load
from torchfuse.ir.term import Rewriter, axes_of, find
from torchfuse.kernel.memory import Access, Buffer, Store
from torchfuse.kernel.section import Section

#: The first and last element that an access takes of a row.
_Reach = tuple[Index, Index, Access]


@dataclass(frozen=True)
class Stretch:
    """Accesses that between them take `span` neighbouring elements of each row."""

    accesses: tuple[Access, ...]
    #: Where those start in the row 0, and the distance to the next row's: 0 for a weight.
    first: Index
    stride: int
    span: int

    @property
    def itemsize(self) -> int:
        return self.accesses[0].dtype.itemsize

    @property
    def is_store(self) -> bool:
        return isinstance(self.accesses[0], Store)


def stretches_of(section: Section, along: Axis, row: Sequence[Axis]) -> list[Stretch]:
    """Empty unless all the stores and all the data are runs, with no gaps in what is stored."""
    groups: dict[tuple[Buffer, bool, Index, int], list[_Reach]] = defaultdict(list)
    for access in section.accesses:
        stride = stride_along(access.offset, along)
        is_plain = access.buffer.in_global_memory and not find(Load, [access.offset])
        is_fixed = all(isinstance(stride_along(access.offset, each), int) for each in row)
        if is_plain and is_fixed and isinstance(stride, int) and stride >= 0:
            start = Rewriter(dict.fromkeys([along, *row], 0))(access.offset)
            base = start - Rewriter(dict.fromkeys(axes_of(start), 0))(start)
            ends = bounds(access.offset - base - along * stride)
            assert ends is not None
            groups[access.buffer, isinstance(access, Store), base, stride].append((*ends, access))
    stretches = [
        stretch
        for (_, _, base, stride), members in groups.items()
        for stretch in _clustered(members, base, stride)
        if _is_worth_a_run(stretch, row)
    ]
    moved = {access for each in stretches for access in each.accesses}
    needed = (x for x in section.accesses if isinstance(x, Store) or section.form.covers(x.axes))
    return stretches if moved.issuperset(needed) else []


def _clustered(members: list[_Reach], base: Index, stride: int) -> Iterator[Stretch]:
    """The channels of a pixel are one stretch, and the planes of a picture one each."""
    while members:
        origin = members[0][0]
        near = [
            each
            for each in members
            if isinstance(gap := each[0] - origin, int) and abs(gap) < max(stride, 1)
        ]
        ends = [fixed(end - origin) for each in near for end in each[:2]]
        first, span = base + origin + min(ends), max(ends) - min(ends) + 1
        yield Stretch(tuple(access for _, _, access in near), first, stride, span)
        members = [each for each in members if each not in near]


def _is_worth_a_run(stretch: Stretch, row: Sequence[Axis]) -> bool:
    offsets = (axes_of(each.offset) for each in stretch.accesses)
    used = sum(fixed(volume([each for each in row if each in axes])) for axes in offsets)
    if stretch.is_store:
        return used == stretch.span == stretch.stride
    if stretch.stride == 0:
        return 1 < stretch.span <= used
    return stretch.span <= stretch.stride < 2 * used
