"""Turns the accesses that are contiguous along a thread's lanes into moves of whole packs."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence

import torch

from torchfuse.ir.index import Axis, by_varying_part, fixed, stride_along
from torchfuse.ir.layout import volume
from torchfuse.ir.scalar import Apply, Load, Reduction, Scalar
from torchfuse.ir.term import Rewriter, Term, axes_of, walk
from torchfuse.kernel.memory import Access, Store
from torchfuse.kernel.size_class import SizeClass
from torchfuse.schedule.common import Names, Places
from torchfuse.schedule.gpu.teams import PACK_BYTES
from torchfuse.schedule.statements import (
    Assign,
    Binding,
    Body,
    Declare,
    For,
    MovePack,
    Pack,
    Statement,
    Write,
)

_MOST_INTERLEAVED = 16


class Packs:
    def __init__(self, lane: Axis, sizes: SizeClass, names: Names) -> None:
        self.lane = lane
        self.width = fixed(lane.extent)
        self._sizes = sizes
        self._names = names

    def along(self, lane: Axis) -> Packs:
        return Packs(lane, self._sizes, self._names)

    def is_contiguous(self, access: Access) -> bool:
        contiguous = self.width == 1 or stride_along(access.offset, self.lane) == 1
        return contiguous and access.buffer.in_global_memory

    def each_lane(self, body: Body) -> Body:
        return [For(self.lane, body, Binding.UNROLLED)]

    def move(self, pack: Pack, access: Access, places: Places) -> MovePack:
        start = Rewriter({self.lane: 0})(places.resolve(access.offset))
        unit = min(fixed(volume(axes_of(pack.at[-1]))), PACK_BYTES // access.dtype.itemsize)
        sizes = self._sizes
        steps = by_varying_part(start).values()
        aligned = self.width == 1 or (sizes.aligned and all(sizes.divides(unit, s) for s in steps))
        return MovePack(pack, access.buffer, start, aligned, isinstance(access, Store))

    def over_lanes(
        self,
        places: Places,
        stores: Sequence[Store],
        roots: Sequence[Term] = (),
        work: Callable[[Places], Body] = lambda _: [],
    ) -> Body:
        """For each lane of one pack: does `work`, which needs `roots`, and makes `stores`."""
        before: list[Statement] = []
        needed = walk([*roots, *stores], lambda t: t in places or isinstance(t, Reduction))
        loads = dict.fromkeys(each for each in needed if isinstance(each, Load))
        for load in loads:
            if load not in places and (run := self._interleaved(load, loads)):
                lanes = Axis(self.lane.name, self.width * len(run))
                pack = Pack(self._names.fresh("pack"), load.dtype, (lanes,))
                before.append(self.move(pack, load, places))
                places |= {a: pack.rebuild([self.lane * len(run) + k]) for k, a in enumerate(run)}
        wide = {s: _before_rounding(places.resolve(s.value)) for s in stores if self._is_wide(s)}
        packs = {store: self._new("result", value.dtype) for store, value in wide.items()}
        inside = [*work(places)]
        if wide:
            inside.append(Assign(tuple(packs.values()), tuple(wide.values())))
        if narrow := [places.resolve(store) for store in stores if store not in wide]:
            inside.append(Write(tuple(narrow)))
        after = [self.move(pack, store, places) for store, pack in packs.items()]
        return [*before, *map(Declare, packs.values()), *self.each_lane(inside), *after]

    def _interleaved(self, first: Load, loads: Container[Load]) -> list[Load]:
        """The loads that between them read a whole run of memory from `first` on, if any do.

        The two 4-bit weights of a byte meet `x[2 * lane]` and `x[2 * lane + 1]`, which are one run.
        """
        if self._is_wide(first):
            return [first]
        stride = stride_along(first.offset, self.lane)
        if not (isinstance(stride, int) and stride <= _MOST_INTERLEAVED):
            return []
        run = [first.rebuild([first.offset + k]) for k in range(stride)]
        in_whole_packs = stride * self.width * first.dtype.itemsize % PACK_BYTES == 0
        is_whole = in_whole_packs and all(each in loads for each in run)
        return run if is_whole and first.buffer.in_global_memory else []

    def _is_wide(self, access: Access) -> bool:
        return self.width != 1 and self.is_contiguous(access)

    def _new(self, stem: str, dtype: torch.dtype) -> Pack:
        return Pack(self._names.fresh(stem), dtype, (self.lane,))


def _before_rounding(value: Scalar) -> Scalar:
    """A pack is rounded to bfloat16 as it is stored, two lanes at a time."""
    match value:
        case Apply("cast", (wide,), torch.bfloat16) if wide.dtype == torch.float32:
            return wide
    return value
