"""Rows on the CPU: each is swept in cache, into vector accumulators."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial

import torch

from torchfuse.ir.index import Axis, Index, ceil_div, clamp, stride_along
from torchfuse.ir.layout import flatten, volume
from torchfuse.ir.reducers import combined, identity_of
from torchfuse.ir.scalar import Apply, Load, Reduction, apply, cast
from torchfuse.kernel.memory import Store
from torchfuse.kernel.section import Section
from torchfuse.kernel.stages import in_two_steps, split
from torchfuse.kernel.sweeps import Sweep, is_single_sweep
from torchfuse.kernel.transposes import (
    MAX_TILES,
    crossing,
    swept_across,
    through_tiles,
    through_workspace,
)
from torchfuse.kernel.unrolling import with_rows_unrolled
from torchfuse.schedule.cpu import columns
from torchfuse.schedule.cpu.lanes import (
    byte_lanes,
    leaves_lanes_idle,
    with_rows_joined,
)
from torchfuse.schedule.cpu.pieces import gathered, has_clamps
from torchfuse.schedule.cpu.task import (
    CACHED_ROW,
    SHORT_ROW,
    TILE_SIDE,
    Machine,
    Nest,
    Pieces,
    Task,
    in_sweeps,
    in_tiles,
    lanes_for,
    pairwise,
    without_reductions,
)
from torchfuse.schedule.cpu.vectors import CACHE_LINE, SUM_BLOCK
from torchfuse.schedule.statements import (
    Assign,
    Below,
    Body,
    Declare,
    For,
    LaneReduce,
    Statement,
    Variable,
)

#: Elements in one chunk of a row that is split.
_CHUNK = 1 << 14
_LONGEST = 1 << 20
#: With no more rows than this, long ones are shared between threads.
_FEW_ROWS = 4
#: Past this many blocks in a sum, their own sum would drift in float32.
_FEW_BLOCKS = 64
_SHORT_SWEEP, _ROWS_IN_TURN = 256, 8
_SHORT_RUN, _WORTH_STAGES = 32, 1 << 14


def schedule(section: Section, machine: Machine) -> Pieces:
    reduced, lanes = section.form.reduced, lanes_for(section, machine.target)
    # Squares of 4 x 4 are the smallest that transpose well.
    if volume(reduced) in (2, 3) and (unrolled := without_tiny_rows(section, machine)):
        return [unrolled]
    if side_by_side := _across_lanes(section, machine):
        return [side_by_side]
    if rows := swept_across(section, machine.sizes):
        turned = _through_tiles(section, rows, machine)
        return [turned] if turned else through_workspace(section, rows, machine.workspace)
    if _has_short_runs(section, machine):
        return _columns_first(section, machine)
    if leaves_lanes_idle(section, lanes) and (joined := with_rows_joined(section, lanes)):
        section = joined
    elif unrolled := without_tiny_rows(section, machine):
        return [unrolled]
    if staggered := _sweep_by_sweep(section, machine):
        return [staggered]
    if stay_whole(section, machine):
        return [nest(_task(section, machine))]
    if not is_single_sweep(section):
        return in_sweeps(section, machine)
    partials, total = split(section, _CHUNK, machine.sizes, machine.workspace)
    return [nest(_task(partials, machine)), total]


def without_tiny_rows(section: Section, machine: Machine) -> Section | None:
    if not leaves_lanes_idle(section, lanes_for(section, machine.target)):
        return None
    unrolled = with_rows_unrolled(section)
    return None if not unrolled or machine.sizes.at_most(volume(unrolled.axes), 15) else unrolled


def _task(section: Section, machine: Machine) -> Task:
    lanes = byte_lanes(section, machine.target, machine.sizes)
    return Task(section, machine, section.form.reduced[:-1], lanes=lanes)


def _through_tiles(section: Section, rows: Axis, machine: Machine) -> Nest | None:
    """A task transposes a few whole rows of each operand that lies across them."""
    along, sizes = section.axes[-1], [each.dtype.itemsize for each in crossing(section, rows)]
    if section.form.reduced != (along,) or len(sizes) > MAX_TILES:
        return None
    length = machine.sizes.ceiling(along.extent)
    # The extra line keeps a tile's columns from falling into a few sets of the cache.
    pitch, height = (length + 15) // 16 * 16 + 16, CACHE_LINE // min(sizes)
    if pitch * height * sum(sizes) > machine.target.cache_bytes * 3 // 4:
        return None
    tiled, rows = in_tiles(section, rows, height)
    return nest(Task(through_tiles(tiled, rows, (height, length, pitch)), machine, (), (rows,)))


def _sweep_by_sweep(section: Section, machine: Machine) -> Nest | None:
    """Short rows take each sweep in turn, so that none waits for its own last fold."""
    form, at_most = section.form, machine.sizes.at_most
    if len(form.reduced) > 1 or not form.parallel or is_single_sweep(section):
        return None
    if has_clamps(section.stores, form.reduced[0]) or not at_most(
        form.reduced[0].extent, _SHORT_SWEEP
    ):
        return None
    if at_most(volume(section.axes), _WORTH_STAGES):
        return None
    tiled, rows = in_tiles(section, form.parallel[-1], _ROWS_IN_TURN)
    task = Task(tiled, machine, (), beside=(rows,))
    pitch = task.vectors.pitch if isinstance(task.vectors.pitch, int) else _SHORT_SWEEP
    body = task.each_sweep(sweep_row, _ROWS_IN_TURN * pitch)
    last = task.write(task.last_stores)
    return task.nest([*body, *(last and task.loops(task.beside, last))], untiled=section)


def _has_short_runs(section: Section, machine: Machine) -> bool:
    """As in a channels-last group norm, whose rows are many runs of a few channels each."""
    *slower, run = section.form.reduced
    at_most = machine.sizes.at_most
    return (
        bool(slower)
        and section.axes[-2] in section.form.parallel
        and at_most(run.extent, _SHORT_RUN)
        and not at_most(volume(slower), 15)
        and not at_most(volume(section.axes), _WORTH_STAGES)
    )


def _columns_first(section: Section, machine: Machine) -> Pieces:
    """Each place in a run is reduced as a column, and then the run."""
    if not is_single_sweep(section):
        return in_sweeps(section, machine)
    return in_two_steps(section, section.form.reduced[:-1], machine.workspace)


def stay_whole(section: Section, machine: Machine) -> bool:
    """Whether one thread takes each row: they are short, or there are enough to go round."""
    length, count, at_most = (
        volume(section.form.reduced),
        volume(section.form.parallel),
        machine.sizes.at_most,
    )
    return at_most(length, 2 * _CHUNK) or (
        at_most(length, _LONGEST) and not at_most(count, _FEW_ROWS)
    )


def nest(task: Task, before: Body = ()) -> Nest:
    """Each task runs `before`, and then takes its rows one by one."""
    capacity, rereads = room_to_carry(task)
    row = [*gathered(task), *task.each_sweep(sweep_row, capacity), *task.write(task.last_stores)]
    return task.nest([*before, *task.loops(task.down, row)], rereads=rereads)


def room_to_carry(task: Task) -> tuple[int, bool]:
    """The elements of an array between a row's sweeps, and whether those read memory again."""
    padded, again = volume(task.middle) * task.vectors.pitch, not is_single_sweep(task.section)
    cached = again and task.sizes.at_most(padded, CACHED_ROW)
    capacity = (padded if isinstance(padded, int) else CACHED_ROW) if cached else 0
    return capacity, again and not cached


