"""What becomes of rows or columns that are too long for a team's registers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from torchfuse.ir.layout import volume
from torchfuse.kernel.pairing import pair_reductions
from torchfuse.kernel.section import Section
from torchfuse.kernel.size_class import power_of_two_above
from torchfuse.kernel.stages import split, unfuse
from torchfuse.kernel.sweeps import is_single_sweep
from torchfuse.schedule.common import bytes_moved
from torchfuse.schedule.gpu.kept import with_values_kept
from torchfuse.schedule.gpu.teams import LONGEST_RUN, Machine, Pieces, Teams

#: Both in elements for each thread.
NOT_WORTH_SPLITTING, _SHORTEST_CHUNK = 64, 16


def resident_or_streamed(
    section: Section, machine: Machine, teams_for: Callable[[Section, Machine], Teams]
) -> Pieces:
    """Streamed data is read in as few sweeps as it can be, and split if teams would be too few."""
    teams, sizes = teams_for(section, machine), machine.sizes
    if not teams.streams:
        return [teams]
    unpaired, moved = teams, bytes_moved(section, sizes)
    section = pair_reductions(section)
    teams = teams_for(section, machine)
    length = sizes.ceiling(volume(section.form.reduced), step=4)
    per_thread, few = length // teams.size, machine.full // 4 // teams.size
    stays_whole = per_thread <= NOT_WORTH_SPLITTING or (
        per_thread <= LONGEST_RUN and not sizes.at_most(teams.outer.extent, few)
    )
    # To read a row once and in one launch makes up for leaving half the multiprocessors idle.
    may_keep = stays_whole or not sizes.at_most(teams.outer.extent, few * 3 // 4)
    if may_keep and not teams.by_columns and (kept := with_values_kept(unpaired, machine)):
        return [replace(kept, bytes_moved=moved)]
    if stays_whole:
        return [teams]
    if not is_single_sweep(section):
        return unfuse(section, machine.workspace)
    chunks = max(2, 8 * few // sizes.ceiling(teams.outer.extent, step=4))
    chunk = min(max(length // chunks // teams.size, _SHORTEST_CHUNK), LONGEST_RUN // 2) * teams.size
    partials, total = split(section, power_of_two_above(chunk + 1) // 2, sizes, machine.workspace)
    return [teams_for(partials, machine), total]
