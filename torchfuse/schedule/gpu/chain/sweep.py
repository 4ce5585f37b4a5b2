"""One sweep over all pairs, as a nest: which axes are its rows, and what follows it."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import replace

from torchfuse.ir.index import Axis, axis, typical
from torchfuse.ir.layout import stride_hint, volume
from torchfuse.ir.reducers import state_of
from torchfuse.ir.scalar import Load, Scalar, cost, has_checks, reduction
from torchfuse.ir.term import Rewriter, Term, find
from torchfuse.kernel.section import Section
from torchfuse.schedule.common import bytes_moved
from torchfuse.schedule.gpu.chain.block import Block, elements_of
from torchfuse.schedule.gpu.chain.shape import Shape, Work, shape_of
from torchfuse.schedule.gpu.chain.tile import operands_along
from torchfuse.schedule.gpu.teams import Machine, Nest

Axes = tuple[Axis, Axis, Axis]


def folding(section: Section, columns: Collection[Axis], machine: Machine) -> list[Section | Nest]:
    """All its folds run along `columns`. Where blocks share a row, a second stage follows."""
    kept = [each for each in section.axes if each not in columns]
    loads = [a for a in find(Load, elements_of(section)) if not a.axes.isdisjoint(columns)]
    # The rows are the most points that share an operand.
    choices = ([each for each in kept if each not in load.axes] for load in loads)
    rows = max(choices, key=lambda each: typical(volume(each)), default=kept)
    reads_across = any(0 < _stride(load, columns) < _stride(load, rows) for load in loads)
    flat, axes = _flattened(section, rows, columns)
    shape = _shape(flat, axes, reads_across, machine)
    part, moved = Axis("part", shape.parts), bytes_moved(section, machine.sizes)
    if shape.parts == 1:
        return [Nest(Block(flat, axes, 0, shape, machine).function(), moved)]
    partials, whole = [], {}
    for fold in section.reductions:
        stores = [machine.workspace.place(field, [part, *kept]) for field in state_of(fold)]
        parts = [store.read_back() for store in stores]
        whole[fold] = reduction(fold.op.replace("dot", "sum"), parts, [part], fold.kept)
        partials += stores
    flat, axes = _flattened(replace(section, stores=tuple(partials)), rows, columns)
    total = Section((part, *kept), tuple(map(Rewriter(whole), section.stores)))
    return [Nest(Block(flat, axes, part, shape, machine).function(), moved), total]


def storing(section: Section, sides: Iterable[Collection[Axis]], machine: Machine) -> Nest | None:
    """Stores a square. Neighbouring threads take the side along which it lies."""
    first = section.stores[0]
    found = [side for side in sides if side and {*side} <= first.axes]
    found.sort(key=lambda side: _stride(first, side))
    columns = next((side for side in found if {*side}.isdisjoint(found[0])), None)
    if columns is None:
        return None
    # A thread without a row stands on another's, whose operands may be overwritten by then.
    if has_checks(section.stores) and any(store.in_place for store in section.stores):
        return None
    flat, axes = _flattened(section, found[0], columns)
    shape = _shape(flat, axes, False, machine)
    block = Block(flat, axes, axis("part", shape.parts), shape, machine)
    return Nest(block.function(), bytes_moved(section, machine.sizes))


def _stride(access: Term, axes: Iterable[Axis]) -> int:
    strides = (stride_hint(access.children[0], each) for each in axes)
    return min(filter(None, strides), default=0)


def _flattened(
    section: Section, rows: Collection[Axis], columns: Collection[Axis]
) -> tuple[Section, Axes]:
    """With one axis each for the batch, the rows and the columns."""
    batch = [each for each in section.axes if each not in (*rows, *columns)]
    axes = []
    for name, group in (("batch", batch), ("row", rows), ("column", columns)):
        section, flat = section.flattened([each for each in section.axes if each in group], name)
        axes.append(flat if isinstance(flat, Axis) else Axis(name, 1))
    return section, (axes[0], axes[1], axes[2])


def _shape(section: Section, axes: Axes, reads_across: bool, machine: Machine) -> Shape:
    _, row, column = axes
    elements = elements_of(section)
    totals = [value for fold in section.reductions for value in fold.values]
    held = operands_along(elements, row, column), operands_along(elements, column, row), totals
    words = [sum(max(1, each.dtype.itemsize // 4) for each in terms) for terms in held]
    pair = sum(cost(each) for each in find(Scalar, elements) if {row, column} <= each.axes)
    work = Work(words[0], words[1], words[2], pair + 2 * len(elements), reads_across)
    return shape_of(axes, work, machine)
