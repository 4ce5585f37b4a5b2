"""Sends the accesses that run across a section's fastest axis through small tiles."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from torchfuse.ir.form import Columns
from torchfuse.ir.index import Axis, Index, stride_along
from torchfuse.ir.layout import volume
from torchfuse.ir.scalar import Load
from torchfuse.ir.term import Rewriter
from torchfuse.kernel.memory import Access, Buffer, Role, Store, Transpose
from torchfuse.kernel.section import Section
from torchfuse.kernel.size_class import SizeClass
from torchfuse.kernel.stages import Workspace, by_level

MAX_TILES = 5
_WORTH_TILES = 1 << 12


def crossing(section: Section, rows: Axis) -> list[Access]:
    """Accesses that are contiguous along `rows`, and strided along the fastest axis."""
    return [
        access
        for access in section.accesses
        if stride_along(access.offset, rows) == 1
        and stride_along(access.offset, section.axes[-1]) not in (None, 0, 1, -1)
    ]


def crossing_axis(section: Section) -> Axis | None:
    """The axis that most such accesses are contiguous along."""
    votes = Counter({rows: len(crossing(section, rows)) for rows in section.axes[:-1]})
    return next((rows for rows, count in votes.most_common(1) if count), None)


def swept_crossing(section: Section, rows: Axis) -> list[Access]:
    """The crossing accesses that a reduction makes at each point, and not once for each result."""
    form = section.form
    return [
        each
        for each in crossing(section, rows)
        if form.covers(each.axes) or (isinstance(each, Load) and each.axes & {*form.reduced})
    ]


def swept_across(section: Section, sizes: SizeClass) -> Axis | None:
    """The crossing axis, if the data of a large reduction crosses, and not just narrowly."""
    rows = crossing_axis(section)
    if not (rows and swept_crossing(section, rows)):
        return None
    is_thin = any(sizes.at_most(each.extent, 7) for each in (rows, section.axes[-1]))
    return None if is_thin or sizes.at_most(volume(section.axes), _WORTH_TILES) else rows


def as_rows(section: Section, across: Axis) -> Section | None:
    """Columns whose data lies along them are rows, if that is their only reduced axis."""
    is_main = all(section.form.covers(each.axes) for each in swept_crossing(section, across))
    is_turnable = isinstance(section.form, Columns) and section.form.reduced == (across,)
    return section.along(across) if is_main and is_turnable else None


def through_tiles(section: Section, rows: Axis, capacity: tuple[int, int, int]) -> Section:
    """`rows` and the fastest axis must already fit `capacity`: rows, columns and pitch."""
    cell = rows * capacity[2] + section.axes[-1]
    copies = transposes_of(section, rows, capacity)
    return redirected(section, {access: (copy, cell) for access, copy in copies.items()})


def transposes_of(
    section: Section, rows: Axis, capacity: tuple[int, int, int]
) -> dict[Access, Transpose]:
    columns = section.axes[-1]
    corner = Rewriter({rows: 0, columns: 0})
    return {
        access: Transpose(
            access.buffer,
            Buffer(f"tile{k}", Role.TILE, access.dtype, capacity[0] * capacity[2]),
            isinstance(access, Store),
            capacity,
            corner(access.offset),
            stride_along(access.offset, columns) or 0,
            section.trips(rows),
            section.trips(columns),
        )
        for k, access in enumerate(crossing(section, rows)[:MAX_TILES])
    }


def through_workspace(section: Section, rows: Axis, workspace: Workspace) -> list[list[Section]]:
    """For a nest that has no room for tiles: loops before and after it do the transposing."""
    accesses = swept_crossing(section, rows)
    copies = {
        load: workspace.place(load, [each for each in section.axes if each in load.axes])
        for load in accesses
        if isinstance(load, Load)
    }
    read = Rewriter({load: copy.read_back() for load, copy in copies.items()})
    stores, emptied = [], []
    for store in section.stores:
        if store in accesses:
            stores.append(workspace.place(read(store.value), section.axes))
            emptied.append(Store(store.buffer, store.offset, stores[-1].read_back()))
        else:
            stores.append(read(store))
    stages = by_level(section.with_stores(copies.values())), [section.with_stores(stores)]
    return [*stages, [section.with_stores(emptied)]] if emptied else [*stages]


def redirected(section: Section, tiles: Mapping[Access, tuple[Transpose, Index]]) -> Section:
    """Each of those accesses goes to a cell of a tile, which its `Transpose` fills or empties."""
    cells = {access: (copy.tile, cell) for access, (copy, cell) in tiles.items()}
    copies = tuple(copy for copy, _ in tiles.values())
    return replace(in_cells(section, cells), transposes=copies)


def in_cells(section: Section, cells: Mapping[Access, tuple[Buffer, Index]]) -> Section:
    read = Rewriter({a: Load(*cell, a.dtype) for a, cell in cells.items() if isinstance(a, Load)})
    stores = (Store(*cells[s], read(s.value)) if s in cells else read(s) for s in section.stores)
    return replace(section, stores=tuple(stores))
