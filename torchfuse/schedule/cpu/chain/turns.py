"""Transposes between memory, where a row's elements are neighbours, and a block's arrays."""

from __future__ import annotations

import math
from collections.abc import Iterable

from torchfuse.ir.dtypes import math_dtype
from torchfuse.ir.index import Axis, Index, fixed, stride_along
from torchfuse.ir.layout import stride_hint
from torchfuse.ir.scalar import Load, Reduction, Scalar
from torchfuse.ir.term import Rewriter, find
from torchfuse.kernel.memory import Store
from torchfuse.kernel.products import main_load
from torchfuse.schedule.cpu.chain.block import Block, storing
from torchfuse.schedule.cpu.chain.runs import RUN, Run, Runs
from torchfuse.schedule.cpu.vectors import VectorLoop
from torchfuse.schedule.statements import Body, For, Lines, Turn, Write

_STEP = Axis("step", RUN)


def crosses(block: Block, access: Load | Store) -> bool:
    """Whether it varies along a row, and its rows are not neighbours in memory."""
    is_across = block.row in access.axes and stride_along(access.offset, block.row) != 1
    return is_across and bool(block.inner(access))


def bring_in(block: Block, runs: Runs, term: Scalar, place: Load) -> Body:
    """Computes a term of no fold as its data lies, and leaves it in `place`."""
    data = main_load([term], [block.row])
    assert data is not None
    *slower, along = _in_memory_order(block.inner(term), data.offset)
    run, computed = runs.along(along), block.from_memory(term)
    if isinstance(computed, Load) and _is_plain(block, computed, along):
        body: Body = [_copy(block, run, place, computed, is_out=False)]
    else:
        cell = _tile(block, place)
        rows = _each_row(block, run, 0, storing(cell, computed))
        body = [*rows, _copy(block, run, place, cell, is_out=False)]
    return runs.loops(slower, run.each([For(block.panel, body)]))


def write_out(block: Block, runs: Runs, store: Store, place: Load | None, first: Index) -> Body:
    """Makes the store for a panel's rows from `first` on. `place` holds its value, if any does."""
    axes = block.inner(store)
    *slower, along = _in_memory_order(axes, store.offset) if axes else [Axis("none", 1)]
    run = runs.along(along)
    target = block.from_memory(store.read_back())
    if place is None:
        body = _each_row(block, run, first, block.from_memory(store))
    elif _is_plain(block, target, along):
        body = [_copy(block, run, place, target, is_out=True, first=first)]
    else:
        cell = _tile(block, place)
        rows = _each_row(block, run, first, storing(target, cell))
        body = [_copy(block, run, place, cell, is_out=True), *rows]
    return runs.loops(slower, run.each([For(block.panel, body)]))


def has_folds(term: Scalar | Store) -> bool:
    return bool(find(Reduction, [term]))


def _in_memory_order(axes: Iterable[Axis], offset: Index) -> list[Axis]:
    return sorted(axes, key=lambda each: -(stride_hint(offset, each) or math.inf))


def _is_plain(block: Block, memory: Load, along: Axis) -> bool:
    """Whether it can be transposed as it lies, with no tile between."""
    has_pitch = stride_along(memory.offset, block.within) is not None
    is_wide = memory.buffer.dtype == math_dtype(memory.dtype)
    return is_wide and has_pitch and stride_along(memory.offset, along) == 1


def _tile(block: Block, like: Scalar) -> Load:
    """A cell of a new tile that holds one run of each row."""
    tile = block.tile("turned", like.dtype, fixed(block.within.extent) * RUN)
    return Load(tile, block.within * RUN + _STEP, like.dtype)


def _copy(block: Block, run: Run, held: Load, rows: Load, is_out: bool, first: Index = 0) -> Turn:
    """Of one run, between the block's array and memory whose rows run along that axis."""
    corner = Rewriter({run.axis: run.first, _STEP: 0, block.within: first})
    lanes = Lines(corner(held), stride_along(held.offset, run.axis) or 0)
    lying = Lines(corner(rows), stride_along(rows.offset, block.within) or 0)
    height = block.within.extent - first
    return (
        Turn(lying, lanes, run.count, height) if is_out else Turn(lanes, lying, height, run.count)
    )


def _each_row(block: Block, run: Run, first: Index, store: Store) -> Body:
    write = [Write((Rewriter({run.axis: run.first + _STEP})(store),))]
    if _STEP not in write[0].stores[0].axes:
        return [For(block.within, write, start=first)]
    vectors = VectorLoop(_STEP, run.count, block.shape.lanes).each(write)
    return [For(block.within, vectors, start=first)]
