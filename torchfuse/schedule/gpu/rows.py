"""Rows on a GPU: a team of neighbouring threads owns each row."""

from __future__ import annotations

from torchfuse.ir.index import Axis
from torchfuse.kernel.section import Section
from torchfuse.kernel.size_class import power_of_two_above
from torchfuse.schedule.gpu.streaming import resident_or_streamed
from torchfuse.schedule.gpu.teams import BLOCK, IN_FLIGHT, Machine, Pieces, Teams, dealt, fitted


def schedule(section: Section, machine: Machine) -> Pieces:
    return resident_or_streamed(section, machine, teams_for)


def teams_for(section: Section, machine: Machine, down: Axis | None = None) -> Teams:
    """With `down`, a team takes those rows in turn, and keeps partial columns in registers."""
    sizes, warp = machine.sizes, machine.target.warp_size
    teams, size = dealt(section, section.form.reduced, sizes, down), BLOCK
    if sizes.at_most(teams.element.extent, BLOCK * IN_FLIGHT):
        packs = power_of_two_above(sizes.ceiling(teams.element.extent))
        # Short rows share a warp. Where rows are few, each gets all the threads it can use.
        size = max(min(packs, 8), packs // (2 if down else IN_FLIGHT))
        if not down and packs == 2 * IN_FLIGHT * warp and teams.width < 4:
            size = warp  # Too little work to pay for barriers.
        if not down and sizes.at_most(teams.outer.extent, machine.full // 4 // size):
            size = packs
    larger = [each for each in (size, 2 * size, 4 * size) if each <= machine.largest_team]
    column_bytes = sum(each.dtype.itemsize for each in section.reductions if down in each.over)
    return fitted(teams, section, [min(size, BLOCK), *larger], machine, column_bytes)
