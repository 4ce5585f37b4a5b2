"""The statements of one block in a sweep: it fills a tile, and each thread meets its columns."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import chain
from typing import TypeVar

from torchfuse.ir.index import Axis, Index, clamp
from torchfuse.ir.scalar import Scalar
from torchfuse.ir.term import Rewriter, walk
from torchfuse.kernel.section import Section
from torchfuse.schedule.common import Names, Places
from torchfuse.schedule.gpu.chain.points import THREAD, Points, points_in
from torchfuse.schedule.gpu.chain.shape import Shape
from torchfuse.schedule.gpu.chain.strip import Strip
from torchfuse.schedule.gpu.chain.tile import Tile, in_packs, operands_along
from torchfuse.schedule.gpu.chain.totals import Totals
from torchfuse.schedule.gpu.teams import Machine
from torchfuse.schedule.statements import (
    Assign,
    Barrier,
    Below,
    Binding,
    Body,
    Declare,
    For,
    Function,
    If,
    Let,
    Statement,
    Variable,
    Write,
)

_Term = TypeVar("_Term", bound=Scalar)

#: The compiler may unroll a loop over the columns that has up to this many terms.
_LIGHT = 96
#: Tensors of one number for each column, whose next tile a thread has registers for.
_MOST_HELD = 16


def elements_of(section: Section) -> list[Scalar]:
    """What it computes for each pair."""
    folded = [value for fold in section.reductions for value in fold.values]
    return folded or [store.value for store in section.stores]


class Block:
    def __init__(
        self,
        section: Section,
        axes: tuple[Axis, Axis, Axis],
        part: Index,
        shape: Shape,
        machine: Machine,
    ) -> None:
        self.batch, self.row, self.column = axes
        self.part, self.shape, self.sizes, self.names = part, shape, machine.sizes, Names()
        self.strip = Strip(section, self.row, self.column, shape, self.sizes)
        self.elements = [value for each in self.strip.copies for value in elements_of(each)]
        self.folds = [*dict.fromkeys(x for each in self.strip.copies for x in each.reductions)]
        self.shared = operands_along(elements_of(section), self.column, self.row)
        self.tile = Tile(self.shared, shape.share)
        self.start, self.slot = Axis("start", self.column.extent), Axis("slot", self.tile.columns)

    def function(self) -> Function:
        parts, strips = self.shape.parts, self.strip.count
        block = Axis("block", self.batch.extent * strips * parts)
        body = self._sweep()
        for k, row in reversed([*enumerate(self.strip.rows)]):
            body = [Let(row, clamp(self.strip.place(k), self.row.extent - 1), body)]
        for each, index in (
            (self.strip.rank, self.strip.rank_of_thread),
            (self.strip.number, block % strips),
            (self.part, block // strips % parts),
            (self.batch, block // (strips * parts)),
        ):
            if isinstance(each, Axis) and each.extent != 1:
                body = [Let(each, index, body)]
        threads = For(THREAD, body, Binding.THREADS)
        return Function([For(block, [threads], Binding.BLOCKS)], blocks=block.extent)

    def _in_registers(self, cells: Mapping[_Term, Scalar]) -> dict[_Term, Declare]:
        return {
            term: Declare(Variable(self.names.fresh("own"), term.dtype, ()), cell)
            for term, cell in cells.items()
        }

    def _rows_in_registers(self) -> tuple[Body, Body, Places]:
        """What asks for the rows, what waits for them, and where they are then."""
        strip, rows = self.strip, self.strip.rows
        held = [operands_along(self.elements, row, self.column) for row in rows]
        found = (point for point in points_in(held[0], rows[0]) if len(point) > 1)
        capacity = strip.height + strip.margin
        points = Points(
            found, rows[0], capacity, self.sizes, self.names, strip.together, strip.margin > 0
        )
        first = clamp(strip.number * strip.height - strip.margin, self.row.extent - 1)
        reads = self._in_registers(
            {
                Rewriter({rows[0]: row})(load): cell
                for row in rows
                for load, cell in points.places(clamp(row - first, capacity - 1)).items()
            }
        )
        staged = {load: each.variable for load, each in reads.items()}
        loads, places = in_packs(chain(*held), self.sizes, self.names, staged)
        asked = points.fetched(first, clamp(self.row.extent - first, capacity))
        taken = [*points.laid_down(), Barrier(), *reads.values(), Barrier()] if reads else []
        return [*points.declared(), *asked, *loads], taken, places

    def _sweep(self) -> Body:
        asked, taken, places = self._rows_in_registers()
        found = [*points_in(self.shared, self.column)] if self.shape.looks_ahead else []
        if len(found) > _MOST_HELD:
            found = [point for point in found if len(point) > 1]
        columns = Points(found, self.column, self.tile.columns, self.sizes, self.names)
        first, step = self.part * self.tile.columns, self.shape.parts * self.tile.columns
        totals = Totals(self.folds, self.column, first + self.strip.rank, self.names)
        each_column = self._each_column(totals, places)
        # The next tile is on its way while the threads meet this one.
        filled = self._filled(columns, self.start + step)
        each_tile = For(
            self.start,
            [*filled, *totals.before_tile(), each_column, *totals.after_tile()],
            Binding.ROLLED,
            start=first,
            step=step,
        )
        asked = [*asked, *columns.declared(), *columns.fetched(first, self._count(first))]
        return [*asked, *taken, *totals.before_tiles(), each_tile, *self._finished(totals)]

    def _each_column(self, totals: Totals, places: Places) -> For:
        cells = {x.value: x.read_back() for x in self.tile.stores(self.slot) if x.value.axes}
        # NVRTC joins reads into wide ones only if nothing comes between them.
        reads = self._in_registers(cells)
        places |= {term: each.variable for term, each in reads.items()}
        work = totals.steps(places) if self.folds else self.strip.stored(places, self.names)
        terms = {*walk(map(places.resolve, self.elements))}
        is_light = len(terms) <= _LIGHT * self.shape.rows
        return For(
            self.slot,
            self._at_column([*reads.values(), *work], self.column in terms or not self.folds),
            Binding.SERIAL if is_light else Binding.ROLLED,
            start=self.strip.rank,
            stop=self._count(self.start),
            step=self.shape.team,
        )

    def _at_column(self, body: Body, is_used: bool) -> Body:
        """The compiler would warn of an unused name."""
        return [Let(self.column, self.start + self.slot, body)] if is_used else body

    def _count(self, start: Index) -> Index:
        return clamp(self.column.extent - start, self.tile.columns)

    def _filled(self, columns: Points, following: Index) -> Body:
        """Neighbouring threads take neighbouring columns, and run their prologues."""
        if not self.shared:
            return []

        def in_own_slot(body: Body) -> Statement:
            return If((Below(THREAD, self._count(self.start)),), [Let(self.slot, THREAD, body)])

        staged, waits = columns.places(self.slot), []
        if columns.start < self.tile.bytes:  # The points lie where the tile does.
            own = {x: Variable(self.names.fresh("own"), x.dtype, ()) for x in staged}
            read = in_own_slot([Assign((*own.values(),), (*staged.values(),))])
            staged, waits = {**own}, [*map(Declare, own.values()), read, Barrier()]
        loads, places = in_packs(self.shared, self.sizes, self.names, staged)
        write = Write(tuple(map(places.resolve, self.tile.stores(self.slot))))
        needs_column = bool(loads) or self.column in walk(write.stores)
        return [
            *[Barrier()] * bool(waits),
            *columns.laid_down(),
            Barrier(),
            *waits,
            in_own_slot(self._at_column([*loads, write], needs_column)),
            *columns.fetched(following, self._count(following)),
            Barrier(),
        ]

    def _finished(self, totals: Totals) -> Body:
        if not self.folds:
            return []
        shape, strip = self.shape, self.strip
        joins, read = totals.joined(shape.team, 1 if shape.across else shape.teams)
        first = (Below(strip.rank, 1),) * (shape.team > 1)
        stores = ([*map(read, copy.stores)] for copy in strip.copies)
        return [*joins, *(strip.written(k, each, *first) for k, each in enumerate(stores))]
