"""Register tiles of outer products: vectors of one side, times single elements of the other."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from torchfuse.ir.index import Axis, Index, ceil_div, clamp, fixed, stride_along
from torchfuse.ir.scalar import Load, Reduction
from torchfuse.ir.term import Rewriter
from torchfuse.kernel.memory import Buffer
from torchfuse.kernel.section import Section
from torchfuse.schedule.cpu.product import copies
from torchfuse.schedule.cpu.product.blocks import Blocks, Cut, estimate, lanes_of
from torchfuse.schedule.cpu.product.registers import Registers, tile_shape
from torchfuse.schedule.cpu.task import Machine, Pieces
from torchfuse.schedule.cpu.vectors import CACHE_LINE
from torchfuse.schedule.statements import Body, For, Let, Prefetch, Statement, Vector, Write

#: The depth of a block. Its sums are added to the totals, so a longer one has less to do.
_DEPTH = 768
#: Rows of a streamed operand that are read side by side.
_STREAMS = 16
#: The most positions of a block, on the side of single elements and on that of vectors.
_SINGLES, _VECTORS, _STREAMED_VECTORS = 96, 384, 768
_TASKS = 16
#: Of the cache, for the packed block. The other side passes through the rest.
_CACHE_SHARE = 0.5
#: An operand whose rows are this close is as good as packed.
_NEAR_BYTES = 512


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
    panel, size = width * lanes, machine.target.vector_bytes // lanes
    length = _STREAMS if streams else _DEPTH
    room = int(machine.target.cache_bytes * _CACHE_SHARE)
    fitting = room // (min(length, estimate(depth, machine)) * size)
    across = _STREAMED_VECTORS if streams else max(panel, min(_VECTORS, fitting))
    others = estimate(section.form.parallel, machine) // min(across, estimate(vectors, machine))
    down = max(4 * height, min(_SINGLES, others // _TASKS))
    cuts = Cut(singles, down, height), Cut(vectors, across, panel), Cut(depth, length, lanes)
    return _Tiles(Blocks(section, machine, *cuts), height, width, streams).pieces()


class _Tiles:
    def __init__(self, blocks: Blocks, height: int, width: int, streams: bool) -> None:
        self.blocks = blocks
        self.width = width
        self.streams = streams
        self.tile, self.positions = blocks.slow.tiles(height, "tile")
        self.row = Axis("row", height)
        self.within = Axis("within", width * blocks.lanes)
        self.panel = Axis("panel", ceil_div(blocks.fast.size, self.within.extent))
        self.pitch = fixed(ceil_div(blocks.fast.size, blocks.lanes) * blocks.lanes)
        self.totals: Mapping[Reduction, Buffer] = blocks.totals(
            fixed(self.tile.extent * height * self.pitch)
        )
        self.ahead = self._ahead()

    def pieces(self) -> Pieces:
        blocks, slow = self.blocks, self.blocks.slow
        operands, data = blocks.operands(slow), blocks.data(slow)
        computed = [each for each in operands if not isinstance(each, Load)]
        before: Pieces = []
        each_block: Body = []
        each_tile: Body = []
        if not (self.streams or self._is_as_good_as_packed()):
            before = copies.in_panels(blocks, blocks.fast, self.panel, self.within)
        if self.streams:
            before = copies.in_rows(blocks, slow, computed)
        elif copies.lies_along(data, slow.position) and (computed or not self._is_near(data)):
            axes = [*blocks.depth, slow.position]
            each_block = copies.for_one_task(blocks, operands, axes, Rewriter({}))
        elif computed:
            position = self.tile * self.row.extent + self.row
            if not slow.is_multiple_of(fixed(self.row.extent)):
                position = clamp(position, slow.count - 1)
            axes = [self.row, *blocks.depth]
            moved = Rewriter({slow.position: position})
            each_tile = copies.for_one_task(blocks, computed, axes, moved)
        tiles = ceil_div(slow.count, self.row.extent)
        body = [*each_block, For(self.tile, [*each_tile, *self._each_panel()], stop=tiles)]
        return [*before, *blocks.pieces(body, self.totals, blocks.fast, self.pitch)]

    def _is_near(self, load: Load | None) -> bool:
        step = stride_along(load.offset, self.blocks.depth[-1]) if load else None
        return bool(load and isinstance(step, int) and step * load.dtype.itemsize <= _NEAR_BYTES)

    def _is_as_good_as_packed(self) -> bool:
        fast = self.blocks.fast
        return all(
            isinstance(each, Load)
            and copies.lies_along(each, fast.position)
            and self._is_near(each)
            for each in self.blocks.operands(fast)
        )

    def _ahead(self) -> list[Load]:
        """The next tile's rows, which come from memory while this one is computed."""
        blocks, position = self.blocks, self.blocks.slow.position
        data = blocks.data(blocks.slow)
        if self.streams or not data or not copies.lies_along(data, blocks.depth[-1]):
            return []
        if not (step := stride_along(data.offset, position)):
            return []
        start = Rewriter({position: self.positions[0]})(data.offset)
        height = len(self.positions)
        return [Load(data.buffer, start + (height + k) * step, data.dtype) for k in range(height)]

    def _each_panel(self) -> Body:
        """Whole panels, and then what is left of the block, a vector at a time."""
        fast, lanes, length = self.blocks.fast, self.blocks.lanes, fixed(self.within.extent)
        whole, body = fast.count // length, []
        if whole != 0:
            body.append(For(self.panel, self._tile(0, self.width, None), stop=whole))
        if not fast.is_multiple_of(length):
            at, rest = Axis("at", length), fast.count % length
            count = None if fast.is_multiple_of(lanes) else rest - at
            last = For(at, self._tile(at, 1, count), stop=rest, step=lanes)
            return [*body, Let(self.panel, whole, [last])]
        return body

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
        registers = Registers(blocks, points)
        stores = [
            blocks.add_to(
                self.totals[fold],
                (self.tile * self.row.extent + point[self.row]) * self.pitch
                + point[blocks.fast.position],
                fold,
                total,
            )
            for fold, point, total in registers.totals()
        ]
        steps = self._along_depth(registers.step())
        written = [Write((store,)) for store in stores]
        return [Vector(lane, start, [*registers.cleared(), *steps, *written], count)]

    def _along_depth(self, step: Sequence[Statement]) -> Body:
        blocks, along = self.blocks, self.blocks.depth[-1]
        if not self.ahead:
            return blocks.loops(blocks.depth, step)
        run, trips = CACHE_LINE // self.ahead[0].dtype.itemsize, blocks.trips(along)
        line = Axis("line", along.extent)
        hints = [Prefetch(Rewriter({along: line})(each)) for each in self.ahead]
        stop = line + (run if trips % run == 0 else clamp(trips - line, run))
        lines = For(line, [*hints, For(along, step, start=line, stop=stop)], stop=trips, step=run)
        return blocks.loops(blocks.depth[:-1], [lines])
