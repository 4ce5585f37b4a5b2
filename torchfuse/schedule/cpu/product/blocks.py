"""A product in blocks. A task sums one block of results in an array, then finishes it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from torchfuse.ir.index import Axis, Index, clamp, fixed, product, round_up
from torchfuse.ir.layout import flatten, volume
from torchfuse.ir.reducers import combined, identity_of
from torchfuse.ir.scalar import Load, Reduction, Scalar
from torchfuse.ir.term import Rewriter, Term
from torchfuse.kernel.grouping import indices_of, walks_as_one
from torchfuse.kernel.memory import Access, Buffer, Role, Store, Transpose
from torchfuse.kernel.products import main_load, operands_of, summands_of
from torchfuse.kernel.section import Section, unflattened
from torchfuse.schedule.common import Names, bytes_moved
from torchfuse.schedule.cpu.estimates import estimate, itemsize_of, lanes_of
from torchfuse.schedule.cpu.product.cutting import Block, Cut, in_blocks, in_parts
from torchfuse.schedule.cpu.rounding import with_cheap_rounding
from torchfuse.schedule.cpu.task import Machine, Nest, Pieces, as_tasks
from torchfuse.schedule.cpu.vectors import VectorLoop
from torchfuse.schedule.statements import Binding, Body, For, Function, Let, Write

#: Results of this many times the cache are likely to lie in memory.
_LARGE_RESULTS = 4


class Blocks:
    """`slow` is the side of the outer loop over tiles, and `fast` that of the inner one."""

    def __init__(
        self, section: Section, machine: Machine, slow: Cut, fast: Cut, depth: Cut
    ) -> None:
        self.machine = machine
        self.names = Names()
        self.lanes = lanes_of(section, machine)
        self.lane = Axis("lane", self.lanes)
        self._whole = section
        stores_slow = stored_side(section, slow.axes, fast.axes, machine) is slow.axes
        self.part, section, self._second_stage = in_parts(section, (slow, fast), depth, machine)
        # Indices into flattened axes need divisions, so the side with the epilogue's vectors is
        # not flattened.
        section, self.slow = in_blocks(section, slow, "slow", machine, flatten=not stores_slow)
        section, self.fast = in_blocks(section, fast, "fast", machine, flatten=stores_slow)
        section, self.deep = in_blocks(section, depth, "k", machine)
        section, run = section.flattened(self.deep.across, "run")
        self._section = with_cheap_rounding(section)
        self.stored = self.slow if stores_slow else self.fast
        self.depth = self.deep.axes
        self._counts = {side.position: side.count for side in (self.slow, self.fast)}
        #: Counts the runs, which are the blocks of the depth.
        self.run = run if isinstance(run, Axis) else Axis("run", 1)
        #: Whether a result is the sum of several runs.
        self.accumulates = self.run.extent != 1 or self.part.extent != 1
        # Tasks that follow each other share the fast side's block, which is then in cache.
        across = (*self.fast.across, *self.slow.across)
        # If that whole side is, each thread stores whole rows, and shares no line with another.
        fast_bytes = estimate((*fast.axes, *depth.axes), machine) * itemsize_of(self._whole)
        if not stores_slow and fast_bytes <= machine.target.cache_bytes:
            across = (*self.slow.across, *self.fast.across)
        inner = (*self.slow.axes, *self.fast.axes, *self.depth, self.run)
        self.outer = [*(each for each in section.axes if each not in (*inner, *across)), *across]
        by_position = Rewriter(
            unflattened(self.slow.position, self.slow.axes)
            | unflattened(self.fast.position, self.fast.axes)
        )
        #: What each fold adds at a step of the depth.
        self.summands: dict[Reduction, list[Scalar]] = {
            fold: [*map(by_position, summands_of(fold))] for fold in self._section.reductions
        }

    def other(self, side: Block) -> Block:
        return self.fast if side is self.slow else self.slow

    def trips(self, along: Axis) -> Index:
        return self._counts.get(along, self._section.trips(along))

    def loops(self, axes: Sequence[Axis], body: Body) -> Body:
        for each in reversed(axes):
            body = [For(each, body, stop=self.trips(each))]
        return body

    def vectors(self, along: Axis, trips: Index | None = None) -> VectorLoop:
        return VectorLoop(along, self.trips(along) if trips is None else trips, self.lanes)

    def write_all(self, axes: Sequence[Axis], stores: Iterable[Store]) -> Body:
        """Makes the stores at every point of `axes`, in vectors along the last."""
        write = [Write(tuple(stores))]
        return self.loops(axes[:-1], self.vectors(axes[-1]).each(write))

    def array(self, stem: str, like: Scalar, size: int) -> Buffer:
        """A new array on the stack, with room for a whole vector after its last element."""
        return Buffer(self.names.fresh(stem), Role.TILE, like.dtype, size + self.lanes)

    @property
    def elements(self) -> list[Scalar]:
        return [each for summands in self.summands.values() for each in summands]

    def operands(self, side: Block) -> list[Scalar]:
        own, others = ([each.position] * bool(each.axes) for each in (side, self.other(side)))
        return operands_of(self.elements, own, others, self.depth)

    def data(self, side: Block) -> Load | None:
        return main_load(self.elements, [side.position])

    def large_results(self) -> list[Access]:
        """The epilogue's loads and stores, unless they fit in the cache."""
        size = estimate(self._whole.form.parallel, self.machine) * itemsize_of(self._whole)
        if size <= _LARGE_RESULTS * self.machine.target.cache_bytes:
            return []
        return [each for each in self._section.accesses if each.axes.isdisjoint(self.deep.axes)]

    def read_from(self, copies: Mapping[Scalar, Scalar]) -> None:
        """From here on, each of those operands is read from its copy."""
        read = Rewriter(copies)
        self.summands = {fold: [*map(read, each)] for fold, each in self.summands.items()}

    def joined_depth(self, terms: Sequence[Term]) -> tuple[tuple[Axis, ...], Rewriter]:
        """The depth with its last axes as one, as far as `terms` walk them so, and the rewrite.

        A convolution's taps are short, but its weights and the packed copies run through them.
        """
        depth, indices, count = self.depth, indices_of(terms), 1
        while count < len(depth) and all(
            walks_as_one(each, depth[-count - 1], depth[-count]) for each in indices
        ):
            count += 1
        if count == 1:
            return depth, Rewriter({})
        both = Axis(f"{depth[-1]}_joined", volume(depth[-count:]))
        self._counts[both] = product(map(self.trips, depth[-count:]))
        moves = {**dict.fromkeys(depth[-count:-1], 0), depth[-1]: both}
        return (*depth[:-count], both), Rewriter(moves)

    def join_depth(self, others: Sequence[Load]) -> list[Load]:
        """From here on, for the summands. Gives `others` in the new axes."""
        self.depth, move = self.joined_depth([*self.elements, *others])
        self.summands = {fold: [*map(move, each)] for fold, each in self.summands.items()}
        return [*map(move, others)]

    def totals(self, size: int) -> dict[Reduction, Buffer]:
        return {fold: self.array("totals", fold, size) for fold in self.summands}

    def add_to(self, totals: Buffer, cell: Index, fold: Reduction, value: Scalar) -> Store:
        """Each block of the depth is summed from zero, which bounds the rounding error."""
        if self.accumulates:
            value = combined(fold, Load(totals, cell, fold.dtype), value)
        return Store(totals, cell, value)

    def pieces(
        self, body: Body, totals: Mapping[Reduction, Buffer], along: Block, pitch: int
    ) -> Pieces:
        """`body` adds one block of the depth to `totals`, whose rows run `along` that side."""
        runs, parts = self.run.extent, self.part.extent
        start, stop = ((self.part + k) * runs // parts if parts != 1 else k * runs for k in (0, 1))
        if self.accumulates:
            other = self.other(along)
            cell = other.position * pitch + along.position
            cleared = [Store(array, cell, *identity_of(fold)) for fold, array in totals.items()]
            clearing = self.write_all([other.position, along.position], cleared)
            body = [*clearing, For(self.run, body, start=start, stop=stop)]
        else:
            body = [Let(self.run, 0, body)]
        return [self.nest([*body, *self._epilogue(totals, along, pitch)]), *self._second_stage]

    def nest(self, body: Body) -> Nest:
        """`body` is one task."""
        points = volume(self._whole.axes)
        data = sum(volume(each.axes) for each in self._whole.accesses)
        return Nest(
            Function(as_tasks([*self.outer, self.part], body, Binding.SHARED_TASKS), self.lane),
            points,
            (points * len(self.elements) + 4 * data) // self.lanes,
            bytes_moved(self._whole, self.machine.sizes),
        )

    def finish_rows(
        self, totals: Mapping[Reduction, Buffer], pitch: int, first: Index, row: Axis
    ) -> Body:
        """The epilogue of one tile's rows, which start at `first` on the slow side."""
        slow, height = self.slow, fixed(row.extent)
        placed = Rewriter(dict.fromkeys(slow.axes, first + row))  # That side is flattened.
        cell = row * pitch + flatten(self.fast.axes)
        read = Rewriter({fold: Load(array, cell, fold.dtype) for fold, array in totals.items()})
        stores = (placed(read(store)) for store in self._section.stores)
        rows = height if slow.is_multiple_of(height) else clamp(slow.count - first, height)
        return [For(row, self.write_all(self.fast.axes, stores), stop=rows)]

    def _epilogue(self, totals: Mapping[Reduction, Buffer], along: Block, pitch: int) -> Body:
        stored, other, turns = self.stored, self.other(self.stored), []
        if along is not stored:
            turned_pitch = round_up(stored.size, self.lanes)
            turned = self.totals(fixed(other.size * turned_pitch))
            shape, counts = (stored.size, other.size, pitch), (stored.count, other.count)
            turns = [
                Transpose(turned[fold], totals[fold], True, shape, 0, turned_pitch, *counts)
                for fold in totals
            ]
            totals, pitch = turned, fixed(turned_pitch)
        cell = flatten(other.axes) * pitch + flatten(stored.axes)
        read = Rewriter({fold: Load(array, cell, fold.dtype) for fold, array in totals.items()})
        stores = map(read, self._section.stores)
        return [*turns, *self.write_all([*other.axes, *stored.axes], stores)]


def stored_side(
    section: Section, one: tuple[Axis, ...], other: tuple[Axis, ...], machine: Machine
) -> tuple[Axis, ...]:
    """Which the epilogue's vectors run along: the faster in memory, unless it is too short."""
    slower, faster = sorted((one, other), key=lambda side: [*map(section.axes.index, side[-1:])])
    return slower if slower and estimate(faster, machine) < 4 else faster
