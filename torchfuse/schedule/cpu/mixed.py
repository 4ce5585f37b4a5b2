"""Rows and columns on the CPU: one pass, in which each chunk of rows adds into its own columns."""

from __future__ import annotations

from torchfuse.ir.layout import volume
from torchfuse.ir.reducers import identity_of
from torchfuse.kernel.memory import Store
from torchfuse.kernel.section import Section
from torchfuse.kernel.stages import split, with_rows_as_one
from torchfuse.kernel.sweeps import column_reduction
from torchfuse.kernel.transposes import swept_across, through_workspace
from torchfuse.schedule.cpu import columns, rows
from torchfuse.schedule.cpu.task import Machine, Pieces, Task, in_sweeps


def schedule(section: Section, machine: Machine) -> Pieces:
    if len(section.form.reduced) == 1 and (unrolled := rows.without_tiny_rows(section, machine)):
        return [unrolled]
    if across := swept_across(section, machine.sizes):
        return through_workspace(section, across, machine.workspace)
    if not rows.stay_whole(section, machine):
        return in_sweeps(section, machine)
    count = machine.sizes.floor(volume(section.form.parallel), 128, 512)
    chunk = max(8, min(columns.CHUNK, count // 8))
    section, _ = with_rows_as_one(section)
    partials, total = split(section, chunk, machine.sizes, machine.workspace)
    along, down = partials.form.groups
    task = Task(partials, machine, along[:-1], down)
    cleared = [
        Store(store.buffer, store.offset, *identity_of(column_reduction(store)))
        for sweep in task.sweeps
        for store in sweep.columns
    ]
    return [rows.nest(task, before=task.loops(task.middle, task.write_all(cleared))), total]
