"""Columns on the CPU: swept in memory order, into a row of accumulators."""

from __future__ import annotations

from collections.abc import Sequence

from torchfuse.ir.index import Axis, Index, ceil_div, fixed
from torchfuse.ir.layout import volume
from torchfuse.ir.reducers import identity_of
from torchfuse.ir.scalar import Load, Reduction
from torchfuse.ir.term import Rewriter
from torchfuse.kernel.memory import Store
from torchfuse.kernel.section import Section
from torchfuse.kernel.stages import split
from torchfuse.kernel.sweeps import Sweep, is_single_sweep
from torchfuse.kernel.transposes import as_rows, swept_across, through_workspace
from torchfuse.kernel.unrolling import with_rows_unrolled
from torchfuse.schedule.cpu.lanes import (
    byte_lanes,
    leaves_lanes_idle,
    with_rows_joined,
)
from torchfuse.schedule.cpu.task import (
    CACHED_ROW,
    Machine,
    Nest,
    Pieces,
    Task,
    accumulating,
    in_sweeps,
    in_tiles,
    lanes_for,
    pairwise,
)
from torchfuse.schedule.statements import Body, For, Let, Statement

#: Rows that are added into a set of columns one after the other.
CHUNK = 64
_TALL, _TALLEST = 256, 2048
_MANY_ROWS, _SMALL = 1 << 14, 1 << 17
_WIDEST_TILE, _WIDE_ENOUGH = 1024, 512
_ROWS_TOGETHER = 4


def schedule(section: Section, machine: Machine) -> Pieces:
    if rows := swept_across(section, machine.sizes):
        if turned := as_rows(section, rows):
            return [turned]
        return through_workspace(section, rows, machine.workspace)
    lanes = lanes_for(section, machine.target)
    if joined := with_rows_joined(section, lanes):
        section = joined
    elif (
        leaves_lanes_idle(section, lanes)
        and (unrolled := with_rows_unrolled(section))
        and not machine.sizes.at_most(section.axes[-2].extent, 15)
    ):
        return [unrolled]
    single = is_single_sweep(section)
    if machine.sizes.at_most(volume(section.form.reduced), 2 * CHUNK if single else _TALL):
        return [_in_strips(section, machine)]
    if not single and _fits_in_cache(section, machine):
        return [_in_strips(section, machine)]
    if not single:
        return in_sweeps(section, machine)
    # Taller chunks leave less to the second stage, if enough of them remain to go round.
    chunk = CHUNK if machine.sizes.at_most(volume(section.axes[:-1]), _MANY_ROWS) else 2 * CHUNK
    partials, total = split(section, chunk, machine.sizes, machine.workspace)
    return [_in_strips(partials, machine), total]


def _fits_in_cache(section: Section, machine: Machine) -> bool:
    """If not, tall columns take a pass for each sweep: narrow strips would wait for memory."""
    at_most = machine.sizes.at_most
    return at_most(volume(section.form.reduced), _TALLEST) and at_most(volume(section.axes), _SMALL)


def _in_strips(section: Section, machine: Machine) -> Nest:
    """A strip that is swept more than once is narrow enough to stay in cache."""
    height, width = 0, _WIDEST_TILE
    if not is_single_sweep(section):
        height = machine.sizes.ceiling(volume(section.form.reduced), step=4)
        width = max(16, min(256, CACHED_ROW // 2 // height // 16 * 16))
    strips, along = in_tiles(section, section.axes[-1], width)
    lanes = None if height else byte_lanes(strips, machine.target, machine.sizes)
    before, beside = section.axes[-2], []
    if before in section.form.parallel and isinstance(along.extent, int):
        # Narrow strips that lie side by side are swept together, or each row would miss the cache.
        count = min(width, _WIDE_ENOUGH) // fixed(ceil_div(max(along.extent, 1), 16) * 16)
        if count > 1:
            strips, within = in_tiles(strips, before, count)
            beside.append(within)
    task = Task(strips, machine, strips.form.reduced, lanes=lanes, beside=tuple(beside))
    return nest(task, height * width, section)


def nest(task: Task, capacity: int, untiled: Section) -> Nest:
    body = task.each_sweep(sweep_columns, capacity)
    return task.nest([*body, *task.write_all(task.last_stores)], untiled)


def sweep_columns(task: Task, sweep: Sweep, stores: list[Store], ahead: Sequence[Load]) -> Body:
    ready = task.same_in_each_row(sweep)
    totals = {fold: task.per_column(identity_of(fold)[0], fold.op) for fold in sweep.reductions}
    before = task.write_all([*ready.values(), *totals.values()])
    task.read_from(ready)
    only_folds = not stores
    stores += [accumulating(fold, total) for fold, total in totals.items()]
    *slower, rows = task.middle
    trips = task.section.trips(rows)
    done: Index = 0
    body: list[Statement] = []
    # Several rows at once keep an accumulator in a register between them.
    if together := bool(totals) and task.copies(sweep, _ROWS_TOGETHER) == _ROWS_TOGETHER:
        first, done = Axis("first", rows.extent), trips // _ROWS_TOGETHER * _ROWS_TOGETHER

        def group(_: int, count: Index | None) -> Body:
            if only_folds:
                return task.write(_folding(task, *each, first) for each in totals.items())
            row = task.write_vector(stores, count)
            return [Let(rows, first + k, row) for k in range(_ROWS_TOGETHER)]

        each_row = [Rewriter({rows: first + k}) for k in range(_ROWS_TOGETHER)]
        prefetched = [in_row(load) for in_row in each_row for load in ahead]
        vectors = task.loops(task.beside, task.vectors.loop(group, ahead=prefetched))
        body.append(For(first, vectors, stop=done, step=_ROWS_TOGETHER))
    if done != trips:
        one_row = task.write_all(stores, 1 if together else task.copies(sweep, 2), ahead)
        body.append(For(rows, one_row, start=done, stop=trips))
    task.read_from(totals)
    return [*before, *task.loops(slower, body)]


def _folding(task: Task, fold: Reduction, total: Store, first: Axis) -> Store:
    """Joins the rows from `first` on to each other, and then to the total."""
    element = task.places.resolve(fold.values[0])
    rows = [Rewriter({task.middle[-1]: first + k})(element) for k in range(_ROWS_TOGETHER)]
    value = pairwise(fold, [total.read_back(), pairwise(fold, rows)])
    return Store(total.buffer, total.offset, value)
