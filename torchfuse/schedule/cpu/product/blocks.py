"""Cuts a product into blocks. A task sums one block of results in an array, then finishes it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from torchfuse.ir.form import Product
from torchfuse.ir.index import Axis, Index, ceil_div, clamp, exact_quotient, fixed, product
from torchfuse.ir.layout import flatten, volume
from torchfuse.ir.reducers import REDUCERS, identity_of
from torchfuse.ir.scalar import Load, Reduction, Scalar, reduction
from torchfuse.ir.term import Rewriter, axes_of
from torchfuse.kernel.memory import Buffer, Role, Store, Transpose
from torchfuse.kernel.products import main_load, operands_of, summands_of
from torchfuse.kernel.section import Section, unflattened
from torchfuse.schedule.common import Names, bytes_moved
from torchfuse.schedule.cpu.rounding import with_cheap_rounding
from torchfuse.schedule.cpu.task import Machine, Nest, Pieces, as_tasks
from torchfuse.schedule.cpu.vectors import VectorLoop
from torchfuse.schedule.statements import Body, For, Function, Let, Write

#: With fewer blocks of results than this, a long depth is shared between threads too.
_ENOUGH_TASKS = 8
#: The multiplications, and the depth, that make a part worth a task and sums of its own.
_PART_POINTS, _PART_DEPTH = 1 << 16, 128
_MOST_PARTS = 32
#: For the classes of a symbolic size: the largest in each, and the size that it is tuned for.
_CLASSES = {4: 4, 16: 16, 512: 96, None: 1536}


@dataclass(frozen=True)
class Cut:
    """How to cut a group of axes: into blocks of at most `most` points, in multiples of `unit`."""

    axes: tuple[Axis, ...]
    most: int
    unit: int


@dataclass(frozen=True)
class Side:
    """One block of a product's rows, or of its columns."""

    axes: tuple[Axis, ...]
    #: Counts through the points of `axes`.
    position: Axis
    #: The points in this block, and in all the blocks that lie end to end with it.
    count: Index
    whole: Index

    @property
    def size(self) -> int:
        return fixed(self.position.extent)

    def is_multiple_of(self, unit: int) -> bool:
        return self.size % unit == 0 and exact_quotient(self.whole, unit) is not None

    def tiles(self, length: int, name: str) -> tuple[Axis, list[Index]]:
        """An axis across tiles, and the positions in one."""
        tile = Axis(name, -(-self.size // length))
        others = (self.held(tile * length + k, length) for k in range(1, length))
        return tile, [tile * length, *others]

    def held(self, position: Index, length: int) -> Index:
        """A position in a tile of that length. A ragged tile repeats the block's last."""
        return position if self.is_multiple_of(length) else clamp(position, self.count - 1)


def estimate(axes: Iterable[Axis], machine: Machine) -> int:
    """Their points. A symbolic size stands for its whole class, so that it has few variants."""
    extents = (each.extent for each in axes)
    return math.prod(n if isinstance(n, int) else _CLASSES[_bound(n, machine)] for n in extents)


def _bound(size: Index, machine: Machine) -> int | None:
    return next(most for most in _CLASSES if most is None or machine.sizes.at_most(size, most))


class Blocks:
    """`slow` is the side of the outer loop over tiles, and `fast` that of the inner one."""

    def __init__(
        self, section: Section, machine: Machine, slow: Cut, fast: Cut, depth: Cut
    ) -> None:
        form = section.form
        assert isinstance(form, Product)
        self.machine = machine
        self.names = Names()
        self.lanes = lanes_of(section, machine)
        self.lane = Axis("lane", self.lanes)
        self._whole = section
        self.part = Axis("part", _parts(section, machine, slow, fast, depth))
        self._section, self._second_stage = _in_parts(section, machine, self.part)
        self._section = with_cheap_rounding(self._section)
        # The epilogue's vectors run along the columns, unless those are too few.
        stored = form.columns if estimate(form.columns, machine) > 3 or not form.rows else form.rows
        self.slow = self._side(slow, "s", keep_axes=slow.axes == stored)
        self.fast = self._side(fast, "f", keep_axes=fast.axes == stored)
        self.stored = self.slow if slow.axes == stored else self.fast
        self.depth, whole = self._cut(self._renamed(depth.axes, "k"), depth)
        #: What a copy sets aside for a block of the depth.
        self.depth_room = clamp(whole, volume(self.depth))
        self.run = self._across_depth()
        self._counts = {side.position: side.count for side in (self.slow, self.fast)}
        inner = {*self.slow.axes, *self.fast.axes, *self.depth, self.run}
        # Tasks that follow each other share the fast side's block, which is then in cache.
        self.outer = sorted(
            (each for each in self._section.axes if each not in inner),
            key=lambda each: "bfs".index(each.name[0] if each.name[0] in "fs" else "b"),
        )
        by_position = Rewriter(
            unflattened(self.slow.position, self.slow.axes)
            | unflattened(self.fast.position, self.fast.axes)
        )
        #: What each fold adds at a step of the depth.
        self.summands: dict[Reduction, list[Scalar]] = {
            fold: [*map(by_position, summands_of(fold))] for fold in self._section.reductions
        }

    def _renamed(self, axes: Sequence[Axis], stem: str) -> list[Axis]:
        """By their part in the product, so that products of one operand can share its copy."""
        new = [Axis(f"{stem}{k}", each.extent) for k, each in enumerate(axes)]
        names = dict(zip(axes, new, strict=True))
        self._section = self._section.rewritten(
            names, (names.get(each, each) for each in self._section.axes)
        )
        return new

    def _cut(self, axes: Sequence[Axis], cut: Cut) -> tuple[tuple[Axis, ...], Index]:
        """The axes within a block, and the points of the blocks that lie end to end."""
        inner: tuple[Axis, ...] = ()
        for each in reversed(axes):
            points = fixed(volume(inner))
            if isinstance(each.extent, int) and points * each.extent <= cut.most:
                inner = (each, *inner)
                continue
            size, unit = cut.most // points, cut.unit // math.gcd(cut.unit, points)
            if size < 2:
                break
            unit = unit if size >= unit else 1
            bound = None if isinstance(each.extent, int) else _bound(each.extent, self.machine)
            if bound and bound <= size:  # One block takes it, so its sums need no second level.
                section, across, within = self._section.tiled(each, bound)
                self._section = (
                    section.substituted(across, 0) if isinstance(across, Axis) else section
                )
                assert isinstance(within, Axis)
                return (within, *inner), points * each.extent
            size = size // unit * unit
            if isinstance(each.extent, int):  # Of even size, so that the last is not a sliver.
                size = -(-each.extent // (-(-each.extent // size) * unit)) * unit
            self._section, _, within = self._section.tiled(each, size)
            assert isinstance(within, Axis)
            return (within, *inner), points * each.extent
        return inner, volume(inner)

    def _side(self, cut: Cut, stem: str, keep_axes: bool) -> Side:
        """A flat side divides to find its axes again, which only a vector loop cannot afford."""
        axes: Sequence[Axis] = cut.axes
        if not keep_axes:
            self._section, flat = self._section.flattened(axes, "flat")
            axes = [*axes_of(flat)]
        inner, whole = self._cut(self._renamed(axes, stem), cut)
        position = Axis(f"{stem}_at", volume(inner))
        return Side(inner, position, product(map(self._section.trips, inner)), whole)

    def _across_depth(self) -> Axis:
        """One axis across the blocks of the depth."""
        over = {*self._section.reductions[0].over} - {*self.depth}
        across = [each for each in self._section.axes if each in over]
        self._section, run = self._section.flattened(across, "run")
        return run if isinstance(run, Axis) else Axis("run", 1)

    def trips(self, along: Axis) -> Index:
        return self._counts.get(along) or self._section.trips(along)

    def loops(self, axes: Sequence[Axis], body: Body) -> Body:
        for each in reversed(axes):
            body = [For(each, body, stop=self.trips(each))]
        return body

    def vectors(self, along: Axis, trips: Index | None = None) -> VectorLoop:
        return VectorLoop(along, self.trips(along) if trips is None else trips, self.lanes)

    def write_all(self, axes: Sequence[Axis], stores: Iterable[Store]) -> Body:
        """At every point of `axes`, in vectors along the last."""
        write = [Write(tuple(stores))]
        return self.loops(axes[:-1], self.vectors(axes[-1]).loop(lambda *_: write))

    def array(self, stem: str, like: Scalar, size: int) -> Buffer:
        """With room for a whole vector after its last element."""
        return Buffer(self.names.fresh(stem), Role.TILE, like.dtype, size + self.lanes)

    @property
    def elements(self) -> list[Scalar]:
        return [each for summands in self.summands.values() for each in summands]

    def operands(self, side: Side) -> list[Scalar]:
        other = self.fast if side is self.slow else self.slow
        own, others = ([each.position] * bool(each.axes) for each in (side, other))
        return operands_of(self.elements, own, others, self.depth)

    def data(self, side: Side) -> Load | None:
        return main_load(self.elements, [side.position])

    def read_from(self, copies: Mapping[Scalar, Scalar]) -> None:
        """From here on, each of those operands is read from its copy."""
        read = Rewriter(copies)
        self.summands = {fold: [*map(read, each)] for fold, each in self.summands.items()}

    @cached_property
    def _accumulates(self) -> bool:
        return self.run.extent != 1 or self.part.extent != 1

    def totals(self, size: int) -> dict[Reduction, Buffer]:
        return {fold: self.array("totals", fold, size) for fold in self.summands}

    def add_to(self, totals: Buffer, cell: Index, fold: Reduction, value: Scalar) -> Store:
        """Each block of the depth is summed from zero, which bounds the rounding error."""
        if self._accumulates:
            [value] = REDUCERS[fold.op].combine((Load(totals, cell, fold.dtype),), (value,))
        return Store(totals, cell, value)

    def pieces(
        self, body: Body, totals: Mapping[Reduction, Buffer], along: Side, pitch: int
    ) -> Pieces:
        """`body` adds one block of the depth to `totals`, whose rows run `along` that side."""
        runs, parts = self.run.extent, self.part.extent
        start, stop = ((self.part + k) * runs // parts if parts != 1 else k * runs for k in (0, 1))
        if self._accumulates:
            other = self.fast if along is self.slow else self.slow
            cell = other.position * pitch + along.position
            cleared = [Store(array, cell, *identity_of(fold)) for fold, array in totals.items()]
            clearing = self.write_all([other.position, along.position], cleared)
            body = [*clearing, For(self.run, body, start=start, stop=stop)]
        else:
            body = [Let(self.run, 0, body)]
        body = [*body, *self._epilogue(totals, along, pitch)]
        points = volume(self._whole.axes)
        data = sum(volume(each.axes) for each in self._whole.accesses)
        nest = Nest(
            Function(as_tasks([*self.outer, self.part], body), self.lane),
            points,
            (points * len(self.elements) + 4 * data) // self.lanes,
            bytes_moved(self._whole, self.machine.sizes),
        )
        return [nest, *self._second_stage]

    def _epilogue(self, totals: Mapping[Reduction, Buffer], along: Side, pitch: int) -> Body:
        stored, turns = self.stored, []
        other = self.fast if stored is self.slow else self.slow
        if along is not stored:
            turned_pitch = ceil_div(stored.size, self.lanes) * self.lanes
            turned = self.totals(fixed(other.size * turned_pitch))
            turns = [
                Transpose(
                    turned[fold],
                    totals[fold],
                    True,
                    (stored.size, other.size, pitch),
                    0,
                    turned_pitch,
                    stored.count,
                    other.count,
                )
                for fold in totals
            ]
            totals, pitch = turned, fixed(turned_pitch)
        cell = flatten(other.axes) * pitch + flatten(stored.axes)
        read = Rewriter({fold: Load(array, cell, fold.dtype) for fold, array in totals.items()})
        stores = map(read, self._section.stores)
        return [*turns, *self.write_all([*other.axes, *stored.axes], stores)]


def lanes_of(section: Section, machine: Machine) -> int:
    widest = max(4, *(fold.dtype.itemsize for fold in section.reductions))
    return machine.target.vector_bytes // widest


def _parts(section: Section, machine: Machine, slow: Cut, fast: Cut, depth: Cut) -> int:
    """Into how many parts the depth is split, each for a task of its own."""
    form = section.form
    assert isinstance(form, Product)
    blocks = [-(-estimate(cut.axes, machine) // cut.most) for cut in (slow, fast, depth)]
    tasks = blocks[0] * blocks[1] * estimate(form.batch, machine)
    if tasks >= _ENOUGH_TASKS:
        return 1
    worth = estimate(section.axes, machine) // (tasks * _PART_POINTS)
    deep_enough = estimate(depth.axes, machine) // _PART_DEPTH
    most = min(blocks[2], worth, deep_enough, _MOST_PARTS // tasks)
    return 1 << max(most, 1).bit_length() - 1


def _in_parts(section: Section, machine: Machine, part: Axis) -> tuple[Section, list[Section]]:
    """A section that stores each part's sums, and one that adds those in order."""
    if part.extent == 1:
        return section, []
    axes = (part, *section.form.parallel)
    partials = {fold: machine.workspace.place(fold, axes) for fold in section.reductions}
    finished = Rewriter(
        {
            fold: reduction(fold.op.replace("dot", "sum"), [store.read_back()], [part], fold.kept)
            for fold, store in partials.items()
        }
    )
    total = Section(axes, tuple(map(finished, section.stores)))
    return replace(section, stores=tuple(partials.values())), [total]
