"""Register tiles of outer products: vectors of one side, times single elements of the other."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torchfuse.ir.index import Axis, Index, at_most, ceil_div, clamp, fixed, round_up, stride_along
from torchfuse.ir.layout import flatten, volume
from torchfuse.ir.scalar import Load, Reduction
from torchfuse.ir.term import Rewriter
from torchfuse.kernel.memory import Buffer
from torchfuse.kernel.products import elements_of, main_load, operands_of, summands_of
from torchfuse.kernel.section import Section
from torchfuse.schedule.cpu.estimates import estimate, lanes_of
from torchfuse.schedule.cpu.product import copies, prefetching
from torchfuse.schedule.cpu.product.blocks import Blocks
from torchfuse.schedule.cpu.product.cutting import Cut
from torchfuse.schedule.cpu.product.registers import Registers, share_operands, tile_shape
from torchfuse.schedule.cpu.task import Machine, Pieces
from torchfuse.schedule.cpu.vectors import CACHE_LINE
from torchfuse.schedule.statements import (
    Barrier,
    Below,
    Body,
    For,
    If,
    Let,
    Prefetch,
    Statement,
    Vector,
    Write,
)


class _Most(NamedTuple):
    """The positions of a block, and how many blocks there should be at least."""

    singles: int
    vectors: int
    depth: int
    tasks: int


#: Where the single elements lie along the depth, as a linear layer's weights do.
_ALONG = _Most(96, 384, 768, tasks=16)
#: Where they lie across it, memory is read a short piece of each row at a time, so blocks are
#: shallow. Against few vectors they are not even copied, and a block is wide and shallower still.
_ACROSS = _Most(48, 384, 128, tasks=16)
_ACROSS_FEW = _Most(384, 128, 32, tasks=4)
#: Rows that are a multiple of these bytes apart evict each other, so fewer vectors count as few.
_ALIASING_BYTES, _FEW_IF_ALIASED = 1024, 48
#: Where one block holds all the single elements. Its task packs the vectors for itself.
_OWN = _Most(384, 128, 256, tasks=12)
#: The same, where the whole result is one block. Tasks share the depth, and read each byte once.
_DEEP = _Most(384, 128, 64, tasks=1)
#: From this depth on, and from this many times the longer side.
_LEAST_DEEP, _DEEP_RATIO = 1024, 8
#: In a narrower block of that kind, the single elements would be read again too often.
_NARROWEST = 32
#: The hardware prefetches about eight rows of a streamed operand side by side.
_STREAMED = _Most(24, 1536, 8, tasks=1)
#: Of the cache, for a packed block. The other side passes through the rest.
_CACHE_SHARE = 0.5
#: An operand whose rows are this close is as good as packed.
_NEAR_BYTES = 512
#: Against so few positions on the other side, packing costs more than a ragged edge does.
_BRIEF = 32
#: Short last axes of the depth are spelled out, up to this many steps.
_UNROLLED_TAPS = 9


def schedule(
    section: Section,
    machine: Machine,
    singles: tuple[Axis, ...],
    vectors: tuple[Axis, ...],
    streams: bool,
) -> Pieces:
    """With `streams`, the side of vectors is large and used once, so it is read where it lies."""
    lanes, depth = lanes_of(section, machine), section.form.reduced
    height, width = tile_shape(section, machine, singles, vectors, outer_product=True)
    panel, count = width * lanes, estimate(vectors, machine)
    most = _STREAMED if streams else _ALONG
    if not streams and _is_deep(section, machine, singles, vectors):
        most = _DEEP
    elif not streams and is_scattered(section, singles):
        few = _FEW_IF_ALIASED if _may_alias(section, singles) else _ACROSS_FEW.vectors
        most = _ACROSS_FEW if count <= few else _ACROSS
    elif not streams and packs_in_task(section, machine, singles, vectors):
        most = _OWN
    summands = max(len(summands_of(fold)) for fold in section.reductions)
    length = max(most.depth // summands, _STREAMED.depth)
    step_bytes = summands * machine.target.vector_bytes // lanes
    room = int(machine.target.cache_bytes * _CACHE_SHARE)
    if most is _ALONG and count * length * step_bytes > room:
        length //= 2  # The other side is read again for each block, so wider ones are worth more.
    fitting = room // (min(length, estimate(depth, machine)) * step_bytes)
    widest = _share(section, machine, singles) if most is _OWN else most.vectors
    across = max(panel, min(widest, most.vectors // len(section.reductions), fitting))
    rows = estimate(section.form.parallel, machine) // min(across, count)
    down = most.singles if most in (_OWN, _DEEP) else min(most.singles, rows // most.tasks)
    down = max(_STREAMED.singles, down)
    cuts = Cut(singles, down, height), Cut(vectors, across, panel), Cut(depth, length, 16)
    return _Tiles(Blocks(section, machine, *cuts), height, width, most).pieces()


def is_scattered(section: Section, singles: tuple[Axis, ...]) -> bool:
    """Whether that side lies across the depth, with its steps far apart."""
    data = main_load(elements_of(section), singles)
    if not (data and copies.lies_along(data, singles[-1])):
        return False
    return not _is_near(data, section.form.reduced[-1])


def _may_alias(section: Section, singles: tuple[Axis, ...]) -> bool:
    data = main_load(elements_of(section), singles)
    step = data and stride_along(data.offset, section.form.reduced[-1])
    return not (data and isinstance(step, int) and step * data.dtype.itemsize % _ALIASING_BYTES)


def packs_in_task(
    section: Section, machine: Machine, singles: tuple[Axis, ...], vectors: tuple[Axis, ...]
) -> bool:
    """Whether a task can take all the single elements, so that no other needs its vectors.

    Every task then reads those again, so they must be usable as they lie.
    """
    return (
        estimate(singles, machine) <= _OWN.singles
        and min(estimate(vectors, machine), _share(section, machine, singles)) >= _NARROWEST
        and _has_no_prologue(section, singles, vectors)
        and not is_scattered(section, singles)
    )


def _is_deep(
    section: Section, machine: Machine, singles: tuple[Axis, ...], vectors: tuple[Axis, ...]
) -> bool:
    """As the gradient of a small layer's weight is, over many rows."""
    sides = singles, vectors, section.form.reduced
    height, width, depth = (estimate(each, machine) for each in sides)
    return (
        height <= _DEEP.singles
        and width <= _DEEP.vectors
        and depth >= max(_LEAST_DEEP, _DEEP_RATIO * max(height, width))
        and _has_no_prologue(section, singles, vectors)
    )


