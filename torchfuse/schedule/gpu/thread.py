"""The statements that one thread of a team runs, sweep by sweep."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

from torchfuse.ir.index import Axis, fixed
from torchfuse.ir.reducers import REDUCERS, State, identity_of, state_of
from torchfuse.ir.scalar import (
    Load,
    Prefix,
    Reduction,
    Scalar,
)
from torchfuse.ir.term import Rewriter, Term, axes_of
from torchfuse.kernel.memory import Store
from torchfuse.kernel.products import summands_of
from torchfuse.kernel.scans import prefixes_in
from torchfuse.kernel.sweeps import Sweep, carry_between, column_reduction, plan_sweeps
from torchfuse.schedule.common import Names, Places
from torchfuse.schedule.gpu.scan import scan_pack
from torchfuse.schedule.gpu.seat import Seat
from torchfuse.schedule.gpu.teams import BLOCK, Machine, Teams
from torchfuse.schedule.statements import (
    Assign,
    Barrier,
    Below,
    Binding,
    Body,
    Declare,
    For,
    Function,
    If,
    Let,
    Pack,
    Statement,
    ThreadReduce,
    Variable,
    Write,
)

States = dict[Reduction, tuple[Variable, ...]]

_FEWEST_IN_A_PACK = 4
#: Elements of each row that a product has in registers at once.
PART = 8


def function_of(teams: Teams, threads: int, machine: Machine) -> Function:
    """`threads` is the size of a block, which holds one team or several."""
    return _Thread(teams, threads, machine).function()


def _after(fold: Reduction, state: State, places: Places) -> State:
    """Its state after one more step. Each of a product's summands is a multiply-add of its own."""
    for element in zip(summands_of(fold)) if fold.op == "dot" else [fold.values]:
        state = REDUCERS[fold.op].combine(state, (*map(places.resolve, element),))
    return state


def _store_to(place: Load[Any], value: Scalar) -> Store:
    return Store(place.buffer, place.offset, value)


