"""Transposed operands on a GPU: each block takes a tile of them through shared memory."""

from __future__ import annotations

from dataclasses import replace

from torchfuse.ir.dtypes import math_dtype
from torchfuse.ir.index import Axis, Index, clamp, fixed
from torchfuse.ir.scalar import Load
from torchfuse.kernel.memory import Buffer, Role, SharedTranspose, Store, Transpose
from torchfuse.kernel.section import Section
from torchfuse.kernel.stages import in_two_steps
from torchfuse.kernel.transposes import (
    MAX_TILES,
    crossing,
    crossing_axis,
    redirected,
    transposes_of,
)
from torchfuse.schedule.common import bytes_moved
from torchfuse.schedule.gpu.peeling import RELAY_THREADS, is_multiple, is_out_of_line
from torchfuse.schedule.gpu.teams import (
    BANK_BYTES,
    BANKS,
    BLOCK,
    PACK_BYTES,
    Machine,
    Pieces,
    Teams,
    as_axis,
    dealt,
    widest_pack,
)

#: Of a tile that is reduced along its rows: its columns, and the threads that share each row.
_REDUCED_COLUMNS, _TEAM = 128, 8
_FEW_ACCESSES = 4


def transposing(section: Section, machine: Machine) -> Teams | None:
    """For a loop. Each block is one team."""
    rows, sizes = crossing_axis(section), machine.sizes
    if not rows or any(sizes.at_most(each.extent, 7) for each in (rows, section.axes[-1])):
        return None
    columns, width, side = section.axes[-1], widest_pack(section), _side(section, rows)
    data = [each for each in section.accesses if section.form.covers(each.axes)]
    stores = [each for each in crossing(section, rows) if isinstance(each, Store)]
    # A side that is out of line is longer, so that less of it is edge.
    height, length = (
        2 * side
        if is_out_of_line(each, along, sizes) and not sizes.at_most(along.extent, side)
        else side
        for each, along in ((stores, rows), (data, columns))
    )
    if length > side and len(data) > _FEW_ACCESSES:  # Each load is two packs, so they would spill.
        height = min(height, BANKS)
    for shape in dict.fromkeys([(height, length), (side, length), (side, side), (BANKS, BANKS)]):
        if found := _in_tiles(section, rows, shape, shape[1] // width, machine):
            break
    else:
        return None
    section, row = found
    relays = shape[1] >= RELAY_THREADS * width and is_out_of_line(data, columns, sizes)
    teams = dealt(section, [row, section.axes[-1]], sizes, peels=relays, relays=relays)
    return replace(teams, in_flight=-(-fixed(teams.element.extent) // BLOCK))


def reduced_in_tiles(section: Section, rows: Axis, machine: Machine) -> Pieces:
    """For long rows that take one sweep: a team for each row of a tile, and a second stage."""
    columns, sizes = section.axes[-1], machine.sizes
    if section.prefixes or any(each.in_place for each in section.stores):
        return []
    if sizes.at_most(columns.extent, 2 * _REDUCED_COLUMNS) or sizes.at_most(rows.extent, BANKS - 1):
        return []
    if not all(isinstance(each, Load) for each in crossing(section, rows)):
        return []
    shape = min(_side(section, rows), machine.largest_team // _TEAM), _REDUCED_COLUMNS
    if not machine.has_room(_tile_bytes(section, rows, shape, _TEAM)):
        return []
    section, _, within = section.tiled(columns, _REDUCED_COLUMNS)
    ordered = section.along(rows).along(as_axis(within, "within"))
    partials, total = in_two_steps(ordered, [within], machine.workspace)
    moved = bytes_moved(partials, sizes)
    found = _in_tiles(partials, rows, shape, _TEAM, machine)
    assert found
    section, row = found
    # Teams past the last row repeat it, since they must all help to fill the tile.
    last = section.trips(row) - 1
    section = replace(section, limits=tuple(x for x in section.limits if x[0] is not row))
    section = section.substituted(row, clamp(row, last), row)
    teams = dealt(section, section.axes[-1:], sizes, peels=True, in_step=True)
    in_flight = -(-fixed(teams.element.extent) // _TEAM)
    shaped = replace(teams, size=_TEAM, in_flight=in_flight, threads=shape[0] * _TEAM)
    return [replace(shaped, bytes_moved=moved), total]


def _side(section: Section, rows: Axis) -> int:
    sizes = (each.dtype.itemsize for each in crossing(section, rows)[:MAX_TILES])
    return 2 * BANKS if max(sizes) <= 2 else BANKS


def _gap(packs: int) -> int:
    """The cells left free after every 32, if a warp has that many packs of each of its lines."""
    return max(2, BANKS // packs)


def _pitch(columns: int, packs: int) -> int:
    """It is odd, which spreads a column of the tile over all the banks."""
    return columns + (columns // BANKS - 1) * _gap(packs) + 1


def _cells(shape: tuple[int, int], packs: int) -> int:
    return shape[0] * _pitch(shape[1], packs) + BANKS  # The gaps between rows add up to less.


def _tile_bytes(section: Section, rows: Axis, shape: tuple[int, int], packs: int) -> int:
    sizes = (max(x.dtype.itemsize, BANK_BYTES) for x in crossing(section, rows)[:MAX_TILES])
    return _cells(shape, packs) * sum(sizes)


def _in_tiles(
    section: Section, rows: Axis, shape: tuple[int, int], packs: int, machine: Machine
) -> tuple[Section, Axis] | None:
    """Also gives the axis of a tile's rows. A warp takes `packs` of each row at once."""
    if not machine.reserve(_tile_bytes(section, rows, shape, packs)):
        return None
    if section.axes[-1].extent != shape[1]:
        section, _, _ = section.tiled(section.axes[-1], shape[1])
    section, _, within = section.tiled(rows, shape[0])
    row, column, pitch = as_axis(within, "row"), section.axes[-1], _pitch(shape[1], packs)
    tiles = {}
    for access, copy in transposes_of(section, row, (*shape, pitch)).items():
        shared = _in_packs(copy, section.limit(row), _cells(shape, packs), _gap(packs), machine)
        gaps = row // BANKS * shared.gaps[0] + column // BANKS * shared.gaps[1]
        tiles[access] = shared, row * pitch + column + gaps
    return redirected(section, tiles), row


def _in_packs(
    copy: Transpose, limit: Index | None, cells: int, column_gap: int, machine: Machine
) -> SharedTranspose:
    """With wide accesses, and 16-bit floats widened to fill a bank."""
    dtype, sizes, height = copy.tile.dtype, machine.sizes, copy.capacity[0]
    held = math_dtype(dtype) if dtype.is_floating_point and dtype.itemsize == 2 else dtype
    unit, room = PACK_BYTES // dtype.itemsize, machine.ends.get(copy.buffer, 0)
    ends = copy.start, copy.stride, limit or 0
    is_whole = sizes.aligned and all(is_multiple(each, unit, sizes) for each in ends)
    can_shift = sizes.aligned and (height >= RELAY_THREADS * unit if copy.is_store else room != 0)
    if not (is_whole or can_shift):
        unit, is_whole = 1, True
    sides = copy.buffer, Buffer(copy.tile.name, Role.TILE, held, cells), copy.is_store
    place = copy.start, copy.stride, copy.rows, copy.columns
    gaps = _gap(height // unit), column_gap
    return SharedTranspose(*sides, copy.capacity, *place, gaps, unit, is_whole, room)
