"""Sends the accesses that run across a section's fastest axis through small tiles."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from torchfuse.ir.index import Axis, stride_along
from torchfuse.ir.scalar import Load
from torchfuse.ir.term import Rewriter
from torchfuse.kernel.memory import Access, Buffer, Role, Store, Transpose
from torchfuse.kernel.section import Section

MAX_TILES = 5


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


def through_tiles(section: Section, rows: Axis, capacity: tuple[int, int, int]) -> Section:
    """`rows` and the fastest axis must already fit `capacity`: rows, columns and pitch."""
    columns = section.axes[-1]
    corner = Rewriter({rows: 0, columns: 0})
    cell = rows * capacity[2] + columns

    tiles = {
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
    read = Rewriter({a: Load(t.tile, cell, a.dtype) for a, t in tiles.items() if not t.is_store})
    stores = [
        Store(tiles[store].tile, cell, read(store.value)) if store in tiles else read(store)
        for store in section.stores
    ]
    return replace(section, stores=tuple(stores), transposes=tuple(tiles.values()))
