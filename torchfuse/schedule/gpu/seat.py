"""Which row a thread of a team works on, and which of its packs."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from functools import partial, reduce
from typing import Any

from torchfuse.ir.index import Axis, Index, ceil_div, clamp, exact_quotient
from torchfuse.ir.scalar import (
    Apply,
    Checked,
    Load,
    Reduction,
    Scalar,
    apply,
    const,
    has_checks,
    is_check,
)
from torchfuse.ir.term import Rewriter, Term, axes_of, find
from torchfuse.kernel.section import Section
from torchfuse.schedule.common import Names
from torchfuse.schedule.gpu.packs import Packs
from torchfuse.schedule.gpu.peeling import boundary, lanes_in_row
from torchfuse.schedule.gpu.teams import Machine, Teams
from torchfuse.schedule.statements import (
    Below,
    Binding,
    Body,
    Declare,
    For,
    If,
    Let,
    Prefetch,
    Relay,
)


class Seat:
    """A thread whose row does not exist must still meet every barrier. So it stands on the first
    row, and skips its loads and stores of data.
    """

    def __init__(self, teams: Teams, threads: int, machine: Machine, names: Names) -> None:
        self.teams = teams
        self.per_block = count = threads // teams.size
        self.block = Axis("block", ceil_div(teams.outer.extent, count))
        self.thread = thread = Axis("thread", threads)
        self.are_interleaved = teams.by_columns or teams.side_by_side > 1
        slot, self.rank_of_thread = (
            (thread % count, thread // count)
            if self.are_interleaved
            else (thread // teams.size, thread % teams.size)
        )
        self.place = self.block * count + slot
        self.rank, self.k = Axis("rank", teams.size), Axis("k", teams.in_flight)
        self.start = Axis("start", teams.element.extent)
        self.step = Axis("step", teams.down.extent if teams.down else 1)
        #: For `outer` and `down`, the condition that this thread's point exists, if it may not.
        self.exists: dict[Axis | None, Scalar] = {}
        if exact_quotient(teams.outer.extent, count) is None:
            self.exists[teams.outer] = Below(self.place, teams.outer.extent)
        for position, limit in teams.section.limits:
            if teams.down in axes_of(limit):
                self.exists[teams.down] = Below(position, Rewriter({teams.down: self.step})(limit))
        self.section = self._without_idle_checks(teams.section)
        self.skew, start = boundary(self.section, teams.lane)
        in_row = lanes_in_row(self.section, teams.lane)
        self.packs = Packs(
            teams.lane, machine.sizes, names, machine.ends, in_row, start, teams.relays
        )

    def in_grid(self, body: Body) -> Body:
        """Runs `body` in every thread of every block."""
        placed = Let(self.teams.outer, self.place, body, self.exists.get(self.teams.outer))
        thread = For(self.thread, [Let(self.rank, self.rank_of_thread, [placed])], Binding.THREADS)
        return [For(self.block, [thread], Binding.BLOCKS)]

    def each_pack(self, body: Body) -> Body:
        """Runs `body` for each pack that this thread has in registers."""
        teams, element = self.teams, self.teams.element
        index: Index = self.rank + (self.k * teams.size if teams.in_flight > 1 else 0)
        index += self.start if teams.streams else 0
        whole = exact_quotient(element.extent, teams.in_flight * teams.size) is not None
        conditions = [*self.exists.values()]
        if not (whole and (teams.streams or isinstance(element.extent, int))):
            conditions.append(Below(element, element.extent))
        at_first_lane = Rewriter({teams.lane: 0})
        conditions += [
            Below(at_first_lane(position), limit)
            for position, limit in self.section.limits
            if element in axes_of(position, limit)
        ]
        if conditions:
            relays = [each for each in body if isinstance(each, Relay)]
            outside = [Declare(each.pack) for each in relays]
            inside = [each for each in body if each not in (*relays, *outside)]
            body = [
                *outside,
                If(tuple(conditions), inside, guarded=(element, self.k)),
                *(replace(each, conditions=tuple(conditions)) for each in relays),
            ]
        if self.skew:
            body = [Let(self.skew, (self.packs.boundary + self.skew) % teams.width, body)]
        return [For(self.k, [Let(element, index, body)], Binding.UNROLLED)]

    def data_in(self, terms: Iterable[Term]) -> list[Load[Any]]:
        """The loads that are new for each team and pack, and wait for no fold."""
        teams = self.teams
        own = {teams.element, *(a for a in (teams.outer, teams.down) if a in self.section.axes)}
        loads = dict.fromkeys(t for t in terms if isinstance(t, Load) and t.axes >= own)
        wanted = (each for each in loads if teams.weights is None or each.buffer in teams.weights)
        return [each for each in wanted if not find(Reduction, [each])]

    def prefetch(self, terms: Iterable[Term], down: Axis) -> Body:
        """Memory delivers the next row while this one is reduced, and that takes no registers."""
        first = clamp(self.packs.in_row[0], self.teams.width - 1) if self.packs.in_row else 0
        ahead = Rewriter({down: self.step + 1, self.teams.lane: first})
        loads = [
            Prefetch(ahead(each))
            for each in self.data_in(terms)
            if self.packs.is_contiguous(each) and not find(Load, [each.offset])
        ]
        exists = Rewriter({self.step: self.step + 1})(self.exists.get(down))
        conditions = (exists or Below(self.step + 1, down.extent),)
        return [If(conditions, self.each_pack(loads), guarded=(self.step,))] if loads else []

    def _without_idle_checks(self, section: Section) -> Section:
        """Turns off the checks of threads that have no row, or no share in a row of one element.

        They have folded nothing, and what they read may have been overwritten by its owner.
        """
        is_spare = self.teams.element.extent == 1 and self.teams.size > 1

        def guarded(term: Term) -> Term:
            if not (isinstance(term, Checked) or is_check(term)):
                return term
            needed = [c for a, c in self.exists.items() if a is self.teams.outer or a in term.axes]
            needed += [Below(self.rank, 1)] * is_spare
            if not needed:
                return term
            active = reduce(partial(apply, "bit_and"), needed)
            if isinstance(term, Checked):
                zero = const(0, term.value.dtype)
                return Checked(apply("where", active, term.value, zero), term.size)
            assert isinstance(term, Apply)
            return apply(term.op, apply("where", active, term.args[0], const(1, term.dtype)))

        if not ((self.exists or is_spare) and has_checks(section.stores)):
            return section
        return replace(section, stores=tuple(map(Rewriter({}, guarded), section.stores)))
