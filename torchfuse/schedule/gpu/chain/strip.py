"""The rows of one block: which of them a thread takes, and how it stores a square for them."""

from __future__ import annotations

from torchfuse.ir.index import Axis, Index, axis, ceil_div, divide, exact_quotient, stride_along
from torchfuse.ir.scalar import Load, Scalar
from torchfuse.ir.term import Rewriter, find
from torchfuse.kernel.memory import Store
from torchfuse.kernel.section import Section
from torchfuse.kernel.size_class import SizeClass
from torchfuse.schedule.common import Names, Places
from torchfuse.schedule.gpu.chain.points import THREAD
from torchfuse.schedule.gpu.chain.shape import Shape
from torchfuse.schedule.gpu.peeling import is_multiple
from torchfuse.schedule.gpu.teams import PACK_BYTES
from torchfuse.schedule.statements import (
    Assign,
    Below,
    Body,
    Declare,
    If,
    MovePack,
    Pack,
    Statement,
    Variable,
    Write,
)


class Strip:
    """A thread whose row does not exist stands on the nearest that does, and skips its stores."""

    def __init__(
        self, section: Section, row: Axis, column: Axis, shape: Shape, sizes: SizeClass
    ) -> None:
        self._row, self._column, self._shape, self._sizes = row, column, shape, sizes
        self.rank, self.height = axis("rank", shape.team), shape.rows * shape.teams
        self._team_of_thread, self.rank_of_thread = (
            divide(THREAD, shape.team) if shape.across else divide(THREAD, shape.teams)[::-1]
        )
        #: The rows of a thread, and the section for each of them.
        self.rows = [Axis(f"row{k}", row.extent) for k in range(shape.rows)]
        self.copies = [section.rewritten({row: each}, ()) for each in self.rows]
        skew = self._skew_of(section)
        self._skew = 0 if skew is None else skew
        #: How many of a thread's rows are neighbours, which make one pack.
        self.together = shape.rows if skew is not None and self._is_packed(section) else 1
        #: How far the rows of a strip may start before their place.
        self.margin = (shape.team - 1) * (self._skew != 0)
        self.count = ceil_div(row.extent + self.margin, self.height)
        self.number = axis("strip", self.count)

    def _skew_of(self, section: Section) -> Index | None:
        """How far back a thread's rows move, so that its stores of a square start on a sector.

        A thread meets every eighth column, and those all start alike, whatever the pitch.
        """
        offset, team = section.stores[0].offset, self._shape.team
        is_regular = stride_along(offset, self._column) is not None and not find(Load, [offset])
        if section.reductions or stride_along(offset, self._row) != 1 or not is_regular:
            return None
        start = offset - self._row
        if is_multiple(start, team, self._sizes):
            return 0
        # A skew adds a strip, which must have a row to stand on.
        if self._sizes.floor(self._row.extent, 2 * self.height + 1) <= 2 * self.height:
            return None
        return Rewriter({self._column: self.rank})(start) % team

    def _is_packed(self, section: Section) -> bool:
        """Not if it loads a square, for which neighbouring threads must take neighbouring rows."""
        return self._sizes.aligned and all(
            isinstance(each, Store)
            and each.offset == section.stores[0].offset
            and each.dtype.itemsize * self._shape.rows <= PACK_BYTES
            for each in section.accesses
            if isinstance(each, Store) or {self._row, self._column} <= each.axes
        )

    def place(self, k: int) -> Index:
        own = self._team_of_thread * self.together
        step = self._shape.teams if self.together == 1 else 1
        return self.number * self.height + own + k * step - self._skew

    def _exists(self, k: int) -> tuple[Scalar, ...]:
        place, extent = self.place(k), self._row.extent
        if self._skew != 0:
            return Below(-1, place), Below(place, extent)
        return (Below(place, extent),) * (exact_quotient(extent, self.height) is None)

    def written(self, k: int, stores: list[Store], *conditions: Scalar) -> Statement:
        write, conditions = Write(tuple(stores)), (*self._exists(k), *conditions)
        return If(conditions, [write]) if conditions else write

    def stored(self, places: Places, names: Names) -> Body:
        """All of a thread's loads come before its first store, which they might not pass."""
        if self.together > 1:
            return self._stored_in_packs(places, names)
        made: list[Statement] = []
        writes: list[Statement] = []
        for k, copy in enumerate(self.copies):
            stores = []
            for store in map(places.resolve, copy.stores):
                result = Variable(names.fresh("result"), store.dtype, ())
                made.append(Declare(result, store.value))
                stores.append(Store(store.buffer, store.offset, result))
            writes.append(self.written(k, stores))
        return [*made, *writes]

    def _stored_in_packs(self, places: Places, names: Names) -> Body:
        body: list[Statement] = []
        place, lane = self.place(0), Axis("lane", self.together)
        lanes = (-place, self._row.extent - place) if self._exists(0) else None
        for stores in zip(*(copy.stores for copy in self.copies), strict=True):
            pack = Pack(names.fresh("result"), stores[0].dtype, (lane,))
            cells = tuple(pack.rebuild([k]) for k in range(self.together))
            offset = stores[0].offset - self.rows[0] + place
            body += Declare(pack), Assign(cells, tuple(places.resolve(x.value) for x in stores))
            body.append(
                MovePack(pack, stores[0].buffer, offset, True, True, lanes, unit=len(cells))
            )
        return body
