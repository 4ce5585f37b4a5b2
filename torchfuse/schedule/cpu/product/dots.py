"""Products of few rows: vectors run along the depth, and the large side is read where it lies."""

from __future__ import annotations

from itertools import product

from torchfuse.ir.index import Axis, ceil_div, fixed
from torchfuse.ir.scalar import Load
from torchfuse.kernel.section import Section
from torchfuse.schedule.cpu.estimates import estimate, lanes_of
from torchfuse.schedule.cpu.product import copies, prefetching
from torchfuse.schedule.cpu.product.blocks import Blocks
from torchfuse.schedule.cpu.product.cutting import Cut
from torchfuse.schedule.cpu.product.registers import Registers, tile_shape
from torchfuse.schedule.cpu.task import Machine, Pieces
from torchfuse.schedule.statements import Body, For, LaneReduce, Variable, Write

#: The most positions of a block: on the large side, on the small one, and along the depth.
_LARGE, _SMALL, _DEPTH = 48, 32, 8192
#: Blocks are smaller where there would be fewer than this to share between threads.
_TASKS = 32


def schedule(
    section: Section, machine: Machine, large: tuple[Axis, ...], small: tuple[Axis, ...]
) -> Pieces:
    height, width = tile_shape(section, machine, large, small, outer_product=False)
    depth = Cut(section.form.reduced, _DEPTH, lanes_of(section, machine))
    most = max(_LARGE // 2, min(_LARGE, estimate(large, machine) // _TASKS))
    blocks = Blocks(section, machine, Cut(large, most, height), Cut(small, _SMALL, width), depth)
    slow, fast, along = blocks.slow, blocks.fast, blocks.depth[-1]
    unready = [
        each
        for each in blocks.operands(fast)
        if along in each.axes and not (isinstance(each, Load) and copies.lies_along(each, along))
    ]
    before = copies.in_rows(blocks, fast, unready)
    (tile, rows), (group, columns) = slow.tiles(height, "tile"), fast.tiles(width, "group")
    # The shorter side of the tile stays in registers while the other passes by.
    cells = sorted(product(range(height), range(width)), key=lambda cell: cell[height < width])
    points = [{slow.position: rows[row], fast.position: columns[column]} for row, column in cells]
    registers = Registers(blocks, points, [*blocks.summands])
    data, turn = blocks.data(slow), prefetching.Turn(group, fixed(group.extent), blocks.lanes)
    ahead = prefetching.next_tile(blocks, data, rows[0], height, turn)
    sweep = blocks.vectors(along).loop(lambda _, count: registers.step(count), ahead=ahead)
    # The repeats in a ragged tile have cells of their own, or they would be added twice.
    sizes = fixed(tile.extent * height), fixed(group.extent * width)
    strides = (1, sizes[0]) if blocks.stored is slow else (sizes[1], 1)
    totals = blocks.totals(sizes[0] * sizes[1])
    folded: Body = []
    for fold, point, vector in registers.sums:
        row, column = cells[point]
        cell = (tile * height + row) * strides[0] + (group * width + column) * strides[1]
        total = Variable(blocks.names.fresh("total"), fold.dtype, ())
        added = Write((blocks.add_to(totals[fold], cell, fold, total),))
        folded = [*folded, LaneReduce(fold.op, total, vector), added]
    one_tile = [*registers.cleared(), *blocks.loops(blocks.depth[:-1], sweep), *folded]
    each_group = For(group, one_tile, stop=ceil_div(fast.count, width))
    body = [For(tile, [each_group], stop=ceil_div(slow.count, height))]
    return [*before, *blocks.pieces(body, totals, blocks.stored, max(strides))]
