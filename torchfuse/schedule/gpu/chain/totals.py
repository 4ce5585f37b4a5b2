"""The states of a sweep's folds, in the registers of a thread."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from torchfuse.ir.index import Axis, Index
from torchfuse.ir.reducers import REDUCERS, State, beats, identity_of, state_of
from torchfuse.ir.scalar import Reduction, apply, cast, index_value
from torchfuse.ir.term import Rewriter
from torchfuse.schedule.common import Names, Places
from torchfuse.schedule.statements import Assign, Body, Declare, ThreadReduce, Variable

_States = dict[Reduction, tuple[Variable, ...]]


class Totals:
    """`first` is the first column that the thread meets."""

    def __init__(self, folds: list[Reduction], column: Axis, first: Index, names: Names) -> None:
        self._column, self._first = column, first
        self._whole = _states(folds, "", names)
        # A tile's sum starts from zero, which keeps the rounding error of a long row small.
        self._of_tile = _states(filter(_rounds, folds), "tile_", names)

    def before_tiles(self) -> Body:
        return self._cleared(self._whole)

    def before_tile(self) -> Body:
        return self._cleared(self._of_tile)

    def steps(self, places: Places) -> Body:
        """For one column."""
        states = self._whole | self._of_tile
        return [self._step(fold, state, places) for fold, state in states.items()]

    def after_tile(self) -> Body:
        return [
            Assign(self._whole[fold], REDUCERS[fold.op].combine(self._whole[fold], state))
            for fold, state in self._of_tile.items()
        ]

    def joined(self, threads: int, apart: int) -> tuple[Body, Rewriter]:
        """What joins the states of a team, and what reads the folds from them."""
        states = self._whole.items()
        fields = (
            pair for fold, state in states for pair in zip(state_of(fold), state, strict=True)
        )
        joins = [ThreadReduce(fold.op, state, threads, apart) for fold, state in states]
        return joins, Rewriter(dict(fields))

    def _cleared(self, states: _States) -> Body:
        return [
            Declare(variable, initial)
            for fold, state in states.items()
            for variable, initial in zip(state, self._initial(fold), strict=True)
        ]

    def _finds_a_column(self, fold: Reduction) -> bool:
        """Whether it is an argmin or argmax whose positions rise as a thread meets them."""
        if fold.op not in ("argmin", "argmax"):
            return False
        position = fold.values[1]
        column = index_value(self._column)
        return position in (column, cast(index_value(self._column, torch.int32), position.dtype))

    def _initial(self, fold: Reduction) -> State:
        if not self._finds_a_column(fold):
            return identity_of(fold)
        # It holds until a column beats it, so no step has to compare positions.
        return identity_of(fold)[0], index_value(self._first)

    def _step(self, fold: Reduction, state: tuple[Variable, ...], places: Places) -> Assign:
        element = tuple(map(places.resolve, fold.values))
        if not self._finds_a_column(fold):
            return Assign(state, REDUCERS[fold.op].combine(state, element))
        wins = beats(element[0], state[0], largest=fold.op == "argmax")
        pairs = zip(element, state, strict=True)
        return Assign(state, tuple(apply("where", wins, new, old) for new, old in pairs))


def _states(folds: Iterable[Reduction], stem: str, names: Names) -> _States:
    return {
        fold: tuple(Variable(names.fresh(stem + fold.op), v.dtype, ()) for v in fold.values)
        for fold in folds
    }


def _rounds(fold: Reduction) -> bool:
    return fold.op in ("sum", "dot", "softmax", "variance") and fold.dtype.is_floating_point
