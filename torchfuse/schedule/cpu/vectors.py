"""The loop over a section's fastest axis: whole vectors, and then the rest."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torchfuse.ir.index import Axis, Index, clamp, round_up
from torchfuse.ir.scalar import Load
from torchfuse.schedule.statements import Below, Body, For, If, Prefetch, Statement, Vector

#: A sum starts afresh after this many elements, which bounds its rounding error.
SUM_BLOCK = 2048
CACHE_LINE = 64

#: Takes the number of a copy in an unrolled loop, and the lanes in use if some may not be.
VectorBody = Callable[[int, "Index | None"], Body]


class VectorLoop:
    def __init__(self, along: Axis | None, trips: Index, lanes: int) -> None:
        self.along = along
        self.trips = trips
        self.lanes = lanes
        #: Of a row in an array of our own, which is padded to whole vectors.
        self.pitch = round_up(self.along.extent, lanes) if self.along else 1

    def loop(
        self,
        body: VectorBody,
        copies: int = 1,
        ahead: Sequence[Load] = (),
        block: Axis | None = None,
    ) -> Body:
        """It prefetches `ahead`. With a `block`, it covers only that block of a long sum."""
        along, lanes = self.along, self.lanes
        if along is None:
            return body(0, None)
        start: Index = 0
        length, step = self.trips, lanes * copies
        # Every block but the last is whole, so this is known if the axis's length is.
        rest = length % step
        if block:
            start = block * SUM_BLOCK
            length = clamp(length - start, SUM_BLOCK)
        middle, stop = start + length // step * step, start + length
        at = Axis("at", along.extent)
        statements: list[Statement] = []
        if middle != 0:
            unrolled = [
                Vector(along, at + k * lanes, [*_prefetches(ahead, k * lanes), *body(k, None)])
                for k in range(copies)
            ]
            statements.append(For(at, unrolled, start=start, stop=middle, step=step))
        if rest != 0 and copies > 1:
            count = None if rest % lanes == 0 else stop - at
            tail = [Vector(along, at, body(0, count), count)]
            statements.append(For(at, tail, start=middle, stop=stop, step=lanes))
        elif rest != 0:
            count = length % step
            last = Vector(along, middle, body(0, count), count)
            statements.append(last if isinstance(count, int) else If((Below(0, count),), [last]))
        return statements

    def each(self, body: Body) -> Body:
        """Runs the same statements for whole vectors and for the rest."""
        return self.loop(lambda *_: body)


def _prefetches(loads: Sequence[Load], position: int) -> list[Prefetch]:
    return [Prefetch(each) for each in loads if position * each.dtype.itemsize % CACHE_LINE == 0]
