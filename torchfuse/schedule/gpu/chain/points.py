"""Brings neighbouring points in as one run of memory, and hands each to its thread.

A thread that loaded its own point would use part of a sector in each request.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from torchfuse.ir.dtypes import NAMES, math_dtype
from torchfuse.ir.index import Axis, Index, fixed, stride_along
from torchfuse.ir.scalar import Load, Scalar
from torchfuse.ir.term import Rewriter, Term, find
from torchfuse.kernel.memory import Role, SharedTile, Store
from torchfuse.kernel.size_class import SizeClass
from torchfuse.schedule.common import Names
from torchfuse.schedule.gpu.peeling import is_multiple
from torchfuse.schedule.gpu.teams import BANK_BYTES, BANKS, BLOCK, PACK_BYTES, SHARED_TILE_BYTES
from torchfuse.schedule.statements import (
    Below,
    Binding,
    Body,
    Declare,
    For,
    If,
    MovePack,
    Pack,
    Statement,
    Write,
)

THREAD = Axis("thread", BLOCK)


def points_in(operands: Iterable[Term], along: Axis) -> Iterator[list[Load]]:
    """Sets of loads that between them take all of memory from one point up to the next."""
    loads = dict.fromkeys(find(Load, operands))
    for first in [*loads]:
        depth = stride_along(first.offset, along)
        is_plain = first.buffer.in_global_memory and not find(Load, [first.offset])
        is_float = first.dtype.is_floating_point and first.dtype.itemsize > 1
        if is_plain and is_float and isinstance(depth, int) and 0 < depth <= len(loads):
            point = [first.rebuild([first.offset + k]) for k in range(depth)]
            if all(each in loads for each in point):
                yield point
                loads = {each: None for each in loads if each not in point}


@dataclass(frozen=True)
class _Gaps:
    """Empty cells, so that neither neighbouring packs nor neighbouring readers meet in a bank."""

    #: After each `period` elements, `gap` cells stay empty, and `rest` more after `turn` periods.
    period: int
    gap: int
    turn: int
    rest: int

    @classmethod
    def of(cls, stride: int, unit: int, itemsize: int, is_skewed: bool) -> _Gaps:
        """For readers that are `stride` elements apart."""
        banks = BANKS * BANK_BYTES // itemsize
        common = math.gcd(stride, banks)
        gap = unit * (common > unit)
        # A warp that starts within a period ends in a later turn, which must use the same banks.
        rest = (banks - common) * bool(gap and is_skewed)
        return cls(math.lcm(stride, banks), gap, common // unit, rest)

    def after(self, periods: Index) -> Index:
        return periods * self.gap + periods // self.turn * self.rest


@dataclass(frozen=True)
class _Run:
    point: list[Load]
    #: A thread's packs of the run.
    held: Pack
    step: Axis
    #: The elements in a pack.
    unit: int
    #: Where the run is laid down, widened.
    cells: SharedTile
    gaps: _Gaps

    @property
    def at(self) -> Index:
        """Where a pack starts in the run."""
        return (self.step * BLOCK + THREAD) * self.unit

    def each_pack(self, statement: Statement) -> Statement:
        return For(self.step, [statement], Binding.UNROLLED)


class Points:
    """Up to `capacity` at once. A thread reads `together` neighbours, and the next thread the next.

    If it `is_skewed`, a warp may start at any point.
    Points of one coordinate stay in the registers of the thread with their number.
    """

    def __init__(
        self,
        points: Iterable[list[Load]],
        along: Axis,
        capacity: int,
        sizes: SizeClass,
        names: Names,
        together: int = 1,
        is_skewed: bool = False,
    ) -> None:
        self._along, self._capacity = along, capacity
        self._runs: list[_Run] = []
        #: The byte at which their shared memory starts. They fill it from the end.
        self.start = SHARED_TILE_BYTES
        for point in points:
            first, depth, dtype = point[0], len(point), math_dtype(point[0].dtype)
            widest = PACK_BYTES // dtype.itemsize
            unit = math.gcd(depth, widest) if sizes.aligned else 1
            while not is_multiple(first.offset, unit, sizes):
                unit //= 2
            gaps = _Gaps.of(depth * together, unit, dtype.itemsize, is_skewed)
            extent = capacity * depth + fixed(gaps.after(capacity * depth // gaps.period))
            size = -(-extent // widest) * PACK_BYTES * (depth > 1)
            if size <= self.start:
                self.start -= size
                name = names.fresh(f"points_{NAMES[dtype]}_")
                cells = SharedTile(name, Role.TILE, dtype, extent, self.start)
                step = Axis("step", -(-capacity * depth // (BLOCK * unit)))
                held = Pack(names.fresh("held"), first.dtype, (step, Axis("lane", unit)))
                self._runs.append(_Run(point, held, step, unit, cells, gaps))

    def declared(self) -> Body:
        return [Declare(run.held) for run in self._runs]

    def fetched(self, first: Index, count: Index) -> Body:
        """Asks for `count` points from `first` on, and does not wait for them."""
        body = []
        for run in self._runs if count != 0 else ():
            load, lanes = run.point[0], (0, count * len(run.point) - run.at)
            offset = Rewriter({self._along: first})(load.offset) + run.at
            move = MovePack(run.held, load.buffer, offset, True, False, lanes, unit=run.unit)
            body.append(run.each_pack(move))
        return body

    def laid_down(self) -> Body:
        body = []
        for run in (each for each in self._runs if len(each.point) > 1):
            cell = run.at + run.gaps.after(run.at // run.gaps.period)
            lanes = (run.held.rebuild([run.step, k]) for k in range(run.unit))
            write = Write(tuple(Store(run.cells, cell + k, x) for k, x in enumerate(lanes)))
            fits = Below(run.at, self._capacity * len(run.point))
            body.append(run.each_pack(If((fits,), [write])))
        return body

    def places(self, slot: Index) -> dict[Load, Scalar]:
        """Of the coordinates of the point that came `slot` after the first."""
        places: dict[Load, Scalar] = {}
        for run in self._runs:
            depth = len(run.point)
            first = slot * depth + run.gaps.after(slot // (run.gaps.period // depth))
            for k, load in enumerate(run.point):
                cell = Load(run.cells, first + k, load.dtype)
                places[load] = cell if depth > 1 else run.held.rebuild([0, 0])
        return places
