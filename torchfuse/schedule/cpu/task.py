"""What the CPU's forms share: a nest is cut into tasks, and a task sweeps its part in vectors."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torchfuse.ir.dtypes import math_dtype
from torchfuse.ir.index import Axis, Index, at_most, ceil_div, stride_along
from torchfuse.ir.layout import flatten, volume
from torchfuse.ir.reducers import combined
from torchfuse.ir.scalar import Apply, Load, Reduction, Scalar, cost, total_cost
from torchfuse.ir.term import Term
from torchfuse.kernel.grouping import group
from torchfuse.kernel.memory import Buffer, Role, Store
from torchfuse.kernel.sampling import about_a_sample
from torchfuse.kernel.section import Section, unflattened
from torchfuse.kernel.size_class import SizeClass
from torchfuse.kernel.stages import Workspace, unfuse
from torchfuse.kernel.sweeps import Sweep, carry_between, column_reduction, frontier, plan_sweeps
from torchfuse.schedule.common import Names, Places, bytes_moved
from torchfuse.schedule.cpu.lanes import interleaving
from torchfuse.schedule.cpu.prefetching import loads_ahead
from torchfuse.schedule.cpu.rounding import rounded_by_instruction, with_cheap_rounding
from torchfuse.schedule.cpu.vectors import VectorLoop
from torchfuse.schedule.statements import Binding, Body, For, Function, Let, Statement, Write
from torchfuse.targets import CpuTarget

#: Rows up to this length carry values between sweeps, and stay in the second-level cache.
CACHED_ROW = 1 << 16
#: The side of a tile that is transposed.
TILE_SIDE = 64
#: A row of unknown length is unrolled from this length on.
SHORT_ROW = 128
_MAX_CARRIED = 4
#: Instructions in an unrolled loop body, and the accumulators that registers have room for.
_UNROLLED_COST, _MAX_ACCUMULATORS = 64, 8
_WORTH_UNROLLING = 1 << 14


@dataclass(frozen=True)
class Machine:
    target: CpuTarget
    sizes: SizeClass
    workspace: Workspace
    #: The copies of operands that the kernel's products share: where each is, and what makes it.
    copies: dict[Hashable, tuple[list[Load], Nest]] = field(default_factory=dict)


@dataclass(frozen=True)
class Nest:
    function: Function
    points: Index
    instructions: Index
    bytes_moved: int


Pieces = Sequence[Nest | Section | list[Section]]
#: Gives a sweep's statements, from the stores that it must make and the loads to prefetch.
SweepSchedule = Callable[["Task", Sweep, list[Store], Sequence[Load]], Body]


def in_tiles(section: Section, whole: Axis, size: Index, unit: int = 1) -> tuple[Section, Axis]:
    """Also gives the axis within a tile. Tiles are of even size, so the last is not a sliver."""
    if isinstance(whole.extent, int) and isinstance(size, int):
        if whole.extent <= size:
            return section, whole
        unit = min(size, (64 if size > 1024 else 16) if whole is section.axes[-1] else unit)
        size = -(-whole.extent // (-(-whole.extent // size) * unit)) * unit
    section, _, within = section.tiled(whole, size)
    assert isinstance(within, Axis)
    return section, within


def in_sweeps(section: Section, machine: Machine) -> Pieces:
    """A stage for each sweep, with its axes grouped anew: it may need fewer than the others."""
    *sample, section = about_a_sample(section, machine.sizes, machine.workspace)
    return [group(each, None) for each in (*sample, *unfuse(section, machine.workspace))]


def lanes_for(section: Section, target: CpuTarget) -> int:
    """Vectors are as long as the widest type that varies along them allows."""
    varying = [each for each in section.scalars if not each.axes.isdisjoint(section.axes[-1:])]
    widest = max([4, *(each.dtype.itemsize for each in (*varying, *section.reductions))])
    return target.vector_bytes // widest


class Task:
    """Builds one nest. A task is a point of the axes other than those named here and the last.

    It takes each point of `down` in turn. There each sweep loops over `middle`, then over `beside`,
    which is not reduced, and then in vectors over the last axis.
    """

    def __init__(
        self,
        section: Section,
        machine: Machine,
        middle: tuple[Axis, ...],
        down: tuple[Axis, ...] = (),
        lanes: int | None = None,
        beside: tuple[Axis, ...] = (),
    ) -> None:
        self.section = with_cheap_rounding(section)
        self.target = machine.target
        self.sizes = machine.sizes
        self.middle = middle
        self.down = down
        self.beside = beside
        self.outer = [each for each in section.axes[:-1] if each not in (*middle, *down, *beside)]
        self.lane = Axis("lane", lanes := lanes or lanes_for(section, machine.target))
        along = section.axes[-1] if section.axes else None
        self.vectors = VectorLoop(along, section.trips(along) if along else 1, lanes)
        self.sweeps, self.last_stores = plan_sweeps(self.section)
        self.places = Places()
        self.names = Names()

    @property
    def least_length(self) -> int:
        """A lower bound on the length of the last axis."""
        return self.sizes.floor(self.section.axes[-1].extent, SHORT_ROW)

    def varies(self, term: Term) -> bool:
        """Whether the term differs from one lane to the next."""
        return self.vectors.along in term.axes

    def loops(self, axes: Sequence[Axis], body: Body) -> Body:
        for each in reversed(axes):
            body = [For(each, body, stop=self.section.trips(each))]
        return body

    def write(self, stores: Iterable[Store]) -> Body:
        resolved = tuple(map(self.places.resolve, stores))
        if self.target.has_bfloat16_dot and self.vectors.along and self.vectors.lanes == 16:
            resolved = tuple(rounded_by_instruction(each, self.section) for each in resolved)
        return [Write(resolved)] if resolved else []

    def write_vector(self, stores: Iterable[Store], count: Index | None) -> Body:
        """For one vector, which is whole if there is no `count`."""
        body = self.write(stores)
        return (count is None and interleaving(body, self.vectors)) or body

    def write_all(
        self, stores: Iterable[Store], copies: int = 1, ahead: Sequence[Load] = ()
    ) -> Body:
        """Makes the stores at every point of the last axis."""
        if not (stores := tuple(stores)):
            return []
        body = self.vectors.loop(lambda _, count: self.write_vector(stores, count), copies, ahead)
        return self.loops(self.beside, body)

    def hold(self, term: Scalar, stem: str, size: Index, cell: Index) -> Store:
        """A store of `term` into a new array."""
        assert isinstance(size, int)
        array = Buffer(self.names.fresh(stem), Role.TILE, math_dtype(term.dtype), size)
        return Store(array, cell, term)

    def cell(self, slower: Sequence[Axis] = ()) -> Index:
        """The place in an array that has a padded row for each point of `slower` and `beside`."""
        return flatten([*slower, *self.beside]) * self.vectors.pitch + (self.vectors.along or 0)

    def per_column(self, term: Scalar, stem: str) -> Store:
        return self.hold(term, stem, volume(self.beside) * self.vectors.pitch, self.cell())

    def same_in_each_row(self, sweep: Sweep) -> dict[Scalar, Store]:
        """Arrays for the vectors that take work, and do not change along `middle`."""

        def is_out_of_order(term: Scalar) -> bool:
            return isinstance(term, Load) and stride_along(term.offset, self.section.axes[-1]) != 1

        return {
            term: self.per_column(term, "column")
            for term in frontier(sweep.roots, lambda term: term.axes.isdisjoint(self.middle))
            if self.varies(term) and term not in self.places
            if isinstance(term, Apply) or is_out_of_order(term)
        }

    def read_from(self, held: Mapping[Any, Store]) -> None:
        """From here on, each term is read back from its store."""
        self.places |= {term: store.read_back() for term, store in held.items()}

    def copies(self, sweep: Sweep, most: int) -> int:
        """Unrolling hides latency and the loop's own cost, but takes time to compile."""
        if at_most(volume(self.section.axes), _WORTH_UNROLLING - 1):
            return 1
        body = sweep.terms(lambda term: term in self.places or not self.varies(term))
        folds = len(sweep.reductions)
        work = folds + sum(cost(term) + isinstance(term, (Load, Store)) for term in body)
        room = _UNROLLED_COST // max(work, 1), _MAX_ACCUMULATORS // max(folds, 1)
        fitting = min(most, *room, self.least_length // self.vectors.lanes)
        return next(copies for copies in (4, 2, 1) if copies <= max(fitting, 1))

    def each_sweep(self, schedule: SweepSchedule, capacity: int = 0) -> list[Statement]:
        """Costly values are carried between sweeps in arrays of `capacity` elements, if any."""
        if capacity:
            reduced = self.section.form.reduced
            carry_between(
                self.sweeps,
                lambda term: self.varies(term) and term.axes.issuperset(reduced),
                _MAX_CARRIED,
                load_cost=2,
            )
        cell = self.cell(self.middle)
        body: list[Statement] = []
        ahead = loads_ahead(self.section, [*self.outer, *self.down], self.middle, len(self.sweeps))
        for sweep, prefetched in zip(self.sweeps, ahead, strict=True):
            carried = (term for term in sweep.carried if term not in self.places)
            held = {term: self.hold(term, "carried", capacity, cell) for term in carried}
            stores = [*sweep.stores, *held.values()]
            stores += [accumulating(column_reduction(store), store) for store in sweep.columns]
            body += schedule(self, sweep, stores, prefetched)
            self.read_from(held)
        return body

    def nest(self, body: Body, untiled: Section | None = None, rereads: bool = False) -> Nest:
        """`body` is one task. Bytes are counted on the section as it was before it was tiled."""
        section, untiled = self.section, untiled or self.section
        tiles_in = [each for each in section.transposes if not each.is_store]
        body = [*tiles_in, *body, *(each for each in section.transposes if each.is_store)]
        work = total_cost(section.stores) + 2 * len(section.accesses) + 4 * len(section.transposes)
        return Nest(
            Function(as_tasks(self.outer, body), self.lane),
            volume(untiled.axes),
            volume(section.axes) * ceil_div(work, self.vectors.lanes),
            bytes_moved(untiled, self.sizes, rereads),
        )


def as_tasks(axes: Sequence[Axis], body: Body, binding: Binding = Binding.TASKS) -> Body:
    """A loop that runs `body` as one task for each point of `axes`."""
    task = Axis("task", volume(axes))
    for each, index in reversed(unflattened(task, axes).items()):
        body = [Let(each, 0 if each.extent == 1 else index, body)]
    return [For(task, body, binding)]


def accumulating(fold: Reduction, total: Store) -> Store:
    """Adds the fold's element to what `total` holds so far."""
    return Store(total.buffer, total.offset, combined(fold, total.read_back(), *fold.values))


def pairwise(fold: Reduction, parts: Sequence[Scalar]) -> Scalar:
    if len(parts) == 1:
        return parts[0]
    halves = parts[: len(parts) // 2], parts[len(parts) // 2 :]
    return combined(fold, *(pairwise(fold, half) for half in halves))


def without_reductions(
    task: Task, sweep: Sweep, stores: list[Store], ahead: Sequence[Load]
) -> Body:
    return task.loops(task.middle, task.write_all(stores, task.copies(sweep, 2), ahead))
