"""Asks for the large operand's next rows while a tile computes, so that memory is never idle."""

from __future__ import annotations

from torchfuse.ir.index import Index, stride_along
from torchfuse.ir.layout import volume
from torchfuse.ir.scalar import Load
from torchfuse.ir.term import Rewriter
from torchfuse.schedule.cpu.product.blocks import Blocks
from torchfuse.schedule.cpu.vectors import CACHE_LINE


def next_tile(blocks: Blocks, data: Load, first: Index, height: int, steps: int) -> list[Load]:
    """For rows that lie along the depth: what to ask for during `steps` steps of it."""
    position, size = blocks.slow.position, data.dtype.itemsize
    stride = stride_along(data.offset, position)
    if not stride:
        return []
    here = Rewriter({position: first})(data.offset)
    start = Rewriter(dict.fromkeys(blocks.depth, 0))(here)
    # A request for each row would repeat itself where a line lasts for many steps.
    if size < 4 and stride == volume(blocks.depth):
        line = CACHE_LINE // size
        offsets = [(here - start) * height + k for k in range(0, steps * height, line)]
    else:
        offsets = [here - start + k * stride for k in range(height)]
    return [Load(data.buffer, start + height * stride + each, data.dtype) for each in offsets]


def next_block(blocks: Blocks, data: Load, turn: Index, turns: int, steps: int) -> list[Load]:
    """For rows that lie across the depth. Each of `turns` passes over `steps` steps asks for its
    share of the lines, because a burst of requests would stall it.
    """
    position, along, line = (
        blocks.slow.position,
        blocks.depth[-1],
        CACHE_LINE // data.dtype.itemsize,
    )
    down, to_next_run = (stride_along(data.offset, each) for each in (along, blocks.run))
    if down is None or to_next_run is None:
        return []
    # After the last block of the depth comes the first of the next task.
    run, runs = blocks.run + 1, blocks.run.extent
    ahead = (run % runs - blocks.run) * to_next_run + run // runs * blocks.slow.size
    start = Rewriter({position: 0})(data.offset) + ahead
    share = -(-steps * (blocks.slow.size // line + 1) // turns)
    requests = (turn * share + k for k in range(min(share, steps)))
    return [
        Load(data.buffer, start + k % steps * down + k // steps * line, data.dtype)
        for k in requests
    ]
