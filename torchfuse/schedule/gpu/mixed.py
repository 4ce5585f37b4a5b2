"""Rows and columns on a GPU: a team finishes its rows one by one, and keeps partial columns."""

from __future__ import annotations

from torchfuse.ir.layout import volume
from torchfuse.kernel.section import Section
from torchfuse.kernel.stages import Workspace, split, unfuse
from torchfuse.schedule.gpu import rows
from torchfuse.schedule.gpu.teams import BLOCK, LONGEST_RUN, Machine, Pieces, Teams


def schedule(section: Section, machine: Machine) -> Pieces:
    def in_chunks(chunk: int, workspace: Workspace) -> tuple[Teams, Section]:
        partials, total = split(section, chunk, machine.sizes, workspace)
        _, [down] = partials.form.groups
        return rows.teams_for(partials, machine, down), total

    trial, _ = in_chunks(2, Workspace())
    if trial.streams:
        return unfuse(section, machine.workspace)
    count = machine.sizes.ceiling(volume(section.form.parallel), step=4)
    # Whole waves: registers allow three small blocks on a multiprocessor, or one large one.
    threads = machine.full * 3 // 4 if trial.size <= BLOCK else machine.full
    return in_chunks(min(max(-(-count * trial.size // threads), 8), LONGEST_RUN), machine.workspace)
