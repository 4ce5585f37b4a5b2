"""Asks for the large operand's next rows while a tile computes, so that memory is never idle.

Several tiles may pass over the same rows. Each takes its `turn` to ask for a share of the lines,
since a burst of requests would stall it, and a second request for a line costs as much as a load.
"""

from __future__ import annotations

from typing import NamedTuple

from torchfuse.ir.index import Index, stride_along
from torchfuse.ir.layout import volume
from torchfuse.ir.scalar import Load
from torchfuse.ir.term import Rewriter
from torchfuse.schedule.cpu.product.blocks import Blocks
from torchfuse.schedule.cpu.vectors import CACHE_LINE


class Turn(NamedTuple):
    number: Index
    of: int
    #: The steps along the depth between one round of requests and the next.
    steps: int

    def share(self, requests: int) -> list[Index]:
        count = -(-requests // self.of)
        return [self.number * count + k for k in range(count)]


def next_tile(
    blocks: Blocks, data: Load | None, first: Index, height: int, turn: Turn
) -> list[Load]:
    """The loads to prefetch from the next tile, where the operand lies along the depth."""
    position = blocks.slow.position
    stride = stride_along(data.offset, position) if data else None
    if not (data and stride and stride_along(data.offset, blocks.depth[-1]) in (1, 2)):
        return []
    line = CACHE_LINE // data.dtype.itemsize
    here = Rewriter({position: first})(data.offset)
    start = Rewriter(dict.fromkeys(blocks.depth, 0))(here)
    if data.dtype.itemsize < 4 and stride == volume(blocks.depth):
        # A line of narrow elements lasts for many steps, so go straight through the tile's memory.
        lines = turn.share(-(-turn.steps * height // line))
        offsets = [(here - start) * height + k * line for k in lines]
    else:
        offsets = [here - start + k * stride for k in turn.share(height)]
    return [Load(data.buffer, start + height * stride + each, data.dtype) for each in offsets]


def next_block(blocks: Blocks, data: Load, turn: Turn) -> list[Load]:
    """The loads to prefetch from the next block, where the operand lies across the depth."""
    side, steps, line = blocks.slow, turn.steps, CACHE_LINE // data.dtype.itemsize
    down, to_next_run = (stride_along(data.offset, each) for each in (blocks.depth[-1], blocks.run))
    if down is None or to_next_run is None:
        return []
    # After the last block of the depth comes the first of the next task.
    run, runs = blocks.run + 1, blocks.run.extent
    ahead = (run % runs - blocks.run) * to_next_run + run // runs * side.size
    start = Rewriter({side.position: 0})(data.offset) + ahead
    return [
        Load(data.buffer, start + k % steps * down + k // steps * line, data.dtype)
        for k in turn.share(steps * (side.size // line + 1))[:steps]
    ]
