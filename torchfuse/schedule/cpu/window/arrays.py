"""The arrays that hold what a task's windows cover, with each operand computed only once."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from itertools import pairwise

import torch

from torchfuse.ir.index import (
    Axis,
    Clamp,
    Index,
    Mirror,
    at_most,
    clamp,
    fixed,
    round_up,
    stride_along,
)
from torchfuse.ir.layout import contiguous_strides, offset_at, stride_hint, volume
from torchfuse.ir.scalar import Apply, Const, Load, NonNegative, Reduction, Scalar, const
from torchfuse.ir.term import Rewriter, Term, find, walk
from torchfuse.kernel.memory import Store
from torchfuse.kernel.patches import Tie, patch_of, ties_in
from torchfuse.kernel.sweeps import frontier
from torchfuse.schedule.cpu.task import Task
from torchfuse.schedule.cpu.vectors import VectorLoop
from torchfuse.schedule.statements import Body, For, Lines, Statement, Turn, Write

#: An operand that lies across the vectors is transposed from this length on, and else gathered.
_WORTH_TURNING = 8
#: With no more taps than this, a window is bound by memory.
FEW_TAPS = 16


def arrays_for(task: Task) -> list[Array]:
    """For the largest parts of the folds' elements that have fewer values than the task has points.

    Plain loads in order are left where they lie.
    """
    section = task.section
    inner, taps = (*task.middle, section.axes[-1]), section.form.reduced
    ties = [each for each in ties_in(section) if each.result in inner]
    elements = [each for fold in section.reductions for each in fold.values]

    def ties_of(term: Term) -> list[Tie]:
        return [each for each in ties if each.holds_in(term)]

    def is_operand(term: Term) -> bool:
        if term in elements and isinstance(term, Apply) and term.op == "mul":
            return False  # It is part of a multiply-add.
        if term.axes.isdisjoint(taps) or find(Reduction, [term]):
            return False
        own = ties_of(term)
        if any({each.result, each.tap} <= term.axes and each not in own for each in ties):
            return sum(each in inner for each in term.axes) <= 2 < len(inner)
        return bool(own) or not term.axes.issuperset(inner)

    def is_ready(term: Scalar) -> bool:
        match term:
            case Apply("where", (inside, Load() as load, Const())) if not task.varies(inside):
                # Windows that step over elements share too few of them to repay a copy.
                is_sparse = all(each.stride > 1 for each in ties)
                return is_sparse and at_most(volume(taps), FEW_TAPS) and is_ready(load)
            case Load(_, offset, dtype):
                return stride_along(offset, inner[-1]) in (0, 1) and dtype.itemsize >= 4
        return False

    operands = (each for each in frontier(elements, is_operand) if not is_ready(each))
    return [Array(task, each, inner, ties_of(each)) for each in operands]


class Array:
    """Holds the patch of one operand for a task."""

    def __init__(
        self, task: Task, operand: Scalar, inner: Sequence[Axis], ties: Collection[Tie]
    ) -> None:
        self.operand = operand
        self._task = task
        self._value, places, self._trips = patch_of(operand, inner, ties, task.section.trips)
        self._axes = [*places]
        self._filled = array = self._array(self._axes)
        self.place = Store(array.buffer, Rewriter(places)(array.offset), operand)
        self.bytes = array.buffer.extent * array.buffer.dtype.itemsize

    def _array(self, axes: Sequence[Axis]) -> Store:
        """A row's last vector spills into the next row, which is written after it."""
        lanes, extents = self._task.vectors.lanes, [each.extent for each in axes]
        if axes[-1] is self._task.vectors.along:
            extents[-1] = round_up(extents[-1], lanes)
        strides = contiguous_strides(extents)
        spare = lanes * max(1, fixed(axes[-1].extent) // fixed(self._task.vectors.pitch) + 1)
        size = strides[0] * extents[0] + spare
        return self._task.hold(self._value, "patch", size, offset_at(axes, strides))

    def filling(self) -> Body:
        axes, array = self._axes, self._filled
        loads = find(Load, [self._value])
        data = max(loads, key=lambda each: len(each.axes), default=None)
        lying = [each for each in axes if data and stride_hint(data.offset, each) == 1]
        if not lying or axes[-1] in lying or fixed(lying[-1].extent) < _WORTH_TURNING:
            return self._fill(axes, array)
        across, along = lying[-1], axes[-1]
        others = [each for each in axes if each not in (across, along)]
        plane = self._array([along, across])
        corner = Rewriter({across: 0, along: 0})
        target, source = (
            Lines(corner(each.read_back()), stride_along(each.offset, line) or 0)
            for each, line in ((array, across), (plane, along))
        )
        turn = Turn(target, source, self._trips[along], self._trips[across])
        return self._loops(others, [*self._fill([along, across], plane), turn])

    def _loops(self, axes: Sequence[Axis], body: Body) -> Body:
        for each in reversed(axes):
            body = [For(each, body, stop=self._trips[each])]
        return body

    def _fill(self, axes: Sequence[Axis], store: Store) -> Body:
        along, row = axes[-1], list[Statement]()
        for piece, count, write in _pieces(store, along, self._trips[along]):
            vectors = VectorLoop(piece, count, self._task.vectors.lanes)
            row += vectors.each([Write((write,))])
        return self._loops(axes[:-1], row)


def _pieces(store: Store, along: Axis, trips: Index) -> Iterator[tuple[Axis, Index, Store]]:
    """A row as the padding before its data, the data, and the padding after them."""
    held = [
        each for each in walk([store]) if isinstance(each, (Clamp, Mirror)) and along in each.axes
    ]
    if len(held) != 1 or stride_along(held[0].index, along) != 1:
        yield along, trips, store
        return
    [edge], room = held, along.extent
    starts, ends = NonNegative(edge.index), NonNegative(edge.last - edge.index)
    yes, no = const(True, torch.bool), const(False, torch.bool)
    is_clamp = isinstance(edge, Clamp)
    knowns = (
        {starts: no, ends: yes, edge: 0 if is_clamp else -edge.index},
        {starts: yes, ends: yes, edge: edge.index},
        {starts: yes, ends: no, edge: edge.last if is_clamp else 2 * edge.last - edge.index},
    )
    first = along - edge.index
    marks = 0, clamp(first, room), clamp(first + edge.last + 1, room), trips
    for (start, end), known in zip(pairwise(marks), knowns, strict=True):
        if (count := clamp(end - start, room)) != 0:
            piece = Axis(f"{along}_piece", room)
            yield piece, count, Rewriter({along: start + piece})(Rewriter(known)(store))