class _Thread:
    def __init__(self, teams: Teams, threads: int, machine: Machine) -> None:
        assert teams.threads in (0, threads), "a tile is for blocks of one size"
        self.teams = teams
        self.names = Names()
        self.seat = Seat(teams, threads, machine, self.names)
        self.section, self.packs, self.k = self.seat.section, self.seat.packs, self.seat.k
        self.places = Places()
        self.carried: list[Term] = []

    def function(self) -> Function:
        teams, section = self.teams, self.section
        runs_in, runs_out = ([x for x in section.runs if x.is_store == side] for side in (0, 1))
        body: Body = [
            *(each for each in section.transposes if not each.is_store),
            *runs_in,
            *[Barrier()] * bool(runs_in),
            *self._rows(),
            *[Barrier()] * bool(runs_out),
            *runs_out,
            *(each for each in section.transposes if each.is_store),
        ]
        kept = max((each.buffer.whole for each in teams.kept.values()), default=0)
        return Function(self.seat.in_grid(body), None, self.seat.block.extent, kept)

    def _rows(self) -> Body:
        teams = self.teams
        sweeps, last_stores = plan_sweeps(self.section)
        carry_between(sweeps, lambda term: teams.element in term.axes, teams.carried, load_cost=0)
        columns = [store for sweep in sweeps for store in sweep.columns]
        folds = (each for each in map(column_reduction, columns) if each not in teams.kept)
        totals = self._states(folds, "column_", (self.k, teams.lane))
        terms = [term for sweep in sweeps for term in sweep.terms()]
        row: list[Statement] = []
        if teams.streams:
            sweeps[0].stores += [_store_to(place, term) for term, place in teams.kept.items()]
        else:
            row += self._preload(terms, {})
        row += self.seat.prefetch(terms, teams.down) if teams.down else []
        for sweep in sweeps:
            row += self._sweep(sweep, totals, teams.kept if sweep is not sweeps[0] else {})
        row += self._once_a_row(last_stores)
        if teams.down is None:
            return row
        one_row = Let(teams.down, self.seat.step, row, self.seat.exists.pop(teams.down, None))
        cleared = [
            _store_to(teams.kept[fold], *identity_of(fold))
            for fold in dict.fromkeys(map(column_reduction, columns))
            if fold in teams.kept
        ]
        self._read_from(totals)
        return [
            *self._cleared(totals),
            *self._storing(cleared),
            For(self.seat.step, [one_row], Binding.ROLLED),
            *self._storing([*map(Rewriter(teams.kept), columns)]),
        ]

    def _storing(self, stores: Sequence[Store]) -> Body:
        return self.seat.each_pack(self.packs.over_lanes(self.places, stores)) if stores else []

    def _preload(self, terms: Iterable[Term], kept: Mapping[Scalar, Load[Any]]) -> Body:
        """Issue every load of the data itself before waiting for the first."""
        cell = self.k, self.teams.lane
        moves: list[Statement] = []
        shifts: list[Statement] = []
        variables: list[Variable] = []
        for term, load in (*kept.items(), *((each, each) for each in self.seat.data_in(terms))):
            if self.packs.is_contiguous(load):
                pack = Pack(self.names.fresh("loaded"), load.dtype, cell)
                move, more = self.packs.moves(pack, load, self.places)
                moves, shifts = [*moves, move], [*shifts, *more]
                variables += dict.fromkeys([move.pack, pack])
            elif self.teams.side_by_side > 1 and not load.buffer.is_tile:
                variables.append(Variable(self.names.fresh("loaded"), load.dtype, cell))
                moves += self.packs.each_lane_in_row(
                    [Assign((variables[-1],), (self.places.resolve(load),))]
                )
            else:
                continue
            self.places |= {term: variables[-1]}
        steps = (self.seat.each_pack(each) for each in (moves, shifts) if each)
        return [*map(Declare, variables), *chain.from_iterable(steps)]

    def _states(self, folds: Iterable[Reduction], stem: str, at: tuple[Axis, ...]) -> States:
        return {
            fold: tuple(
                Variable(self.names.fresh(stem + fold.op), v.dtype, at) for v in fold.values
            )
            for fold in folds
        }

    def _cleared(self, states: States) -> Body:
        return [
            Declare(variable, initial)
            for fold, state in states.items()
            for variable, initial in zip(state, identity_of(fold), strict=True)
        ]

    def _read_from(self, states: States) -> None:
        for fold, state in states.items():
            self.places |= dict(zip(state_of(fold), state, strict=True))

    def _sweep(self, sweep: Sweep, totals: States, kept: Mapping[Scalar, Load[Any]]) -> Body:
        teams, cell = self.teams, (self.k, self.teams.lane)
        lanes = (teams.lane,) if teams.by_columns and teams.width != 1 else ()
        before, states, joins = self._in_one_pack(sweep, lanes) or self._one_by_one(sweep, lanes)
        columns = dict.fromkeys(map(column_reduction, sweep.columns))
        folds = states | {fold: totals[fold] for fold in columns if fold in totals}
        stores = sweep.stores + [
            _store_to(place, *REDUCERS[fold.op].combine((place,), fold.values))
            for fold in columns
            if (place := teams.kept.get(fold))
        ]
        carried = {t: Variable(self.names.fresh("carried"), t.dtype, cell) for t in sweep.carried}

        def accumulate(places: Places) -> Body:
            body = [Assign(state, _after(fold, state, places)) for fold, state in folds.items()]
            return body + [Assign((to,), (places.resolve(term),)) for term, to in carried.items()]

        outside = self.places
        body = [*self._preload(sweep.terms(kept.__contains__), kept)] if teams.streams else []
        for prefix in prefixes_in(sweep, self.carried):
            start, steps = self._run_prefix(prefix, lanes)
            before, body = [*before, *start], [*body, *steps]
        body += self.seat.each_pack(
            self._in_parts(states)
            or self.packs.over_lanes(self.places, stores, sweep.roots, accumulate)
        )
        if teams.streams:
            body = [For(self.seat.start, body, Binding.ROLLED, step=teams.in_flight * teams.size)]
        self.places = outside | carried
        self.carried += carried
        self._read_from(states)
        return [*before, *map(Declare, carried.values()), *body, *joins]

    def _run_prefix(self, prefix: Prefix, lanes: tuple[Axis, ...]) -> tuple[Body, Body]:
        """What comes before the sweep, and what scans the packs that are in registers."""

        def variables(stem: str, *at: Axis) -> tuple[Variable, ...]:
            return tuple(Variable(self.names.fresh(stem), x.dtype, at) for x in prefix.values)

        def fill(places: Places) -> Body:
            return [Assign(items, tuple(map(places.resolve, prefix.values)))]

        carry, items = variables("carry", *lanes), variables("prefix", self.k, self.teams.lane)
        filled = self.seat.each_pack(self.packs.over_lanes(self.places, [], prefix.values, fill))
        scanned = scan_pack(prefix, items, carry, self.teams, variables)
        self.places |= dict(zip(state_of(prefix), items, strict=True))
        start, cleared = ([*map(Declare, each, identity_of(prefix))] for each in (carry, items))
        return start, [*cleared, *filled, For(self.k, scanned, Binding.UNROLLED)]

    def _in_parts(self, states: States) -> Body:
        """Takes in a pack of quantised weights a few at a time; empty if there are few anyway.

        32 weights meet 32 elements of each row, which would not all fit in registers at once.
        """
        teams = self.teams
        if teams.weights is None or teams.by_columns:
            return []
        lane = Axis("lane", max(2, PART // max(len(summands_of(fold)) for fold in states)))
        if teams.width <= fixed(lane.extent):
            return []
        part = Axis("part", teams.width // lane.extent)
        move = Rewriter({teams.lane: part * lane.extent + lane})
        folds = [(move(self.places.resolve(fold)), state) for fold, state in states.items()]
        body = self.packs.along(lane).over_lanes(
            Places(),
            [],
            [value for fold, _ in folds for value in fold.values],
            lambda places: [Assign(state, _after(fold, state, places)) for fold, state in folds],
        )
        return [For(part, body, Binding.UNROLLED)]

    def _one_by_one(self, sweep: Sweep, lanes: tuple[Axis, ...]) -> tuple[Body, States, Body]:
        """What declares a sweep's states, the states, and what joins them across the team."""
        states = self._states(sweep.reductions, "", lanes)
        joins: list[Statement] = []
        for fold, state in states.items():
            join = self._join(fold, state)
            joins += self.packs.each_lane([join]) if lanes and self.teams.size > 1 else [join]
        return self._cleared(states), states, joins

    def _in_one_pack(
        self, sweep: Sweep, lanes: tuple[Axis, ...]
    ) -> tuple[Body, States, Body] | None:
        """A product's many states are joined at once, or each would wait at barriers of its own."""
        folds, width = sweep.reductions, self.teams.width if lanes else 1
        if self.teams.weights is None or len({(each.op, each.dtype) for each in folds}) != 1:
            return None
        fold, slot = folds[0], Axis("slot", len(folds) * width)
        if len(folds) * width < _FEWEST_IN_A_PACK or fold.dtype.itemsize < 4:
            return None
        assert self.seat.thread.extent == BLOCK, "the helpers' shared memory is sized for that"
        pack = Pack(self.names.fresh("totals"), fold.dtype, (slot,))
        states: States = {
            each: (pack.rebuild([k * width + sum(lanes)]),) for k, each in enumerate(folds)
        }
        clear = For(slot, [Assign((pack,), identity_of(fold))], Binding.UNROLLED)
        return [Declare(pack), clear], states, [self._join(fold, (pack,))]

    def _join(self, fold: Reduction, state: tuple[Variable, ...]) -> ThreadReduce:
        stride = self.seat.per_block if self.seat.are_interleaved else 1
        return ThreadReduce(fold.op, state, self.teams.size, stride)

    def _once_a_row(self, stores: Sequence[Store]) -> Body:
        if not stores:
            return []
        first_thread = (*self.seat.exists.values(), Below(self.seat.rank, 1))
        if self.teams.by_columns:
            # Where only the last step is ragged, every lane has a result.
            is_whole = self.teams.element in axes_of(*self.packs.in_row or ())
            packs = replace(
                self.packs, in_row=None if is_whole else self.packs.in_row, relays=False
            )
            body = packs.over_lanes(self.places, stores)
        else:
            body = [Write(tuple(map(self.places.resolve, stores)))]
        # The whole team must have read what is overwritten.
        waits = self.teams.size > 1 and any(store.in_place for store in stores)
        return [*[Barrier()] * waits, If(first_thread, body)]
