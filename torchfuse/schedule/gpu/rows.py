"""Rows on a GPU: a team of threads owns each row."""

from __future__ import annotations

import math
from dataclasses import replace

from torchfuse.ir.index import Axis, Index, stride_along
from torchfuse.ir.layout import volume
from torchfuse.kernel.grouping import group
from torchfuse.kernel.pairing import pair_reductions
from torchfuse.kernel.section import Section
from torchfuse.kernel.size_class import SizeClass, power_of_two_above
from torchfuse.kernel.stages import in_two_steps, unfuse
from torchfuse.kernel.sweeps import is_single_sweep
from torchfuse.kernel.transposes import swept_across, swept_crossing, through_workspace
from torchfuse.schedule.gpu.kept import with_columns_kept
from torchfuse.schedule.gpu.staging import staged
from torchfuse.schedule.gpu.streaming import resident_or_streamed
from torchfuse.schedule.gpu.teams import (
    BLOCK,
    IN_FLIGHT,
    SECTOR_BYTES,
    Machine,
    Pieces,
    Teams,
    dealt,
    fitted,
    widest_pack,
)
from torchfuse.schedule.gpu.transposing import reduced_in_tiles

_MOST_SIDE_BY_SIDE = 16
#: A pass over fewer elements takes less time than a launch.
_WORTH_STAGES = 1 << 18
#: The runs that are added up as one column.
_RUNS_IN_A_CHUNK = 256


def schedule(section: Section, machine: Machine) -> Pieces:
    reduced, across = section.form.reduced, None
    if not machine.sizes.at_most(volume(section.axes), _WORTH_STAGES):
        across = swept_across(section, machine.sizes)
        if across and is_single_sweep(section):
            if across in reduced:
                others = [each for each in reduced if each is not across]
                return in_two_steps(section, others, machine.workspace)
            if tiled := reduced_in_tiles(section, across, machine):
                return tiled
        if _wastes_sectors(section, machine):
            return _as_columns(section, machine)
    if teams := staged(section, machine):
        return [teams]
    if across and teams_for(section, machine).side_by_side == 1:
        return through_workspace(section, across, machine.workspace)
    return resident_or_streamed(section, machine, teams_for)


def teams_for(section: Section, machine: Machine, down: Axis | None = None) -> Teams:
    """With `down`, a team takes those rows in turn, and keeps partial columns."""
    sizes, warp = machine.sizes, machine.target.warp_size
    column_bytes = sum(each.dtype.itemsize for each in section.reductions if down in each.over)
    if side_by_side := _side_by_side(section, machine, down, column_bytes):
        return side_by_side
    teams, size = dealt(section, section.form.reduced, sizes, down, peels=True), BLOCK
    if sizes.at_most(teams.element.extent, BLOCK * IN_FLIGHT):
        packs = power_of_two_above(sizes.ceiling(teams.element.extent))
        # Short rows share a warp. Where rows are few, each gets all the threads it can use.
        # An odd number of packs starts within a sector, which costs a wider team less.
        is_odd = isinstance(teams.element.extent, int) and teams.element.extent % 2
        size = max(min(packs, 16 if is_odd else 8), packs // (2 if down else IN_FLIGHT))
        if not down and packs == 2 * IN_FLIGHT * warp and teams.width < 4:
            size = warp  # Too little work to pay for barriers.
        if not down and sizes.at_most(teams.outer.extent, machine.full // 4 // size):
            size = packs
    larger = [each for each in (size, 2 * size, 4 * size) if each <= machine.largest_team]
    found = fitted(teams, section, [min(size, BLOCK), *larger], machine, column_bytes)
    if down and found.streams:
        data_alone = fitted(teams, section, [machine.largest_team], machine)
        return (not data_alone.streams and with_columns_kept(data_alone, machine)) or found
    return found


def _side_by_side(
    section: Section, machine: Machine, down: Axis | None, column_bytes: int
) -> Teams | None:
    """Where the rows of several teams share each sector, a warp has threads of them all.

    That is so if an operand is transposed, or if a row is many runs of a few channels each.
    """
    sizes, form = machine.sizes, section.form
    if section.prefixes:
        return None
    across = swept_across(section, sizes)
    if across and across in form.parallel and across is not down:
        size = min(each.dtype.itemsize for each in swept_crossing(section, across))
        section = section.along(across).along(section.axes[-1])
        # Two sectors lose less to a row that starts within one.
        counts = _MOST_SIDE_BY_SIDE, min(SECTOR_BYTES // size, _MOST_SIDE_BY_SIDE)
    elif (size := _run_bytes(section, sizes)) % SECTOR_BYTES:
        counts = (min(SECTOR_BYTES // math.gcd(size, SECTOR_BYTES), _MOST_SIDE_BY_SIDE),) * 2
    else:
        return None
    teams = dealt(section, form.reduced, sizes, down, peels=True, in_step=True)
    if teams.width == 1 and widest_pack(section) > 1:
        return None
    for count in counts:
        choices = sorted({BLOCK // count, machine.largest_team // count})
        found = fitted(replace(teams, side_by_side=count), section, choices, machine, column_bytes)
        # To read a row twice would cost more than the sectors that neighbours share in the cache.
        if not found.streams or is_single_sweep(section):
            return found
    return None


def _run_bytes(section: Section, sizes: SizeClass) -> int:
    """If a row is many short runs, and those of the next row follow them in memory; else 0."""
    *slower, run = section.form.reduced
    if not slower or section.axes[-2] not in section.form.parallel:
        return 0
    data = (each for each in section.accesses if section.form.covers(each.axes))
    adjoining = [x for x in data if stride_along(x.offset, section.axes[-2]) == run.extent]
    if not (adjoining and isinstance(run.extent, int)) or sizes.at_most(volume(slower), 15):
        return 0
    size = run.extent * min(each.dtype.itemsize for each in adjoining)
    return size if size < 4 * SECTOR_BYTES else 0


def _wastes_sectors(section: Section, machine: Machine) -> bool:
    """Whether short runs would be read twice anyway, or in less than half of each sector."""
    if not (size := _run_bytes(section, machine.sizes)):
        return False
    teams = teams_for(section, machine)
    return teams.streams or (teams.side_by_side == 1 and size < SECTOR_BYTES)


def _as_columns(section: Section, machine: Machine) -> Pieces:
    """Each place in a run is reduced as a column, in whole packs, and then the run."""
    if not is_single_sweep(section):
        stages = unfuse(pair_reductions(section), machine.workspace)
        pieces = [group(each, None) for each in stages]
        # Sections that run side by side share the size of their blocks.
        machine.is_alone &= all(len(each) == 1 for each in pieces)
        return pieces
    *slower, last, _ = section.form.reduced
    within: list[Index] = [*slower, last]
    if not machine.sizes.at_most(last.extent, _RUNS_IN_A_CHUNK):
        section, _, chunk = section.tiled(last, _RUNS_IN_A_CHUNK)
        within = [chunk]
    partials, total = in_two_steps(section, within, machine.workspace)
    *_, rows, run = partials.axes
    return [partials.flattened([rows, run], run.name)[0], total]