def _across_lanes(section: Section, machine: Machine) -> Nest | None:
    """Rows of about one vector are transposed into columns, which need no fold across lanes."""
    form, short = section.form, machine.target.vector_bytes // 4 * 5 // 4
    if len(form.reduced) > 1 or not form.parallel:
        return None
    [row], across = form.reduced, form.parallel[-1]
    turned = section.along(across)
    strided = [a for a in turned.accesses if stride_along(a.offset, across) not in (0, 1)]
    tiles = crossing(turned, row)
    if (
        len(tiles) > MAX_TILES
        or any(row in each.axes and each not in tiles for each in strided)
        or not machine.sizes.at_most(row.extent, short)
        or machine.sizes.at_most(across.extent, 15)
    ):
        return None
    turned, _ = in_tiles(turned, across, TILE_SIDE)
    turned = through_tiles(turned, row, (short, TILE_SIDE, TILE_SIDE))
    return columns.nest(Task(turned, machine, turned.form.reduced), short * TILE_SIDE, section)


def sweep_row(task: Task, sweep: Sweep, stores: list[Store], ahead: Sequence[Load]) -> Body:
    """A long sum has two levels: within each block, and then of the blocks."""
    if not sweep.reductions:
        return without_reductions(task, sweep, stores, ahead)
    along, middle, copies = task.section.axes[-1], task.middle, task.copies(sweep, 4)
    is_long = task.least_length > (SUM_BLOCK if isinstance(along.extent, int) else 0)
    blocked = list(filter(_is_float_sum, sweep.reductions)) if is_long or middle else []
    pitch = task.vectors.pitch if isinstance(task.vectors.pitch, int) else SHORT_ROW
    # Short runs share a block.
    together = SUM_BLOCK // max(pitch, 1) if blocked and not is_long else 1
    count = ceil_div(volume(middle), max(together, 1))
    many_blocks = not isinstance(count, int) or count > _FEW_BLOCKS
    totals = {
        fold: _accumulators(task, fold, 1, many_blocks)
        if fold in blocked
        else _accumulators(task, fold, copies)
        for fold in sweep.reductions
    }
    partials = {fold: _accumulators(task, fold, copies) for fold in blocked}
    block = Axis("block", ceil_div(along.extent, SUM_BLOCK)) if blocked and is_long else None
    step = partial(_accumulate, task, totals | partials, stores)
    body = [*task.vectors.loop(step, copies, ahead, block)]
    if together > 1:
        trips = task.section.trips(middle[-1])
        block = Axis("block", ceil_div(middle[-1].extent, together))
        start, blocks = block * together, ceil_div(trips, together)
        body = [For(middle[-1], body, start=start, stop=start + clamp(trips - start, together))]
        middle = middle[:-1]
    else:
        blocks = ceil_div(task.section.trips(along), SUM_BLOCK)
    body[:0] = _cleared(partials)
    for fold, variables in partials.items():
        [total] = totals[fold]
        added = apply("add", total, cast(pairwise(fold, variables), total.dtype))
        body.append(Assign((total,), (added,)))
    if block:
        body = [For(block, body, stop=blocks)]
    results = {fold: Variable(task.names.fresh(fold.op), fold.dtype, ()) for fold in totals}
    task.places |= results
    folds = [
        LaneReduce(fold.op, results[fold], cast(pairwise(fold, variables), fold.dtype))
        for fold, variables in totals.items()
    ]
    body = [*_cleared(totals), *task.loops(middle, body), *folds]
    if task.beside:
        held = {f: task.hold(f, f.op, _ROWS_IN_TURN, flatten(task.beside)) for f in totals}
        body += task.write(held.values())
        task.read_from(held)
    return task.loops(task.beside, body)


