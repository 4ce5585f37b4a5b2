"""Rows too short for packs of their own: a block moves many at once through shared memory.

Together they are one run of memory, so it takes whole packs whatever their length. The threads
then work on single elements.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from torchfuse.ir.index import Axis, Index, ceil_div, clamp, fixed, round_up, stride_along
from torchfuse.ir.layout import volume
from torchfuse.kernel.memory import Buffer, Role, RunCopy
from torchfuse.kernel.section import Section
from torchfuse.kernel.size_class import power_of_two_above
from torchfuse.kernel.transposes import in_cells
from torchfuse.kernel.unrolling import with_rows_unrolled
from torchfuse.schedule.common import bytes_moved
from torchfuse.schedule.gpu.runs import Stretch, stretches_of
from torchfuse.schedule.gpu.teams import (
    BANK_BYTES,
    BANKS,
    BLOCK,
    PACK_BYTES,
    Machine,
    Teams,
    as_axis,
    dealt,
    fitted,
    widest_pack,
)

#: In elements. A longer row has packs of its own, and loses little at its edges.
_LONGEST_ROW = 384
#: Below this many elements, a kernel takes no longer than its launch.
_WORTH_STAGING = 1 << 16
#: What a block's tiles may take, which leaves room for eight blocks on a multiprocessor.
_TILE_BYTES = 26 << 10
_MOST_POINTS = 16


def staged(section: Section, machine: Machine) -> Teams | None:
    """For a loop or for rows."""
    if len(section.axes) < 2 or section.limits:
        return None
    data = [each.offset for each in section.accesses if section.form.covers(each.axes)]
    channels = [
        each
        for each in section.axes[-2:]
        if each.extent == 3 and any(stride_along(offset, each) == 1 for offset in data)
    ]
    length = section.axes[-1].extent
    is_short = isinstance(length, int) and length <= _LONGEST_ROW
    if not (channels or (is_short and length % widest_pack(section) != 0)):
        return None
    if machine.sizes.at_most(volume(section.axes), _WORTH_STAGING):
        return None
    flat = with_rows_unrolled(section.along(channels[0])) if channels else None
    teams = of_loop(flat, (), machine) if flat and flat.axes and not flat.reductions else None
    if is_short and not teams and not section.reductions:
        teams = of_loop(section, section.axes[-1:], machine)
    elif is_short and not teams and section.form.reduced == section.axes[-1:]:
        teams = _of_rows(section, machine)
    return teams and replace(teams, bytes_moved=bytes_moved(section, machine.sizes))


def of_loop(section: Section, row: Sequence[Axis], machine: Machine) -> Teams | None:
    along, length = section.axes[-1 - len(row)], fixed(volume(row))
    if not (stretches := stretches_of(section, along, row)):
        return None
    count = _rows_that_fit(stretches, BLOCK * _MOST_POINTS // length)
    if count * length < BLOCK:
        return None
    apart = 1 if row else _rows_to_a_word(stretches)
    if not (found := _through_runs(section, along, stretches, count, apart, machine)):
        return None
    section, within = found
    shared: list[Index] = [within, *row]
    if row and (group := _rows_to_a_warp(stretches, length)) in range(2, count + 1):
        section, groups, member = section.tiled(within, group)
        section, shared = section.along(as_axis(member, "member")), [groups, member, *row]
    teams = dealt(section, shared, machine.sizes, widest=1)
    return replace(teams, in_flight=-(-count * length // BLOCK))


def _of_rows(section: Section, machine: Machine) -> Teams | None:
    """A warp has the same element of 32 rows, which an odd length spreads over all the banks.
    If so many do not fit, it has one row.
    """
    *_, along, row = section.axes
    if not (stretches := stretches_of(section, along, [row])):
        return None
    count, apart = _rows_that_fit(stretches, BLOCK), _rows_to_a_word(stretches)
    side_by_side = count
    if count < BANKS * apart:
        count, apart, side_by_side = min(count, BLOCK // BANKS), 1, 1
    if not (found := _through_runs(section, along, stretches, count, apart, machine)):
        return None
    teams = replace(dealt(found[0], [row], machine.sizes, widest=1), side_by_side=side_by_side)
    return fitted(teams, section, [BLOCK // count], machine)


def _rows_that_fit(stretches: Sequence[Stretch], most: int) -> int:
    """A power of two."""
    each_row = sum(each.stride * each.itemsize for each in stretches)
    return power_of_two_above(max(min(most, _TILE_BYTES // each_row), 1) + 1) // 2


def _rows_to_a_word(stretches: Sequence[Stretch]) -> int:
    widest = max(stretches, key=lambda each: each.stride * each.itemsize)
    return max(1, BANK_BYTES // widest.itemsize)


def _rows_to_a_warp(stretches: Sequence[Stretch], length: int) -> int:
    """Where a loop takes only a part of each row at once, such as one half, the parts of
    neighbouring rows meet in the banks. A warp then has as many rows as start in different ones.
    """
    widest = max(stretches, key=lambda each: len(each.accesses) * each.stride)
    words, rest = divmod(widest.stride * widest.itemsize, BANK_BYTES)
    return 1 if widest.stride == length or rest else BANKS // math.gcd(words, BANKS)


def _through_runs(
    section: Section,
    along: Axis,
    stretches: Sequence[Stretch],
    count: int,
    apart: int,
    machine: Machine,
) -> tuple[Section, Axis] | None:
    """With a tile of `count` rows for each block. Also gives the axis of those rows.

    With `apart` 2, as for 16-bit elements, one warp takes the even rows of 64 and the next the odd
    ones. Rows of odd length are then an odd number of banks apart, and never conflict.
    Threads past the last row repeat it, into cells that are not copied out.
    """
    units = [PACK_BYTES // each.itemsize for each in stretches]
    capacities = [
        fixed(round_up((count - 1) * each.stride + each.span + unit - 1, unit))
        for each, unit in zip(stretches, units, strict=True)
    ]
    taken = sum(n * each.itemsize for n, each in zip(capacities, stretches, strict=True))
    if count == 1 or machine.sizes.at_most(along.extent, 2 * count) or not machine.reserve(taken):
        return None
    tile, within = Axis(f"{along}o", ceil_div(along.extent, count)), Axis(f"{along}i", count)
    group = BANKS * apart
    own = within // group * group + within % BANKS * apart + within // BANKS % apart
    own = own if apart > 1 else within
    last = clamp(along.extent - 1 - tile * count, count - 1)
    existing = own - clamp(own - last, count - 1)
    cells, runs = {}, []
    for k, (stretch, unit, capacity) in enumerate(zip(stretches, units, capacities, strict=True)):
        buffer, start = stretch.accesses[0].buffer, stretch.first + tile * count * stretch.stride
        array = Buffer(f"run{k}", Role.TILE, buffer.dtype, capacity)
        aligned = machine.sizes.aligned and (stretch.is_store or buffer in machine.ends)
        length, room = last * stretch.stride + stretch.span, machine.ends.get(buffer, 0) - start
        runs.append(RunCopy(buffer, array, stretch.is_store, aligned, start, length, room))
        row = (own if stretch.is_store else existing) - along
        for access in stretch.accesses:
            cells[access] = (
                array,
                start % unit + access.offset - stretch.first + row * stretch.stride,
            )
    section = in_cells(section, cells).substituted(along, tile * count + existing, tile, within)
    return replace(section, runs=tuple(runs)), within
