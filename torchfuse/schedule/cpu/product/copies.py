"""Copies of a product's operands, with their prologues done, laid out as its inner loop reads."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torchfuse.ir.index import Axis, Index, ceil_div, clamp, evaluate, fixed, stride_along
from torchfuse.ir.layout import flatten, volume
from torchfuse.ir.scalar import Load, Scalar, total_cost
from torchfuse.ir.term import Rewriter, axes_of, find
from torchfuse.kernel.memory import Role, Store, Transpose
from torchfuse.schedule.cpu.product.blocks import Blocks
from torchfuse.schedule.cpu.product.cutting import Block
from torchfuse.schedule.cpu.task import Nest, Pieces, as_tasks
from torchfuse.schedule.statements import Below, Body, For, Function, If, Write


def lies_along(load: Load | None, along: Axis) -> bool:
    return load is not None and stride_along(load.offset, along) == 1


def in_panels(blocks: Blocks, side: Block, panel: Axis, within: Axis) -> Pieces:
    """Packs a whole side, so that a panel's positions are neighbours at each step of the depth."""
    width, depth = fixed(within.extent), blocks.depth
    placed = Rewriter({side.position: side.held(panel * width + within, width)})
    is_across = lies_along(blocks.data(side), side.position)

    def if_in_block(operands: Sequence[Scalar], places: Sequence[Load]) -> Body:
        return [If((Below(panel * width, side.count),), one_panel(operands, places))]

    def one_panel(operands: Sequence[Scalar], places: Sequence[Load]) -> Body:
        if is_across:
            pairs = zip(places, operands, strict=True)
            write = [Write(tuple(Store(to.buffer, to.offset, placed(x)) for to, x in pairs))]
            return blocks.loops(depth, blocks.vectors(within).loop(lambda *_: write))
        # Computed along the depth, as the data lies, and then transposed.
        pitch = fixed(ceil_div(depth[-1].extent, blocks.lanes) * blocks.lanes)
        rows = [
            Store(blocks.array("rows", x, width * pitch), within * pitch + depth[-1], placed(x))
            for x in operands
        ]
        corner, length = Rewriter({within: 0, depth[-1]: 0}), blocks.trips(depth[-1])
        shape = width, pitch, pitch
        turns = [
            Transpose(to.buffer, row.buffer, True, shape, corner(to.offset), width, width, length)
            for to, row in zip(places, rows, strict=True)
        ]
        computed = For(within, blocks.write_all(depth[-1:], rows))
        return blocks.loops(depth[:-1], [computed, *turns])

    cell = (panel * blocks.deep.room + flatten(depth)) * width + within
    size = ceil_div(side.room, width) * width * blocks.deep.room
    return _shared(blocks, side, blocks.operands(side), (cell, size), if_in_block, [panel])


def in_rows(blocks: Blocks, side: Block, operands: Sequence[Scalar]) -> Pieces:
    """Copies those operands of a side, so that each position's depth is contiguous."""

    def copy(operands: Sequence[Scalar], places: Sequence[Load]) -> Body:
        stores = [Store(to.buffer, to.offset, x) for to, x in zip(places, operands, strict=True)]
        return [For(side.position, blocks.write_all(blocks.depth, stores), stop=side.count)]

    cell = side.position * blocks.deep.room + flatten(blocks.depth)
    size = side.room * blocks.deep.room
    return _shared(blocks, side, operands, (cell, size), copy)


def _shared(
    blocks: Blocks,
    side: Block,
    operands: Sequence[Scalar],
    layout: tuple[Index, Index],
    copy: Callable[[Sequence[Scalar], Sequence[Load]], Body],
    tasks: Sequence[Axis] = (),
) -> Pieces:
    """Copies each block of `operands` to a workspace, in a stage before all the kernel's others.

    `layout` is the cell of an element in its block, and the size of a block. A block is copied
    by one task for each point of `tasks`.
    """
    if not operands:
        return []
    machine, (cell, size) = blocks.machine, layout
    used = axes_of(*operands, side.count, blocks.deep.count)
    outer = [each for each in (*blocks.outer, blocks.run) if each in used]
    key = (*operands, cell, size, side.count, blocks.deep.count, *outer)
    if key not in machine.copies:
        points = volume(outer) * size
        rooms = [machine.workspace.reserve(x.dtype, points) for x in operands]
        places = [Load(to, start + flatten(outer) * size + cell, to.dtype) for to, start in rooms]
        work = points * (total_cost(operands) + 6 * len(operands)) // blocks.lanes
        moved = 2 * sum(x.dtype.itemsize for x in operands) * evaluate(points, machine.sizes.values)
        function = Function(as_tasks([*outer, *tasks], copy(operands, places)), blocks.lane)
        machine.copies[key] = places, Nest(function, points, work, moved)
    places, nest = machine.copies[key]
    blocks.read_from(dict(zip(operands, places, strict=True)))
    if not any(each.buffer.role is Role.WORKSPACE for each in find(Load, operands)):
        return []
    del machine.copies[key]  # It reads an earlier stage's result, so it cannot run first.
    return [nest]


def along_tile(blocks: Blocks, operands: Sequence[Scalar], tile: Axis, row: Axis) -> Body:
    """Computes one tile's rows of `operands`, in vectors along the depth, just before their use."""
    axes, side = [row, *blocks.depth], blocks.slow
    pitch = ceil_div(axes[-1].extent, blocks.lanes) * blocks.lanes
    cell, size = flatten(axes[:-1]) * pitch + axes[-1], fixed(volume(axes[:-1]) * pitch)
    placed = Rewriter({side.position: side.held(tile * row.extent + row, fixed(row.extent))})
    stores = _in_arrays(blocks, operands, placed, (cell, cell), size)
    return blocks.write_all(axes, stores) if stores else []


def across_tiles(blocks: Blocks, operands: Sequence[Scalar], tile: Axis, row: Axis) -> Body:
    """Copies a block whose rows lie across the depth, so that each tile is one run of memory.

    A vector may be longer than a tile's rows. The next step overwrites what it stores past them.
    """
    side, height = blocks.slow, fixed(row.extent)
    pitch = fixed(volume(blocks.depth)) * height + blocks.lanes
    cell, size = tile * pitch + flatten([*blocks.depth, row]), fixed(tile.extent) * pitch
    placed = Rewriter({side.position: tile * height + row})
    # A ragged tile reads its last row again, as a spare row could hold a zero divisor.
    held = cell - row + side.position - tile * height
    write = [Write(tuple(_in_arrays(blocks, operands, placed, (cell, held), size)))]
    rows = height if side.is_multiple_of(height) else clamp(side.count - tile * height, height)
    copy = blocks.vectors(row, rows).loop(lambda *_: write)
    return blocks.loops(blocks.depth, [For(tile, copy, stop=ceil_div(side.count, height))])


def _in_arrays(
    blocks: Blocks,
    operands: Sequence[Scalar],
    placed: Rewriter,
    cells: tuple[Index, Index],
    size: int,
) -> list[Store]:
    """`cells` are where an element is written, and where the tile then reads it."""
    arrays = {x: blocks.array("operand", x, size) for x in operands}
    blocks.read_from({x: Load(array, cells[1], x.dtype) for x, array in arrays.items()})
    return [Store(array, cells[0], placed(x)) for x, array in arrays.items()]
