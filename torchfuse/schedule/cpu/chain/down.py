"""Folds down a chain's rows, such as dk and dv. A block adds its rows to their totals."""

from __future__ import annotations

from itertools import permutations
from typing import NamedTuple

from torchfuse.ir.index import Axis, Index, exact_quotient, round_up, typical
from torchfuse.ir.layout import flatten, volume
from torchfuse.ir.reducers import combined, identity_of
from torchfuse.ir.scalar import Load, Reduction, Scalar, apply, nonnegative
from torchfuse.ir.term import Rewriter, walk
from torchfuse.kernel.masks import Mask
from torchfuse.kernel.sweeps import frontier
from torchfuse.schedule.cpu.chain import turns
from torchfuse.schedule.cpu.chain.block import Block, storing
from torchfuse.schedule.cpu.chain.folds import adding, positions
from torchfuse.schedule.cpu.chain.runs import Runs
from torchfuse.schedule.cpu.estimates import estimate
from torchfuse.schedule.statements import (
    Body,
    Declare,
    For,
    LaneReduce,
    Statement,
    Variable,
    Vector,
    Write,
)

#: A tile is two vectors wide, since a head's width is seldom a multiple of three.
_WIDTH = 2


class Sides(NamedTuple):
    """Of a product down the rows: single elements along one axis, times vectors along another."""

    single: Axis
    vector: Axis
    singles: list[Scalar]
    vectors: list[Scalar]


def height_of(block: Block) -> int:
    return 6 if block.machine.target.vector_registers <= 16 else 12


def sides_of(block: Block, fold: Reduction, mask: Mask | None) -> Sides | None:
    """None if it is no product, or is too narrow for vectors."""
    found = []
    for single, vector in permutations(block.inner(fold), 2):
        operands = _one_sided(fold, frozenset([single, vector]))
        own = [each for each in operands if block.row in each.axes]
        rest = walk(fold.values, operands.__contains__)
        is_joint = any(block.row in e.axes for e in rest if isinstance(e, (Load, Reduction)))
        is_wide = estimate([vector], block.machine) >= block.shape.lanes
        if is_wide and not is_joint and not (mask and vector is mask.along):
            vectors = [each for each in own if vector in each.axes]
            found.append(Sides(single, vector, [e for e in own if e not in vectors], vectors))
    # What gives the vectors is transposed, unless it can be read from memory as it lies.
    return min(
        found,
        key=lambda each: (any(map(turns.has_folds, each.vectors)), typical(each.vector.extent)),
        default=None,
    )


def _one_sided(fold: Reduction, both: frozenset[Axis]) -> list[Scalar]:
    return frontier(fold.values, lambda term: not both <= term.axes)


def across_lanes(block: Block, runs: Runs, fold: Reduction, total: Load) -> Body:
    """Any fold: each column is folded across the lanes."""
    is_own = nonnegative(block.within - block.repeated)
    element = apply("where", is_own, *fold.values, *identity_of(fold))
    part = block.variable("part", fold.dtype)
    whole = Variable(block.names.fresh("column"), fold.dtype, ())
    one_column: Body = [
        Declare(part, *identity_of(fold)),
        *(adding(fold, part, each) for each in block.vectors(element)),
        LaneReduce(fold.op, whole, part),
        Write((storing(total, combined(fold, total, whole)),)),
    ]
    return block.each_panel(runs.loops(block.inner(fold), one_column))


def in_tiles(block: Block, runs: Runs, fold: Reduction, total: Load, sides: Sides) -> Body:
    """The block's rows are the depth. The vectors' operands are copied, with the rows slowest."""
    before: list[Statement] = []
    along, lanes, copies = sides.vector, block.shape.lanes, {}
    pitch = round_up(along.extent, lanes)  # A store to a tile is a whole vector.
    for operand in sides.vectors:
        slower = [each for each in block.inner(operand) if each is not sides.vector]
        rows = (*slower, block.panel, block.within)
        buffer, start = block.memory("rows", operand.dtype, volume(rows) * pitch)
        copies[operand] = Load(buffer, start + flatten(rows) * pitch + along, operand.dtype)
        held = block.places.resolve(operand) if turns.has_folds(operand) else None
        before += turns.write_out(block, runs, storing(copies[operand], operand), held, 0)
    # In one step, since a fold that the block holds may have a copied operand in it too.
    element = block.resolve((block.places | copies).resolve(*fold.values))
    height = height_of(block)

    def tile(width: int, start: Index, count: Index | None) -> Body:
        moves = [
            Rewriter({sides.single: at, along: along + k * lanes})
            for at in positions(sides.single, height)
            for k in range(width)
        ]
        sums = {block.variable("sum", fold.dtype): move for move in moves}
        step = [adding(fold, each, move(element)) for each, move in sums.items()]
        cells = {each: move(total) for each, move in sums.items()}
        stores = [storing(cell, combined(fold, cell, each)) for each, cell in cells.items()]
        body: Body = [
            *(Declare(each, *identity_of(fold)) for each in sums),
            For(block.panel, [For(block.within, step, start=block.repeated)]),
            Write(tuple(stores)),
        ]
        return [Vector(along, start, body, count)]

    at, length = Axis("at", along.extent), _WIDTH * lanes
    middle = along.extent // length * length
    across = [For(at, tile(_WIDTH, at, None), stop=middle, step=length)] * (middle != 0)
    if middle != along.extent:
        count = None if exact_quotient(along.extent, lanes) else along.extent - at
        across.append(For(at, tile(1, at, count), start=middle, step=lanes))
    others = [each for each in block.inner(fold) if each not in (sides.single, along)]
    return [*before, *runs.loops([*others, sides.single], across, step=height)]
