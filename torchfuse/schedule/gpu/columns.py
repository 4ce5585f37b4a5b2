"""Columns on a GPU: neighbouring threads take neighbouring columns, so a team is strided."""

from __future__ import annotations

from dataclasses import replace

from torchfuse.ir.form import Columns
from torchfuse.ir.index import Axis, ceil_div, stride_along
from torchfuse.ir.layout import flatten, volume
from torchfuse.kernel.section import Section
from torchfuse.kernel.size_class import power_of_two_above
from torchfuse.kernel.stages import in_two_steps
from torchfuse.kernel.sweeps import is_single_sweep
from torchfuse.kernel.transposes import as_rows, swept_across
from torchfuse.schedule.gpu.peeling import RELAY_THREADS, stores_out_of_line
from torchfuse.schedule.gpu.streaming import NOT_WORTH_SPLITTING, resident_or_streamed
from torchfuse.schedule.gpu.teams import (
    BLOCK,
    IN_FLIGHT,
    LONGEST_RUN,
    Machine,
    Pieces,
    Teams,
    dealt,
    fitted,
    widest_pack,
)

#: In packs: a warp's worth.
_WIDEST_STRIP = 32
_FEWEST_BLOCKS = 8
_FEW_COLUMNS, _TALL, _STEPS_IN_A_CHUNK = 24, 1 << 16, 128


def schedule(section: Section, machine: Machine) -> Pieces:
    across = swept_across(section, machine.sizes)
    if across and (turned := as_rows(section, across)):
        return [turned]  # Their teams can lie side by side.
    return _with_rows_joined(section, machine) or resident_or_streamed(section, machine, _teams_for)


def _with_rows_joined(section: Section, machine: Machine) -> Pieces:
    """A few columns, such as a picture's channels: several rows together make whole packs."""
    form, sizes = section.form, machine.sizes
    if not isinstance(form, Columns):
        return []
    *_, down, across = section.axes
    width, length = widest_pack(section), across.extent
    if not (down in form.reduced and isinstance(length, int)):
        return []
    data = (each for each in section.accesses if form.covers(each.axes))
    if (
        length > _FEW_COLUMNS
        or length % width == 0
        or section.limits
        or not is_single_sweep(section)
    ):
        return []
    if any(stride_along(x.offset, down) != length for x in data) or sizes.at_most(
        down.extent, _TALL
    ):
        return []
    step, joined = Axis("step", _STEPS_IN_A_CHUNK), Axis("joined", _WIDEST_STRIP * width)
    whole = Axis("chunk", ceil_div(down.extent, volume([step, joined])))
    first = flatten([whole, step]) * joined.extent
    cut = section.substituted(down, first + joined, whole, step, joined)
    partials, total = in_two_steps(cut, [step], machine.workspace)
    partials, flat = partials.flattened([joined, across], across.name)
    left = (down.extent - first) * length
    return [_teams_for(replace(partials, limits=((flat, left),)), machine), total]


def _teams_for(section: Section, machine: Machine) -> Teams:
    if relays := stores_out_of_line(section, machine.sizes):
        teams = _in_strips(section, machine, relays)
        is_wide = teams.width > 1 and BLOCK // teams.size >= RELAY_THREADS
        if is_wide and (is_single_sweep(section) or not teams.streams):
            return teams
    return _in_strips(section, machine, relays=False)


def _in_strips(section: Section, machine: Machine, relays: bool) -> Teams:
    sizes = machine.sizes
    teams = dealt(section, section.form.reduced, sizes, peels=True, relays=relays)
    teams = replace(teams, by_columns=True)
    count, height, across = teams.outer.extent, teams.element.extent, _WIDEST_STRIP
    # Narrow strips make more blocks. Columns long enough to split have enough anyway.
    if sizes.at_most(count, 16 * machine.target.multiprocessors) and sizes.at_most(
        height, LONGEST_RUN
    ):
        across = RELAY_THREADS if relays else 8
    if sizes.at_most(count, across // 2):
        across = sizes.ceiling(count)
    size = BLOCK // power_of_two_above(across)
    if sizes.at_most(height, size * IN_FLIGHT):
        size = power_of_two_above(-(-sizes.ceiling(height) // IN_FLIGHT))
    # So little that a block for each column, reading across the cache, saves a launch.
    if sizes.at_most(count, _FEWEST_BLOCKS) and sizes.at_most(height, BLOCK * NOT_WORTH_SPLITTING):
        size = size if sizes.at_most(height, size * NOT_WORTH_SPLITTING) else BLOCK
    # A taller team means a narrower strip, which is worth it only to read a column once.
    taller = [] if is_single_sweep(section) else [each for each in (16, 32) if each > size]
    return fitted(teams, section, [size, *taller], machine)
