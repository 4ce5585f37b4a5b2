"""Windows on the CPU. A task copies its patch of each operand, with the padding, into an array.

It then folds a few neighbouring windows at a time in registers, with no checks of their positions.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

from torchfuse.ir.index import Axis, Index, at_most, fixed, round_up, typical
from torchfuse.ir.layout import volume
from torchfuse.ir.reducers import combined, identity_of
from torchfuse.ir.scalar import Load, Reduction, total_cost
from torchfuse.ir.term import Rewriter, find
from torchfuse.ir.window import MAX_TAPS
from torchfuse.kernel.memory import Store
from torchfuse.kernel.patches import ties_in
from torchfuse.kernel.section import Section
from torchfuse.kernel.unrolling import every_point, with_rows_unrolled
from torchfuse.kernel.windows import oriented, spelled_out
from torchfuse.schedule.cpu.estimates import lanes_of
from torchfuse.schedule.cpu.lanes import leaves_lanes_idle
from torchfuse.schedule.cpu.task import Machine, Pieces, Task, in_tiles
from torchfuse.schedule.cpu.vectors import VectorLoop
from torchfuse.schedule.cpu.window.arrays import FEW_TAPS, Array, arrays_for
from torchfuse.schedule.statements import Assign, Body, Declare, For, Variable, Write

#: The results of a task, and how many tasks there should be at least.
_MOST_RESULTS, _TASKS = 16384, 8
#: Of a task: along its vectors if windows slide that way, and along its next axis.
_LONGEST_ROW, _LONGEST_SIDE = 512, 64
#: Along its vectors otherwise, by the most taps. Memory is read best in whole pixels, but a large
#: window needs the room.
_CHANNELS = {FEW_TAPS: 512, 128: 64, MAX_TAPS: 32}
#: From this many taps on, a result takes so long that it matters little where it is stored.
_MANY_TAPS = 25
#: Sums that keep two units of four cycles' latency busy.
_IN_FLIGHT = 8
#: Instructions in the innermost loop, which bounds its compile time.
_UNROLLED_COST = 160


def schedule(section: Section, machine: Machine) -> Pieces:
    if not section.form.parallel:
        return [spelled_out(section)]
    section = oriented(section)
    form = section.form
    if len(section.form.parallel) > 1 and leaves_lanes_idle(section, lanes_of(section, machine)):
        if unrolled := with_rows_unrolled(section):
            return [unrolled]
        if at_most(section.axes[-1].extent, 3):
            section = section.along(section.form.parallel[-2])
    if at_most(section.axes[-1].extent, _IN_FLIGHT) and at_most(_MANY_TAPS, volume(form.reduced)):
        section = section.along(max(form.parallel, key=lambda each: typical(each.extent)))
    count = math.prod(_bound(each, machine) for each in section.form.parallel)
    results = max(min(_MOST_RESULTS, count // _TASKS), 256)
    while True:
        task = _task(section, machine, results)
        patches = arrays_for(task)
        fits = sum(each.bytes for each in patches) <= machine.target.cache_bytes // 2
        if fits or (results := results // 2) < 64:
            return [task.nest(_body(task, patches if fits else []), untiled=section)]


def _bound(whole: Axis, machine: Machine) -> int:
    """Its extent. A symbolic one has a few classes, and the last has no end."""
    if isinstance(whole.extent, int):
        return whole.extent
    fitting = (most for most in (16, 64) if machine.sizes.at_most(whole.extent, most))
    return next(fitting, _LONGEST_ROW)


def _task(section: Section, machine: Machine, results: int) -> Task:
    taps, inner = section.form.reduced, list[Axis]()
    *slower, fastest = section.form.parallel
    tied = {each.result for each in ties_in(section)}
    is_across = bool(tied) and fastest not in tied
    channels = next(n for most, n in _CHANNELS.items() if at_most(volume(taps), most))
    longest = [channels if is_across else _LONGEST_ROW, _LONGEST_SIDE]
    for whole in (fastest, *reversed(slower)):
        is_phase = bool(inner) and at_most(whole.extent, 3)
        most = min(results, longest.pop(0) if longest and not is_phase else results)
        if inner and most < 2:
            break
        section, within = in_tiles(section, whole, min(most, _bound(whole, machine)))
        inner.insert(0, within)
        results //= fixed(within.extent)
    # The last of the rows is folded side by side, so it should be a long one.
    rows = sorted(inner[:-1], key=lambda each: at_most(4, each.extent))
    return Task(section, machine, (*rows, *taps), lanes=lanes_of(section, machine))


def _body(task: Task, patches: Sequence[Array]) -> Body:
    body = [each for patch in patches for each in patch.filling()]
    task.read_from({patch.operand: patch.place for patch in patches})
    rows = [each for each in task.middle if each not in task.section.form.reduced]
    is_square = all(task.section.trips(each) in (2, 3) for each in rows[-2:])
    task.beside = tuple(rows[-2:] if is_square else rows[-1:])
    row: Body = []
    for sweep in task.sweeps:
        totals = {fold: task.per_column(fold, fold.op) for fold in sweep.reductions}
        for each in totals.items():
            row = [*row, *_folding(task, *each)]
        task.read_from(totals)
    return [
        *body,
        *task.loops(
            rows[: len(rows) - len(task.beside)], [*row, *task.write_all(task.last_stores)]
        ),
    ]


def _folding(task: Task, fold: Reduction, total: Store) -> Body:
    """For one row of the task. Whole groups of windows come first, and then single ones."""
    element = task.places.resolve(fold.values[0])
    vectors = task.vectors
    if all(each.buffer.is_tile for each in find(Load, [element]) if task.varies(each)):
        whole_vectors = round_up(vectors.trips, vectors.lanes)
        vectors = VectorLoop(vectors.along, whole_vectors, vectors.lanes)
    fold_at = partial(_in_registers, task, fold, total)
    if len(task.beside) != 1:
        return vectors.each(fold_at(every_point(task.beside)))
    [side] = task.beside
    trips, first = task.section.trips(side), Axis("first", side.extent)
    count = _group(fixed(side.extent), total_cost([element]) + 1)
    done: Index = trips // count * count
    group = fold_at([{side: first + k} for k in range(count)])
    body = [For(first, vectors.each(group), stop=done, step=count)]
    if done != trips:
        body.append(For(side, vectors.each(fold_at([{}])), start=done, stop=trips))
    return body


def _group(length: int, work: int) -> int:
    """How many windows to fold side by side. The best size leaves none over."""
    most = max(1, min(length, _IN_FLIGHT, _UNROLLED_COST // 4 // work))
    return min(range(most, most // 2, -1), key=lambda count: length // count + length % count)


def _in_registers(
    task: Task, fold: Reduction, total: Store, points: Sequence[dict[Axis, Index]]
) -> Body:
    element, taps = task.places.resolve(fold.values[0]), task.section.form.reduced
    room, unrolled = _UNROLLED_COST // (len(points) * (total_cost([element]) + 1)), list[Axis]()
    # Along the tap that the windows slide by, they share their loads.
    shared = [each.tap for each in ties_in(task.section) if each.result in task.beside]
    for tap in sorted(taps, key=shared.__contains__)[::-1]:
        if (room := room // fixed(tap.extent)) > 0:
            unrolled = [each for each in taps if each in (tap, *unrolled)]
    sums = [Variable(task.names.fresh("window"), fold.dtype, (task.lane,)) for _ in points]
    steps = [
        Assign((each,), (combined(fold, each, move(element)),))
        for at in every_point(unrolled)
        for each, point in zip(sums, points, strict=True)
        for move in [Rewriter(point | at)]
    ]
    cells = (Rewriter(point)(total.offset) for point in points)
    return [
        *(Declare(each, *identity_of(fold)) for each in sums),
        *task.loops([each for each in taps if each not in unrolled], steps),
        Write(tuple(map(partial(Store, total.buffer), cells, sums))),
    ]