def _is_float_sum(fold: Reduction) -> bool:
    return fold.op in ("sum", "dot") and fold.dtype.is_floating_point


def _accumulators(task: Task, fold: Reduction, copies: int, wide: bool = False) -> list[Variable]:
    dtype, stem = torch.float64 if wide else fold.dtype, f"{fold.op}_lanes"
    return [Variable(task.names.fresh(stem), dtype, (task.lane,)) for _ in range(copies)]


def _cleared(accumulators: Mapping[Reduction, list[Variable]]) -> list[Statement]:
    return [
        Declare(each, cast(identity_of(fold)[0], each.dtype))
        for fold, variables in accumulators.items()
        for each in variables
    ]


def _accumulate(
    task: Task,
    accumulators: Mapping[Reduction, list[Variable]],
    stores: list[Store],
    copy: int,
    count: Index | None,
) -> Body:
    body: list[Statement] = []
    for fold, variables in accumulators.items():
        [value], total = fold.values, variables[copy]
        # Squares cannot cancel, so their sum loses nothing by a fused multiply-add.
        is_square = isinstance(value, Apply) and value.op == "mul" and len({*value.args}) == 1
        fuses = is_square and _is_float_sum(fold)
        element = task.places.resolve(value.children[0] if fuses else value)
        if count is not None:
            element = apply("where", Below(task.lane, count), element, *identity_of(fold))
        if fuses:
            body.append(Assign((total,), (apply("multiply_add", element, element, total),)))
        else:
            body.append(Assign((total,), (combined(fold, total, element),)))
    return [*body, *task.write_vector(stores, count)]
