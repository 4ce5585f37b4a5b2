"""Asks for memory a few lines before each tile of a product, so that no transpose waits for it."""

from __future__ import annotations

from collections.abc import Sequence

from torchfuse.ir.index import Axis, ceil_div, clamp, stride_along
from torchfuse.ir.scalar import Load
from torchfuse.ir.term import Rewriter, find
from torchfuse.kernel.memory import Access
from torchfuse.schedule.cpu.chain.block import Block
from torchfuse.schedule.cpu.chain.runs import Run
from torchfuse.schedule.cpu.estimates import estimate
from torchfuse.schedule.cpu.vectors import CACHE_LINE
from torchfuse.schedule.statements import Body, For, Prefetch

_PAGE = 4096


def next_rows(block: Block, accesses: Sequence[Access]) -> list[tuple[Load, Axis]]:
    """What the next block transposes, each with the axis that it lies along."""
    found = []
    for each in accesses:
        axes, pitch = block.inner(each), stride_along(each.offset, block.row)
        if pitch not in (None, 0, 1) and len(axes) == 1 and stride_along(each.offset, *axes) == 1:
            start = Rewriter({block.row: block.start + block.shape.rows + block.row})
            found.append((Load(each.buffer, start(each.offset), each.buffer.dtype), *axes))
    return [(load, axis) for load, axis in found if not _is_indirect(load)]


def before_tile(
    block: Block, ahead: Sequence[tuple[Load, Axis]], deep: Run, along: Axis, height: int
) -> Body:
    """This tile's share of the lines that hold the next block's rows."""
    panels = block.panel.extent
    turn, turns = along // height * panels + block.panel, ceil_div(along.extent, height) * panels
    if not deep.may_be_empty:
        turn, turns = deep.number * turns + turn, deep.number.extent * turns
    body = []
    for load, axis in ahead:
        step = CACHE_LINE // load.dtype.itemsize
        per_row = ceil_div(axis.extent, step)
        line = Axis("line", block.shape.rows * per_row)
        place = Rewriter({block.row: line // per_row, axis: line % per_row * step})
        start, stop = ((turn + k) * ceil_div(line.extent, turns) for k in (0, 1))
        body.append(For(line, [Prefetch(place(load))], start=start, stop=clamp(stop, line.extent)))
    return body


def along_depth(
    block: Block, step: Body, shared: Load | None, deep: Run, along: Axis, height: int
) -> Body:
    """A tile's steps. If the shared operand is too large for the cache, they ask for more of it."""
    if not (shared and _is_streamed(block, shared, along)):
        return deep.points(step)
    count = CACHE_LINE // shared.dtype.itemsize
    if stride_along(shared.offset, deep.axis) != 1:
        return deep.points([Prefetch(Rewriter({along: along + count})(shared)), *step])
    line, end = Axis("line", deep.axis.extent), deep.first + deep.count
    later = ({along: along + height + k, deep.axis: line} for k in range(height))
    length = count if deep.count % count == 0 else clamp(end - line, count)
    steps = For(deep.axis, step, start=line, stop=line + length)
    one_line: Body = [*(Prefetch(Rewriter(each)(shared)) for each in later), steps]
    return [For(line, one_line, start=deep.first, stop=end, step=count)]


def _is_streamed(block: Block, shared: Load, along: Axis) -> bool:
    """Rows that lie whole pages apart share their sets of the cache, and more would not fit."""
    itemsize, pitch = shared.dtype.itemsize, stride_along(shared.offset, along)
    size = estimate(block.inner(shared), block.machine) * itemsize
    collides = pitch is None or pitch * itemsize % _PAGE == 0
    return size > 4 * block.machine.target.cache_bytes and not (collides or _is_indirect(shared))


def _is_indirect(load: Load) -> bool:
    return bool(find(Load, [load.offset]))
