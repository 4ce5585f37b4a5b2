"""Turns the accesses that are contiguous along a thread's lanes into moves of whole packs."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch

from torchfuse.ir.index import Axis, Index, clamp, fixed, stride_along
from torchfuse.ir.layout import volume
from torchfuse.ir.scalar import Apply, Load, Reduction, Scalar, has_checks
from torchfuse.ir.term import Rewriter, Term, axes_of, find, walk
from torchfuse.kernel.memory import Access, Buffer, Kept, Role, Store
from torchfuse.kernel.size_class import SizeClass
from torchfuse.schedule.common import Names, Places
from torchfuse.schedule.gpu.peeling import is_multiple
from torchfuse.schedule.gpu.teams import BANK_BYTES, PACK_BYTES
from torchfuse.schedule.statements import (
    Assign,
    Below,
    Binding,
    Body,
    Declare,
    For,
    If,
    MovePack,
    Pack,
    Relay,
    Shift,
    Statement,
    Write,
)

_MOST_INTERLEAVED = 16


@dataclass(frozen=True)
class Packs:
    lane: Axis
    sizes: SizeClass
    names: Names
    #: How far each buffer is known to reach.
    ends: Mapping[Buffer, Index] = field(default_factory=dict)
    #: In a peeled row: the first lane that exists and the first past its end, and an offset that
    #: its skew makes a multiple of a pack.
    in_row: tuple[Index, Index] | None = None
    boundary: Index = 0
    #: Whether stores that are out of line are relayed.
    relays: bool = False

    @property
    def width(self) -> int:
        return fixed(self.lane.extent)

    def along(self, lane: Axis) -> Packs:
        return replace(self, lane=lane)

    def is_contiguous(self, access: Access) -> bool:
        contiguous = self.width == 1 or stride_along(access.offset, self.lane) == 1
        return contiguous and (access.buffer.in_global_memory or isinstance(access.buffer, Kept))

    def each_lane(self, body: Body) -> Body:
        return [For(self.lane, body, Binding.UNROLLED)]

    def moves(self, pack: Pack, access: Access, places: Places) -> tuple[MovePack, Body]:
        """A load that is out of line takes the aligned packs around it. What shifts its lanes into
        place comes apart, since that waits for memory.
        """
        start = Rewriter({self.lane: 0})(places.resolve(access.offset))
        width, size = fixed(volume(axes_of(pack.at[-1]))), access.dtype.itemsize
        unit, is_store = min(width, PACK_BYTES // size), isinstance(access, Store)
        move = MovePack(pack, access.buffer, start, True, is_store)
        if self.width == 1 or isinstance(access.buffer, Kept):
            return move, []
        spread = width // self.width
        lanes = self.in_row and (self.in_row[0] * spread, self.in_row[1] * spread)
        end = self.ends.get(access.buffer, 0)
        # Otherwise the buffer's last pack must be loaded with care. Workspaces are padded.
        is_padded = access.buffer.role is Role.WORKSPACE or (end != 0 and end % unit == 0)
        reads_on = is_store or is_padded or end != 0
        origins = [0, self.boundary] if self.boundary != 0 and unit <= self.width else [0]
        aligned = self.sizes.aligned and any(
            is_multiple(start - each, unit, self.sizes) for each in origins
        )
        if aligned and not lanes:
            return move, []
        if aligned and reads_on:
            room = None if is_padded or is_store else end - start
            return replace(move, lanes=lanes, room=room, unit=unit), []
        if is_store or not (self.sizes.aligned and reads_on and unit * size >= BANK_BYTES):
            return replace(move, aligned=False, lanes=lanes), []
        shift, (first, stop) = start % unit, lanes or (0, width)
        both = Axis(self.lane.name, width + unit)
        around = Pack(self.names.fresh("around"), pack.dtype, (*pack.at[:-1], both))
        lanes = clamp(first, width) + shift, clamp(stop, width) + shift
        room = None if is_padded else end - start + shift
        move = MovePack(around, access.buffer, start - shift, True, False, lanes, room, unit)
        return move, [Shift(pack, around, shift)]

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
                pack = Pack(self.names.fresh("pack"), load.dtype, (lanes,))
                move, shifts = self.moves(pack, load, places)
                before += move, *shifts
                places |= {a: pack.rebuild([self.lane * len(run) + k]) for k, a in enumerate(run)}
        wide = {s: _before_rounding(places.resolve(s.value)) for s in stores if self._is_wide(s)}
        packs = {store: self._new("result", value.dtype) for store, value in wide.items()}
        inside = [*work(places)]
        if wide:
            inside.append(Assign(tuple(packs.values()), tuple(wide.values())))
        if narrow := [places.resolve(store) for store in stores if store not in wide]:
            inside.append(Write(tuple(narrow)))
        after = [self._store(pack, store, places) for store, pack in packs.items()]
        return [*before, *map(Declare, packs.values()), *self.each_lane_in_row(inside), *after]

    def _store(self, pack: Pack, store: Store, places: Places) -> MovePack | Relay:
        move, _ = self.moves(pack, store, places)
        unit = min(self.width, PACK_BYTES // store.dtype.itemsize)
        in_words = unit * store.dtype.itemsize >= BANK_BYTES
        # An offset that is loaded may be loaded only by the threads whose pack exists.
        if move.aligned or not (self.relays and in_words) or find(Load, [store.offset]):
            return move
        first, count = move.lanes or (0, self.width)
        assert first == 0, "packs that are relayed have no skew"
        return Relay(pack, store.buffer, move.offset, count, unit)

    def each_lane_in_row(self, body: Body) -> Body:
        """Lanes outside the row compute all the same, which needs no branch, unless they could
        load out of bounds or fail a check.
        """
        if not self.in_row:
            return self.each_lane(body)
        terms: list[Term] = [x for each in body if isinstance(each, Assign) for x in each.values]
        terms += [store for each in body if isinstance(each, Write) for store in each.stores]
        is_unsafe = has_checks(terms) or any(self.lane in x.axes for x in find(Load, terms))
        first, stop = self.in_row
        conditions = [Below(first - 1, self.lane)] * (first != 0) + [Below(self.lane, stop)]
        return self.each_lane([If(tuple(conditions), body, guarded=(self.lane,) * is_unsafe)])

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
        return Pack(self.names.fresh(stem), dtype, (self.lane,))


def _before_rounding(value: Scalar) -> Scalar:
    """A pack is rounded to bfloat16 as it is stored, two lanes at a time."""
    match value:
        case Apply("cast", (wide,), torch.bfloat16) if wide.dtype == torch.float32:
            return wide
    return value
