"""The sums that a tile keeps in vector registers, and how many of them there is room for."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import product, zip_longest
from typing import NamedTuple

from torchfuse.ir.chain import operand_loads
from torchfuse.ir.index import Axis, Index
from torchfuse.ir.reducers import combined, identity_of
from torchfuse.ir.scalar import Load, Reduction, apply, cost, total_cost
from torchfuse.ir.term import Rewriter, walk
from torchfuse.kernel.products import operands_of, summands_of
from torchfuse.kernel.section import Section
from torchfuse.schedule.cpu.estimates import estimate, lanes_of
from torchfuse.schedule.cpu.product.blocks import Blocks
from torchfuse.schedule.cpu.task import Machine
from torchfuse.schedule.statements import Assign, Below, Body, Declare, Variable

#: Multiply-adds that must be independent to keep two units of four cycles' latency busy.
_IN_FLIGHT = 8
#: Instructions in the loop of a tile, which bounds its compile time.
_MOST_INSTRUCTIONS = 160
#: Each row of a tile needs a pointer, unless its stride is fixed.
_MOST_ROWS = 8
#: Vectors side by side. More would only read further ahead in each row of a streamed operand.
_MOST_VECTORS = 4


class Sum(NamedTuple):
    fold: Reduction
    #: The number of its point in the tile.
    point: int
    vector: Variable


class Registers:
    """A sum for each fold, at each point of a tile."""

    def __init__(
        self, blocks: Blocks, points: Sequence[Mapping[Axis, Index]], folds: Sequence[Reduction]
    ) -> None:
        self._blocks = blocks
        self.sums = [
            Sum(fold, k, Variable(blocks.names.fresh("sum"), fold.dtype, (blocks.lane,)))
            for k in range(len(points))
            for fold in folds
        ]
        self._moves = [*map(Rewriter, points)]

    def cleared(self) -> Body:
        return [Declare(total, *identity_of(fold)) for fold, _, total in self.sums]

    def step(self, count: Index | None = None) -> Body:
        """One step along the depth, in only the first `count` lanes if that is given."""

        def added(fold: Reduction, point: int, total: Variable) -> Iterator[Assign]:
            for summand in map(self._moves[point], self._blocks.summands[fold]):
                value = combined(fold, total, summand)
                if count is not None:
                    value = apply("where", Below(self._blocks.lane, count), value, total)
                yield Assign((total,), (value,))

        # Every sum takes its first summand before any takes its second, so few operands are live.
        rounds = zip_longest(*(added(*each) for each in self.sums))
        return [each for assignments in rounds for each in assignments if each]


def share_operands(folds: Sequence[Reduction]) -> bool:
    """If not, as in `a @ b + c @ d`, one tile for all would need a load for each multiply-add."""
    loads = [load for fold in folds for load in operand_loads(fold)]
    return len({*loads}) < len(loads)


def tile_shape(
    section: Section,
    machine: Machine,
    slow: tuple[Axis, ...],
    fast: tuple[Axis, ...],
    outer_product: bool,
) -> tuple[int, int]:
    """A tile's positions on each side. In an outer product, the fast side's are vectors."""
    folds, depth = section.reductions, section.form.reduced
    if outer_product and not share_operands(folds):
        folds = [max(folds, key=lambda fold: total_cost(fold.values))]
    firsts = [summands_of(fold)[0] for fold in folds]
    passing, held = (operands_of(firsts, *sides, depth) for sides in ((slow, fast), (fast, slow)))
    if not fast:
        passing = [arg for each in firsts for arg in each.children if arg not in held]
    joint = sum(map(cost, walk(firsts, {*passing, *held}.__contains__)))
    # In an outer product the prologues have been done, unless the fast side is streamed.
    prologue = 0 if outer_product else sum(map(cost, walk(passing, held.__contains__)))
    is_dot = all(fold.op == "dot" for fold in folds)
    spare = 1 + (not is_dot) + min(2, prologue // len(folds))
    lanes = lanes_of(section, machine) if outer_product else 1
    rows, columns = estimate(slow, machine), -(-estimate(fast, machine) // lanes)

    def registers(height: int, width: int) -> int:
        """The sums, and the operands of one side, which wait while the other's pass by."""
        by_rows = outer_product or height >= width
        waiting = width * len(held) if by_rows else height * len(passing)
        return height * width * len(folds) + waiting * (height * width > 1) + spare

    def time(shape: tuple[int, int]) -> tuple[float, int]:
        """Roughly, of a step of the depth for the whole product."""
        height, width = shape

        def one(width: int) -> float:
            math = height * (width * max(joint, 1) + prologue)
            loads = height * len(passing) + width * len(held)
            # Packed vectors come from the second-level cache, at a third of the pace.
            packed = 3 * width * len(held) * outer_product
            return max(math, loads, packed, _IN_FLIGHT) + (loads + packed) / 8

        whole, rest = divmod(columns, width)
        across = whole * one(width) + bool(rest) * one(rest if outer_product else width)
        return -(-rows // height) * across, height * width

    # Fewer rows at once leave registers for the constants and scales of their conversion.
    converts = not outer_product and not all(isinstance(each, Load) for each in passing)
    rows_at_most = min(rows, _MOST_ROWS // 2 if converts else _MOST_ROWS)
    shapes = [
        (height, width)
        for height, width in product(range(1, _MOST_ROWS + 1), range(1, _MOST_ROWS + 1))
        if height <= rows_at_most
        and width <= min(columns, _MOST_VECTORS if outer_product else columns)
        if registers(height, width) <= machine.target.vector_registers
        if height * (width * joint + prologue) <= _MOST_INSTRUCTIONS
    ]
    return min(shapes, key=time, default=(1, 1))
