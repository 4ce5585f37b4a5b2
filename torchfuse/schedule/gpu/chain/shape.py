"""How the pairs of one sweep are dealt to blocks and threads."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import product

from torchfuse.ir.index import Axis
from torchfuse.schedule.gpu.teams import BLOCK, Machine

#: The registers for all of a thread's rows, if it takes several.
_WORDS_FOR_ROWS = 72
#: Past so many for a row and a column, the next tile's would spill.
_WORDS_FOR_LOOKING_AHEAD = 176
#: Where a square is stored, each 32 neighbouring threads take their own columns.
_STORING_TEAM = 8
#: Blocks on a multiprocessor, past which more parts balance the work no better.
_MOST_BLOCKS = 16
#: The estimates are rough, so a second launch must gain this much by them.
_CLEAR_GAIN = 1.1

# Estimates, in the time that a block takes for one instruction of each thread.
_LAUNCH = 2500
_START_OF_BLOCK = 150
_TILE = 40
#: Of partial results, that the card stores and loads again in that time.
_WORDS_PASSED_ON = 256
#: The share of its time that a block waits, if no other on its multiprocessor fills the gaps.
_IDLE = 0.3
#: Shared memory gives a warp 16 bytes a lane in two cycles, if neighbours read the same.
_WIDE_READ = 8
#: For a word of a point to reach its thread, and for one step in joining a word of state.
_WORD_MOVED, _WORD_JOINED = 2, 4


@dataclass(frozen=True)
class Shape:
    #: The rows that each thread holds. One read of the tile serves them all.
    rows: int
    #: The threads that share those rows, and take the columns of a tile in turn.
    team: int
    #: The blocks that share them, and take the tiles in turn.
    parts: int
    #: Whether a team's threads are neighbours. Otherwise neighbours meet the same column.
    across: bool
    #: The columns that a block is expected to meet.
    share: int
    #: Whether a thread has registers for its part of the next tile's points.
    looks_ahead: bool

    @property
    def teams(self) -> int:
        return BLOCK // self.team


@dataclass(frozen=True)
class Work:
    #: Words of registers: for the operands of a row, those of a column, and a row's sums.
    row: int
    column: int
    totals: int
    #: The instructions for a pair.
    pair: int
    #: Whether it loads a square that lies along the columns.
    reads_across: bool


def shape_of(axes: tuple[Axis, Axis, Axis], work: Work, machine: Machine) -> Shape:
    """The quickest by estimate. Work without totals stores a square, and needs no second stage."""
    # A symbolic size lies between a quarter of its ceiling and the whole.
    batch, rows, columns = (
        machine.sizes.ceiling(each.extent, step=4) // (1 if isinstance(each.extent, int) else 2)
        for each in axes
    )
    multiprocessors = machine.target.multiprocessors

    def blocks_on_each(shape: Shape) -> int:
        strips = -(-rows // (shape.rows * shape.teams))
        return -(-batch * strips * shape.parts // multiprocessors)

    def time(shape: Shape) -> float:
        blocks = blocks_on_each(shape)
        first = (blocks + _IDLE / blocks) * _time_of_block(shape, work)
        if shape.parts == 1 or not work.totals:
            return first
        partials = batch * rows * shape.parts * work.totals
        return (first + _LAUNCH + partials / _WORDS_PASSED_ON) * _CLEAR_GAIN

    # Eight neighbouring floats of a square are one sector, along whichever side it lies.
    teams = (8, 16, 32) if work.reads_across else (1, 2, 4, 8, 16, 32)
    words = work.row + 3 * work.totals
    looks_ahead = words + work.column <= _WORDS_FOR_LOOKING_AHEAD
    shapes = (
        Shape(each, team, 2**k, work.reads_across, -(-columns // 2**k), looks_ahead)
        for k, each, team in product(range(12), (1, 2, 4), teams)
        if each == 1 or each * words <= _WORDS_FOR_ROWS
        if work.totals or team == _STORING_TEAM
    )
    return min((s for s in shapes if s.parts == 1 or blocks_on_each(s) <= _MOST_BLOCKS), key=time)


def _time_of_block(shape: Shape, work: Work) -> float:
    share, reads = max(shape.share, 32), -(-work.column // 4)
    step = max(shape.rows * work.pair + reads + 1, reads * _WIDE_READ * (1 + shape.across))
    tile = _TILE + work.column * _WORD_MOVED + shape.rows * work.totals
    joins = shape.team.bit_length() - 1 + min(shape.team - 1, 8) * (not shape.across)
    row = work.row * _WORD_MOVED + work.totals * joins * _WORD_JOINED
    tiles = -(-share // BLOCK)
    return _START_OF_BLOCK + shape.rows * row + tiles * tile + -(-share // shape.team) * step
