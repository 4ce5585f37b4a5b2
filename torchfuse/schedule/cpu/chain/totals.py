"""Where the folds down a chain's rows are summed. Each task takes a part of the rows in order."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence

from torchfuse.ir.index import Axis, ceil_div, product, round_up
from torchfuse.ir.layout import contiguous_strides, offset_at, stride_hint, volume
from torchfuse.ir.reducers import for_partials, identity_of
from torchfuse.ir.scalar import Load, Reduction, Scalar, reduction
from torchfuse.ir.term import Rewriter
from torchfuse.kernel.chains import in_parts
from torchfuse.kernel.memory import Store
from torchfuse.kernel.section import Section, unflattened
from torchfuse.schedule.cpu.chain.block import Block, storing
from torchfuse.schedule.cpu.chain.down import Sides
from torchfuse.schedule.cpu.estimates import estimate
from torchfuse.schedule.cpu.vectors import VectorLoop
from torchfuse.schedule.statements import Body, For, Let, Statement, Write

#: A batch this large gives enough tasks. A smaller one has its rows cut into parts, until there
#: are twice as many tasks or their sums take this much memory.
_ENOUGH_TASKS, _MOST_BYTES = 8, 48 << 20


class Totals:
    def __init__(
        self, block: Block, folds: Mapping[Reduction, Sides | None], stores: Sequence[Store]
    ) -> None:
        """`stores` are those that have no rows."""
        self._block = block
        self._folds = folds
        self._stores = stores
        #: A task goes through a batch axis that every fold reduces, as it does through the blocks.
        summed = [a for a in block.form.batch if folds and all(a in f.over for f in folds)]
        self._turns = [*summed, block.number]
        self._batch = [each for each in block.form.batch if each not in summed]
        self._part = Axis("part", self._count_parts() if folds else 1)
        self._ends_in_task = self._part.extent == 1 and all(
            each.axes.issuperset(self._batch) for each in (*folds, *stores)
        )
        self.places = {fold: self._place_for(fold) for fold in folds}

    def tasks(self, one_block: Body) -> tuple[list[Axis], Body]:
        """The axes that tell tasks apart, and what a task does."""
        if not self._folds:
            return [*self._batch, *self._turns], one_block
        # The parts take blocks in turn, since under a causal mask the later ones cost more.
        turn, parts = Axis("turn", volume(self._turns)), self._part.extent
        for each, index in unflattened(turn, self._turns).items():
            one_block = [Let(each, index, one_block)]
        own = Axis("own_turn", ceil_div(turn.extent, parts))
        taken = [Let(turn, own * parts + self._part, one_block)]
        cleared = (storing(total, *identity_of(fold)) for fold, total in self.places.items())
        finished = map(Rewriter(self.places), self._stores if self._ends_in_task else ())
        return [*self._batch, self._part], [
            *self._write_all(cleared),
            For(own, taken, stop=ceil_div(turn.extent - self._part, parts)),
            *self._write_all(finished),
        ]

    def last_stages(self, section: Section) -> Iterator[list[Section]]:
        """They add up the parts in order, and make the stores."""
        if self._folds and self._ends_in_task:
            return iter(())
        finished: dict[Scalar, Scalar] = {}
        for fold, total in self.places.items():
            over, op = total.axes - {*fold.kept}, for_partials(fold.op)
            finished[fold] = reduction(op, [total], over, fold.kept) if over else total
        rest = Section((self._part, *section.axes), tuple(map(Rewriter(finished), self._stores)))
        return in_parts(rest, self._block.machine.workspace)

    def _count_parts(self) -> int:
        """It depends on the sizes alone, and so do the bits."""
        block, machine = self._block, self._block.machine
        batch = max(estimate(self._batch, machine), 1)
        sums = sum(estimate(block.inner(f), machine) * f.dtype.itemsize for f in self._folds)
        fitting = max(2, _MOST_BYTES // max(batch * sums, 1))
        turns = -(-estimate([*self._turns[:-1], block.row], machine) // block.shape.rows)
        most = min(2 * _ENOUGH_TASKS // batch, fitting, turns) if batch < _ENOUGH_TASKS else 1
        return 1 << most.bit_length() - 1

    def _place_for(self, fold: Reduction) -> Load:
        block, sides = self._block, self._folds[fold]
        inner = sorted(block.inner(fold), key=lambda each: bool(sides and each is sides.vector))
        if self._ends_in_task:
            extents = [each.extent for each in inner]
            if sides:  # A store to a tile is a whole vector, which must not reach the next row.
                extents[-1] = round_up(extents[-1], block.shape.lanes)
            buffer, start = block.memory("totals", fold.dtype, product(extents))
            return Load(buffer, start + offset_at(inner, contiguous_strides(extents)), fold.dtype)
        part = [self._part] * (self._part.extent != 1)
        return block.machine.workspace.place(fold, [*part, *self._batch, *inner]).read_back()

    def _write_all(self, stores: Iterable[Store]) -> list[Statement]:
        body: list[Statement] = []
        for store in stores:
            axes = sorted(self._block.inner(store), key=lambda a: -stride_hint(store.offset, a))
            body += _at_each_point(axes, [Write((store,))], self._block.shape.lanes)
        return body


def _at_each_point(axes: Sequence[Axis], body: Body, lanes: int) -> Body:
    if len(axes) > 1:
        return [For(axes[0], _at_each_point(axes[1:], body, lanes))]
    return VectorLoop(axes[0], axes[0].extent, lanes).each(body) if axes else body
