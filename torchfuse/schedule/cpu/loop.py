"""Loops on the CPU: tasks of a few thousand elements, or square tiles where operands cross."""

from __future__ import annotations

from collections.abc import Sequence

from torchfuse.ir.index import Axis, at_most, stride_along
from torchfuse.ir.layout import volume
from torchfuse.ir.scalar import Load, Scalar, cost
from torchfuse.ir.term import find
from torchfuse.kernel.grouping import group
from torchfuse.kernel.memory import Store
from torchfuse.kernel.section import Section
from torchfuse.kernel.sweeps import Sweep
from torchfuse.kernel.transposes import crossing, crossing_axis, through_tiles
from torchfuse.kernel.unrolling import with_rows_unrolled
from torchfuse.kernel.windows import interior_and_borders
from torchfuse.schedule.cpu.lanes import (
    byte_lanes,
    leaves_lanes_idle,
    with_rows_joined,
)
from torchfuse.schedule.cpu.task import (
    TILE_SIDE,
    Machine,
    Pieces,
    Task,
    in_tiles,
    lanes_for,
    without_reductions,
)
from torchfuse.schedule.cpu.vectors import CACHE_LINE
from torchfuse.schedule.statements import Body

_TASK_ELEMENTS = 4096
_CACHED_ELEMENTS = 1 << 20
_WORTH_ARRAYS = 8
_SHORT_ROW, _WORTH_BORDERS = 32, 1 << 16


def schedule(section: Section, machine: Machine) -> Pieces:
    def is_tiny(each: Axis) -> bool:
        return machine.sizes.at_most(each.extent, 3)

    if len(parts := _around_borders(section, machine)) > 1:
        return [[piece for each in parts for piece in group(each, None)]]
    rows = crossing_axis(section)
    lanes = lanes_for(section, machine.target)
    is_short = len(section.axes) > 1 and leaves_lanes_idle(section, lanes)
    if not section.axes:
        task = Task(section, machine, ())
    elif is_short and (joined := with_rows_joined(section, lanes)):
        task = _in_runs(joined, machine)
    elif is_short and _rows_adjoin(section) and (unrolled := with_rows_unrolled(section)):
        return [unrolled]
    elif rows and not (is_tiny(rows) or is_tiny(section.axes[-1])):
        task = _transposing(section, rows, machine)
    else:
        longer = (
            each for each in section.axes[::-1] if len(section.axes) > 1 and not is_tiny(each)
        )
        task = _in_runs(section.along(next(longer, section.axes[-1])), machine)
    return [task.nest(task.each_sweep(_sweep), untiled=section)]


def _around_borders(section: Section, machine: Machine) -> list[Section]:
    """Where a short row follows, holding a position within its edges costs as much as the row."""
    if len(section.axes) < 2 or not at_most(section.axes[-1].extent, _SHORT_ROW):
        return [section]
    parts = interior_and_borders(section, section.axes[-2:-1])
    is_small = len(parts) > 1 and machine.sizes.at_most(volume(section.axes), _WORTH_BORDERS)
    return [section] if is_small else parts


def _sweep(task: Task, sweep: Sweep, stores: list[Store], ahead: Sequence[Load]) -> Body:
    has_rows = isinstance(task.vectors.pitch, int) and at_most(_WORTH_ARRAYS, volume(task.middle))
    ready = task.same_in_each_row(sweep) if has_rows else {}
    ready = {term: store for term, store in ready.items() if _takes_work(term, task)}
    before = task.write_all(ready.values())
    task.read_from(ready)
    return [*before, *without_reductions(task, sweep, stores, ahead)]


def _takes_work(term: Scalar, task: Task) -> bool:
    work = [each for each in find(Scalar, [term]) if task.varies(each)]
    return isinstance(term, Load) or sum(map(cost, work)) > 2


def _rows_adjoin(section: Section) -> bool:
    *_, slow, fast = section.axes
    return all(stride_along(each.offset, slow) == fast.extent for each in section.stores)


def _tile_side(section: Section, rows: Axis, machine: Machine) -> int:
    """Two cache lines of each row, or one of bytes: a small tile waits less for memory at once."""
    size = min(each.dtype.itemsize for each in crossing(section, rows))
    if size == 4 and machine.target.vector_bytes < CACHE_LINE:
        # On Zen 3, runs of four lines come from memory a quarter faster.
        is_cached = machine.sizes.at_most(volume(section.axes), _CACHED_ELEMENTS)
        return TILE_SIDE // 2 if is_cached else TILE_SIDE
    return TILE_SIDE if size < 4 else TILE_SIDE // 2


def _transposing(section: Section, rows: Axis, machine: Machine) -> Task:
    side = _tile_side(section, rows, machine)
    section, _ = in_tiles(section, section.axes[-1], side)
    section, rows = in_tiles(section, rows, side, unit=16)
    section = through_tiles(section, rows, (side,) * 3)
    return Task(section, machine, (rows,), lanes=byte_lanes(section, machine.target, machine.sizes))


def _in_runs(section: Section, machine: Machine) -> Task:
    """A task is part of a long row, or several short ones."""
    *slower, fastest = section.axes
    length = fastest.extent
    lanes = byte_lanes(section, machine.target, machine.sizes)
    elements = _TASK_ELEMENTS * (4 if lanes else 1)
    section, _ = in_tiles(section, fastest, elements)
    if not slower or at_most(elements + 1, 2 * length):
        return Task(section, machine, (), lanes=lanes)
    if isinstance(length, int):
        section, rows = in_tiles(section, slower[-1], elements // max(length, 1))
    else:
        section, rows = in_tiles(section, slower[-1], elements // (length + 1) + 1)
    return Task(section, machine, (rows,), lanes=lanes)
