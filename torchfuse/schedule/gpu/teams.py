"""How a section's axes are dealt to teams of threads, and how much of it their registers hold."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torchfuse.ir.dtypes import math_dtype
from torchfuse.ir.index import Axis, Index, at_most, by_varying_part, fixed, stride_along
from torchfuse.ir.scalar import Load, Scalar
from torchfuse.kernel.memory import Buffer, Kept
from torchfuse.kernel.section import Section
from torchfuse.kernel.size_class import SizeClass, power_of_two_above
from torchfuse.kernel.stages import Workspace
from torchfuse.kernel.sweeps import carry_between, is_single_sweep, plan_sweeps
from torchfuse.schedule.common import bytes_moved
from torchfuse.schedule.gpu.peeling import lanes_in_row, peeled
from torchfuse.schedule.statements import Function
from torchfuse.targets import GpuTarget

#: Threads in a block, unless one team needs more.
BLOCK = 256
PACK_BYTES, SECTOR_BYTES = 16, 32
#: Of shared memory.
BANKS, BANK_BYTES = 32, 4
#: Packs that a thread asks for at once: enough to cover the latency of memory.
IN_FLIGHT = 4
#: Elements that one thread adds up in a row, which bounds the rounding error.
LONGEST_RUN = 2048
#: For the tiles of a chain: `shared_tile` in reduce.h. It holds 64 columns of 80 floats.
SHARED_TILE_BYTES = 20 << 10
#: Left for the buffers of the reduction helpers.
RESERVED_SHARED_BYTES = 4096
#: Threads on each multiprocessor that keep the memory bus busy.
_THREADS_TO_FILL = 1024
#: The share of a thread's registers that may hold data; the rest is for addresses and math.
_DATA_SHARE = 0.5
_MAX_RESIDENT_ELEMENTS = 64
_MAX_CARRIED = 2
#: What a thread may load and still leave ptxas free to save registers.
_LIGHT_BYTES = 256


@dataclass
class Machine:
    target: GpuTarget
    sizes: SizeClass
    workspace: Workspace
    #: Whether the kernel has one section. Several share the size of their blocks.
    is_alone: bool
    #: How far each buffer is known to reach.
    ends: dict[Buffer, Index]
    #: Shared memory that the kernel's tiles have taken so far.
    tile_bytes: int = 0

    @property
    def largest_team(self) -> int:
        return 2 * BLOCK if self.is_alone else BLOCK

    def has_room(self, tile_bytes: int) -> bool:
        return self.tile_bytes + tile_bytes <= self.target.shared_bytes - RESERVED_SHARED_BYTES

    def reserve(self, tile_bytes: int) -> bool:
        """Takes that much static shared memory, if there is room."""
        fits = self.has_room(tile_bytes)
        self.tile_bytes += tile_bytes * fits
        return fits

    @property
    def full(self) -> int:
        """The threads that keep the whole card busy."""
        return self.target.multiprocessors * _THREADS_TO_FILL


@dataclass(frozen=True)
class Teams:
    """A team of threads for each point of `outer`. They share `element`, a pack of lanes each."""

    section: Section
    outer: Axis
    element: Axis
    lane: Axis
    #: Threads in a team.
    size: int = BLOCK
    #: Packs that a thread has in registers at once.
    in_flight: int = 1
    #: Whether that is fewer than its share, so that each sweep loads them again.
    streams: bool = False
    #: Whether neighbouring threads are in different teams: each owns the columns of its lanes.
    by_columns: bool = False
    #: In a mixed nest, the rows that a team adds into its columns.
    down: Axis | None = None
    #: How many values may stay in registers between sweeps.
    carried: int = 0
    #: In a product, the buffers whose packs are all asked for before the first is used.
    weights: frozenset[Buffer] | None = None
    #: Where values and partial columns lie that have no room in registers.
    kept: Mapping[Scalar, Load[Kept]] = field(default_factory=dict)
    #: If more than one, neighbouring threads are in different teams, and a block has this many.
    side_by_side: int = 1
    #: The threads in a block, if its teams share a tile.
    threads: int = 0
    #: Whether neighbouring threads make whole packs of the stores that are out of line.
    relays: bool = False
    bytes_moved: int = 0

    @property
    def block(self) -> int:
        return self.threads or self.size * self.side_by_side

    @property
    def is_light(self) -> bool:
        """Whether a thread loads a few packs, once."""
        loads = (each for each in self.section.accesses if isinstance(each, Load))
        loaded = sum(each.dtype.itemsize for each in loads) * self.width * self.in_flight
        return loaded <= _LIGHT_BYTES and not (self.streams or self.down or self.weights)

    @property
    def width(self) -> int:
        return fixed(self.lane.extent)


@dataclass(frozen=True)
class Nest:
    """Statements that a schedule has written itself, for blocks of the usual size."""

    function: Function
    bytes_moved: int
    block = BLOCK


Pieces = Sequence[Teams | Nest | Section | list[Any]]


def as_axis(index: Index, name: str) -> Axis:
    return index if isinstance(index, Axis) else Axis(name, 1)


def _data_bytes(section: Section) -> int:
    """What the section loads afresh at each point."""
    loads = (each for each in section.accesses if isinstance(each, Load))
    return sum(load.dtype.itemsize for load in loads if section.form.covers(load.axes))


def widest_pack(section: Section) -> int:
    """16 bytes of the narrowest large tensor, but no more than 32 of the widest."""
    fastest = section.axes[-1]
    packed = [each for each in section.accesses if stride_along(each.offset, fastest) == 1]
    largest = [each for each in packed if section.form.covers(each.axes)] or packed
    sizes = [each.dtype.itemsize for each in largest]
    return min(8, PACK_BYTES // min(sizes), 2 * PACK_BYTES // max(sizes)) if sizes else 1


def _dividing(section: Section, sizes: SizeClass, width: int) -> int:
    fastest = section.axes[-1]
    lengths = [fastest.extent, *by_varying_part(section.limit(fastest) or 0).values()]
    # An extent such as `n % 2` divides by 4 only where it is zero.
    while width > 1 and at_most(fastest.extent, width - 1):
        width //= 2
    while not all(sizes.divides(width, length) for length in lengths):
        width //= 2
    return width


def dealt(
    section: Section,
    shared: Sequence[Index],
    sizes: SizeClass,
    down: Axis | None = None,
    widest: int | None = None,
    peels: bool = False,
    in_step: bool = False,
    relays: bool = False,
) -> Teams:
    """The threads of a team share the axes `shared`; the fastest axis also gives the lanes.

    Packs are as narrow as a row's length needs, unless it `peels` and masks the row's edges.
    Teams that are `in_step` have the same lanes of their rows at once. So do those that `relay`,
    whose stores may then start anywhere.
    """
    lane = Axis("lane", 1)
    if section.axes:
        fastest, lane = section.axes[-1], Axis("lane", widest or widest_pack(section))
        packs: Index = fastest
        in_step |= fastest not in shared
        if ragged := peels and peeled(section, lane, sizes, down, in_step, relays):
            section, packs = ragged
        elif (lane := Axis("lane", _dividing(section, sizes, fixed(lane.extent)))).extent != 1:
            section, packs, within = section.tiled(fastest, lane.extent, exact=True)
            section = section.substituted(as_axis(within, "lane"), lane, lane)
        shared = [packs if each is fastest else each for each in shared]
    inner = [each for each in section.axes if each in shared]
    rest = [each for each in section.axes if each not in (*inner, lane, down)]
    section, element = section.flattened(inner, "element")
    section, outer = section.flattened(rest, "outer")
    axes = as_axis(outer, "outer"), as_axis(element, "element"), lane
    return Teams(section, *axes, down=down, relays=relays)


def streamed_in_flight(section: Section, width: int) -> int:
    """Fewer packs at once where each is already many loads."""
    loaded = _data_bytes(section) * width
    # It is bytes in flight that cover latency, so narrow packs go deeper.
    most = IN_FLIGHT if loaded >= PACK_BYTES // 2 else 4 * IN_FLIGHT
    return max(1, min(most, power_of_two_above(8 * PACK_BYTES // max(loaded, 1) + 1) // 2))


def fitted(
    teams: Teams, section: Section, choices: Sequence[int], machine: Machine, extra_bytes: int = 0
) -> Teams:
    """With the first size of team whose registers hold all its elements, or else streaming.

    `section` is as it was before it was dealt. Each element also needs `extra_bytes` of registers.
    """
    width, sizes, single = teams.width, machine.sizes, is_single_sweep(section)
    spare = width if lanes_in_row(teams.section, teams.lane) and not extra_bytes else 0
    if sizes.at_most(teams.element.extent, choices[-1] * _MAX_RESIDENT_ELEMENTS // width):
        packs = sizes.ceiling(teams.element.extent)
        for size in choices:
            in_flight = max(1, -(-packs // size))
            carried = _room(section, in_flight * width, size, machine.target, extra_bytes, spare)
            if carried is not None and (in_flight <= 2 * IN_FLIGHT or not single):
                moved = bytes_moved(section, sizes)
                return replace(
                    teams, size=size, in_flight=in_flight, carried=carried, bytes_moved=moved
                )
    return replace(
        teams,
        size=choices[0] if single or teams.by_columns else choices[-1],
        in_flight=streamed_in_flight(section, width),
        streams=True,
        bytes_moved=bytes_moved(section, sizes, rereads=True),
    )


def _room(
    section: Section, elements: int, threads: int, target: GpuTarget, extra_bytes: int, spare: int
) -> int | None:
    """How many values a thread can carry between sweeps, or None if its data does not fit."""
    registers = min(target.block_registers // max(threads, 2 * BLOCK), 255)
    extra_bytes += sum(x.dtype.itemsize for each in section.prefixes for x in each.values)
    # A row that is peeled takes one more pack, which should not cost it its place.
    free = (
        registers * 4 * _DATA_SHARE / max(elements - spare, 1) - extra_bytes - _data_bytes(section)
    )
    if free < 0 or elements > _MAX_RESIDENT_ELEMENTS:
        return None
    sweeps, reduced = plan_sweeps(section)[0], section.form.reduced
    carry_between(sweeps, lambda term: not term.axes.isdisjoint(reduced), _MAX_CARRIED, 0)
    carried = [math_dtype(term.dtype).itemsize for sweep in sweeps for term in sweep.carried]
    return len(carried) if sum(carried) <= free else 0