def _has_no_prologue(section: Section, side: tuple[Axis, ...], other: tuple[Axis, ...]) -> bool:
    operands = operands_of(elements_of(section), side, other, section.form.reduced)
    return all(isinstance(each, Load) for each in operands)


def _share(section: Section, machine: Machine, singles: tuple[Axis, ...]) -> int:
    """The most vector positions for such a task that still leave enough tasks."""
    return estimate(section.form.parallel, machine) // estimate(singles, machine) // _OWN.tasks


def _is_near(load: Load, depth: Axis) -> bool:
    step = stride_along(load.offset, depth)
    return step is not None and at_most(step * load.dtype.itemsize, _NEAR_BYTES)


class _Tiles:
    def __init__(self, blocks: Blocks, height: int, width: int, most: _Most) -> None:
        self.blocks = blocks
        self.width = width
        self.most = most
        self.tile, self.positions = blocks.slow.tiles(height, "tile")
        self.row = Axis("row", height)
        self.within = Axis("within", width * blocks.lanes)
        self.panel = Axis("panel", ceil_div(blocks.fast.size, self.within.extent))
        self.pitch = fixed(round_up(blocks.fast.size, blocks.lanes))
        #: Whether a tile's rows are stored at once, while the next tile computes.
        self.finishes_tiles = not blocks.accumulates and blocks.stored is blocks.fast
        tiles = 1 if self.finishes_tiles else fixed(self.tile.extent)
        self.totals: Mapping[Reduction, Buffer] = blocks.totals(tiles * height * self.pitch)
        self.is_packed = not (most is _STREAMED or self._is_as_good_as_packed())
        self.ahead: list[Load] = []
        #: Along the depth, between two rounds of prefetches.
        self.steps = CACHE_LINE * blocks.lanes // blocks.machine.target.vector_bytes

    def pieces(self) -> Pieces:
        blocks, slow = self.blocks, self.blocks.slow
        operands, data = blocks.operands(slow), blocks.data(slow)
        computed = [each for each in operands if not isinstance(each, Load)]
        before: Pieces = []
        each_block: Body = []
        each_tile: Body = []
        packing: Body = []
        packs_own = self.most in (_OWN, _DEEP)
        if packs_own and (vectors := blocks.data(blocks.fast)):
            turn = self._turn(self.tile, self.panel)
            self.ahead = prefetching.next_block(blocks, blocks.fast, vectors, turn)
        if self.is_packed and packs_own:
            packing = copies.in_own_panels(blocks, blocks.fast, self.panel, self.within)
        elif self.is_packed:
            before = copies.in_panels(blocks, blocks.fast, self.panel, self.within)
        if self.most is _STREAMED:
            before = copies.in_rows(blocks, slow, computed)
        elif data and copies.lies_along(data, slow.position):
            if computed or self.most is _ACROSS:
                each_block = copies.across_block(blocks, operands)
            turn = self._turn(self.tile, self.panel)
            self.ahead += prefetching.next_block(blocks, slow, data, turn)
        else:
            each_tile = copies.along_tile(blocks, computed, self.tile, self.row)
            self.ahead = blocks.join_depth(self.ahead)
            if blocks.depth != blocks.deep.axes:
                data = None if computed else blocks.data(slow)
            tile = self.positions[0], len(self.positions)
            self.ahead += prefetching.next_tile(blocks, data, *tile, self._turn(self.panel))
        tiles = ceil_div(slow.count, self.row.extent)
        each_tile = [*each_tile, *self._each_panel()]
        if self.finishes_tiles:
            each_tile += blocks.finish_rows(self.totals, self.pitch, self.positions[0], self.row)
        body = [*packing, *each_block, For(self.tile, each_tile, stop=tiles)]
        if self.finishes_tiles:
            return [*before, blocks.nest([Let(blocks.run, 0, body)])]
        return [*before, *blocks.pieces(body, self.totals, blocks.fast, self.pitch)]

    def _turn(self, *loops: Axis) -> prefetching.Turn:
        return prefetching.Turn(flatten(loops), fixed(volume(loops)), self.steps)

    def _is_as_good_as_packed(self) -> bool:
        fast, slow = self.blocks.fast, self.blocks.slow
        is_brief = at_most(slow.whole, _BRIEF)
        return (is_brief or fast.is_multiple_of(self.blocks.lanes)) and all(
            isinstance(each, Load)
            and copies.lies_along(each, fast.position)
            and _is_near(each, self.blocks.depth[-1])
            for each in self.blocks.operands(fast)
        )

    def _each_panel(self) -> Body:
        """Whole panels, and then what is left of the block."""
        fast, lanes, length = self.blocks.fast, self.blocks.lanes, fixed(self.within.extent)
        whole, body = fast.count // length, []
        if whole != 0:
            lines = prefetching.results(self.blocks, self.positions, self.panel * length, length)
            tile = [*map(Prefetch, lines), *self._tile(0, self.width, None)]
            body.append(For(self.panel, tile, stop=whole))
        if fast.is_multiple_of(length):
            return body
        rest, last = fast.count % length, fast.whole % length
        # Only the packed copies are padded. A scale for each column, say, is read where it lies.
        reads_unpacked = any(fast.position in each.axes for each in self.blocks.elements)
        is_padded = fast.is_multiple_of(lanes) or (self.is_packed and not reads_unpacked)
        if is_padded and isinstance(last, int) and fast.size % length in (0, last):
            tail: Body = [If((Below(0, rest),), self._tile(0, -(-last // lanes), None))]
        else:
            at = Axis("at", length)
            vector = self._tile(at, 1, None if is_padded else rest - at)
            tail = [For(at, vector, stop=rest, step=lanes)]
        return [*body, Let(self.panel, whole, tail)]

    def _tile(self, start: Index, width: int, count: Index | None) -> Body:
        blocks, length = self.blocks, self.within.extent
        lane = Axis("column", blocks.lanes if start == 0 else length)
        points = [
            {
                blocks.slow.position: position,
                self.row: row,
                blocks.fast.position: self.panel * length + lane + k * blocks.lanes,
                self.within: lane + k * blocks.lanes,
            }
            for row, position in enumerate(self.positions)
            for k in range(width)
        ]
        first = 0 if self.finishes_tiles else self.positions[0]
        cells = [(first + at[self.row]) * self.pitch + at[blocks.fast.position] for at in points]
        folds, body = [*blocks.summands], list[Statement]()
        for group in [folds] if share_operands(folds) else ([each] for each in folds):
            registers = Registers(blocks, points, group)
            steps = self._along_depth(registers.step(), [] if body else self.ahead)
            body += [*registers.cleared(), *steps]
            for fold, k, total in registers.sums:
                body.append(Write((blocks.add_to(self.totals[fold], cells[k], fold, total),)))
        return [Vector(lane, start, body, count)]

    def _along_depth(self, step: Sequence[Statement], ahead: Sequence[Load]) -> Body:
        blocks, depth, taps = self.blocks, [*self.blocks.depth], 1
        while len(depth) > 1 and (taps := taps * fixed(depth[-1].extent)) <= _UNROLLED_TAPS:
            if not isinstance(count := blocks.trips(depth[-1]), int):
                break
            tap = depth.pop()
            # Neighbours share loads, and the compiler would spill the sums to keep those.
            step = [Let(tap, k, [*step, Barrier()]) for k in range(count)]
        along = depth[-1]
        if not ahead:
            return blocks.loops(depth, step)
        if len(depth) < len(blocks.depth):
            first = Rewriter(dict.fromkeys(blocks.depth[len(depth) :], 0))
            return blocks.loops(depth, [*(Prefetch(first(each)) for each in ahead), *step])
        steps, trips = self.steps, blocks.trips(along)
        line = Axis("line", along.extent)
        hints = [Prefetch(Rewriter({along: line})(each)) for each in ahead]
        stop = line + (steps if trips % steps == 0 else clamp(trips - line, steps))
        one_line: Body = [*hints, For(along, step, start=line, stop=stop)]
        lines = For(line, one_line, stop=trips, step=steps)
        return blocks.loops(blocks.depth[:-1], [lines])
