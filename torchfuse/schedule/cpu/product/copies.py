"""Copies of a product's operands, with their prologues done, laid out as its inner loop reads."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torchfuse.ir.index import Axis, Index, ceil_div, evaluate, fixed, round_up, stride_along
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
    width, room = fixed(within.extent), blocks.deep.room

    def if_in_block(operands: Sequence[Scalar], places: Sequence[Load]) -> Body:
        loops, copy = _one_panel(blocks, side, (panel, within), operands, places)
        return [If((Below(panel * width, side.count),), blocks.loops(loops, copy))]

    cell = (panel * room + flatten(blocks.depth)) * width + within
    size = round_up(side.room, width) * room
    return _shared(blocks, side, blocks.operands(side), (cell, size), if_in_block, [panel])


def in_own_panels(blocks: Blocks, side: Block, panel: Axis, within: Axis) -> Body:
    """Packs one block as `in_panels` does, but in the task that uses it, so it stays in cache."""
    width, operands = fixed(within.extent), blocks.operands(side)
    # The spare step keeps the panels' rows in different sets of the cache.
    pitch = (blocks.deep.size + 1) * width
    cell, size = panel * pitch + flatten(blocks.depth) * width + within, fixed(panel.extent) * pitch
    places = [Load(blocks.array("panels", x, size), cell, x.dtype) for x in operands]
    loops, copy = _one_panel(blocks, side, (panel, within), operands, places)
    blocks.read_from(dict(zip(operands, places, strict=True)))
    return blocks.loops(loops, [For(panel, copy, stop=ceil_div(side.count, width))])


def _one_panel(
    blocks: Blocks,
    side: Block,
    axes: tuple[Axis, Axis],
    operands: Sequence[Scalar],
    places: Sequence[Load],
) -> tuple[Sequence[Axis], Body]:
    """The axes of the depth to loop over, and what packs a panel at one point of those."""
    (panel, within), (depth, joined) = axes, blocks.joined_depth([*operands, *places])
    operands, places = [*map(joined, operands)], [*map(joined, places)]
    width = fixed(within.extent)
    placed = Rewriter({side.position: side.held(panel * width + within, width)})
    if lies_along(blocks.data(side), side.position):

        def copy(move: Rewriter) -> Body:
            pairs = zip(places, operands, strict=True)
            write = [Write(tuple(Store(to.buffer, to.offset, move(x)) for to, x in pairs))]
            return blocks.vectors(within).each(write)

        if side.is_multiple_of(width):
            return depth, copy(placed)
        # Only the last panel needs its positions held within the block, which is slow.
        end, whole = (panel + 1) * width, Rewriter({side.position: panel * width + within})
        return depth, [
            If((Below(end, side.count + 1),), copy(whole)),
            If((Below(side.count, end),), copy(placed)),
        ]
    # Computed along the depth, as the data lies, and then transposed.
    lying = (each for each in depth if lies_along(joined(blocks.data(side)), each))
    along = next((each for each in lying if fixed(each.extent) >= blocks.lanes), depth[-1])
    corner, length = Rewriter({within: 0, along: 0}), blocks.trips(along)
    pitch = fixed(round_up(along.extent, blocks.lanes))
    rows = [
        Store(blocks.array("rows", x, width * pitch), within * pitch + along, placed(x))
        for x in operands
    ]
    shape, step = (width, pitch, pitch), width * volume(depth[depth.index(along) + 1 :])
    turns = [
        Transpose(to.buffer, row.buffer, True, shape, corner(to.offset), step, width, length)
        for to, row in zip(places, rows, strict=True)
    ]
    others = [each for each in depth if each is not along]
    return others, [For(within, blocks.write_all([along], rows)), *turns]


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
    pitch = round_up(axes[-1].extent, blocks.lanes)
    cell, size = flatten(axes[:-1]) * pitch + axes[-1], fixed(volume(axes[:-1]) * pitch)
    placed = Rewriter({side.position: side.held(tile * row.extent + row, fixed(row.extent))})
    stores = _in_arrays(blocks, operands, placed, cell, size)
    return blocks.write_all(axes, stores) if stores else []


def across_block(blocks: Blocks, operands: Sequence[Scalar]) -> Body:
    """Copies a block that lies across the depth, so that its steps are close together."""
    side = blocks.slow
    pitch = round_up(side.size, blocks.lanes)
    cell, size = flatten(blocks.depth) * pitch + side.position, fixed(blocks.deep.size * pitch)
    stores = _in_arrays(blocks, operands, Rewriter({}), cell, size)
    return blocks.write_all([*blocks.depth, side.position], stores)


def _in_arrays(
    blocks: Blocks, operands: Sequence[Scalar], placed: Rewriter, cell: Index, size: int
) -> list[Store]:
    arrays = {x: blocks.array("operand", x, size) for x in operands}
    blocks.read_from({x: Load(array, cell, x.dtype) for x, array in arrays.items()})
    return [Store(array, cell, placed(x)) for x, array in arrays.items()]
