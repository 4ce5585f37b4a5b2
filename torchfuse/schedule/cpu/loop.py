"""Loops on the CPU: tasks of a few thousand elements, or square tiles where operands cross."""

from __future__ import annotations

from torchfuse.ir.index import Axis, at_most
from torchfuse.kernel.section import Section
from torchfuse.kernel.transposes import crossing_axis, through_tiles
from torchfuse.schedule.cpu.task import (
    TILE_SIDE,
    Machine,
    Pieces,
    Task,
    in_tiles,
    without_reductions,
)

_TASK_ELEMENTS = 4096


def schedule(section: Section, machine: Machine) -> Pieces:
    def is_tiny(each: Axis) -> bool:
        return machine.sizes.at_most(each.extent, 3)

    rows = crossing_axis(section)
    if not section.axes:
        task = Task(section, machine, ())
    elif rows and not (is_tiny(rows) or is_tiny(section.axes[-1])):
        task = _transposing(section, rows, machine)
    else:
        longer = (
            each for each in section.axes[::-1] if len(section.axes) > 1 and not is_tiny(each)
        )
        task = _in_runs(section.along(next(longer, section.axes[-1])), machine)
    return [task.nest(task.each_sweep(without_reductions), untiled=section)]


def _transposing(section: Section, rows: Axis, machine: Machine) -> Task:
    section, _ = in_tiles(section, section.axes[-1], TILE_SIDE)
    section, rows = in_tiles(section, rows, TILE_SIDE)
    return Task(through_tiles(section, rows, (TILE_SIDE,) * 3), machine, (rows,))


def _in_runs(section: Section, machine: Machine) -> Task:
    """A task is part of a long row, or several short ones."""
    *slower, fastest = section.axes
    length = fastest.extent
    section, _ = in_tiles(section, fastest, _TASK_ELEMENTS)
    if not slower or at_most(_TASK_ELEMENTS + 1, 2 * length):
        return Task(section, machine, ())
    if isinstance(length, int):
        section, rows = in_tiles(section, slower[-1], _TASK_ELEMENTS // max(length, 1))
    else:
        section, rows = in_tiles(section, slower[-1], _TASK_ELEMENTS // (length + 1) + 1)
    return Task(section, machine, (rows,))
