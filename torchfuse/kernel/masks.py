"""Finds the columns of a chain that a mask rules out, and what must hold to skip them.

Under `where(mask, scores, -inf)` every later term has one value in all such columns. They can be
skipped if that value changes no fold: if `exp(-inf - peak)` is zero, say, and what it multiplies
is finite. Only a run can tell, so the answer comes with conditions to check.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial, reduce
from typing import Generic, TypeVar

import torch

from torchfuse.ir.dtypes import math_dtype
from torchfuse.ir.form import Chain
from torchfuse.ir.index import Axis, stride_along
from torchfuse.ir.layout import volume
from torchfuse.ir.reducers import combined, identity_of
from torchfuse.ir.scalar import (
    Apply,
    Checked,
    Const,
    IndexValue,
    Load,
    Reduction,
    Scalar,
    apply,
    cast,
    const,
    index_value,
    is_check,
)
from torchfuse.ir.term import find
from torchfuse.kernel.section import Section

#: Operands are checked against this, so that sums of their products cannot overflow.
_MODERATE = 2.0**20
#: No axis is longer, and adding a number up to `_ABSORBED` leaves one below `_LOWEST` as it is.
_LONGEST, _ABSORBED, _LOWEST = 2.0**36, 1e30, -1e38
_WITHIN_ONE = ("tanh", "sigmoid", "erf", "sin", "cos")
_SAME_SIZE = ("cast", "round_clean_bf16", "neg", "abs", "where", "maximum", "minimum")
#: After these the lowest number no longer rules anything out.
_ENDS_A_MASK = ("maximum", "neg", "abs", "tanh")
#: These tell 0 from -0, in their operands from that one on. Zero times a number may be either.
_SEES_SIGN = {"div": 1, "copysign": 1, "signbit": 0, "atan2": 0, "pow": 0, "nextafter": 1}
_FOLDED = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}

Fact = TypeVar("Fact")


@dataclass(frozen=True)
class _Known(Generic[Fact]):
    fact: Fact
    #: It holds if each of these does, at every point of its axes.
    needs: tuple[Scalar, ...] = ()


@dataclass(frozen=True)
class Mask:
    along: Axis
    #: False where a row does not need a column.
    live: Scalar
    needs: tuple[Scalar, ...]


def mask_of(section: Section, form: Chain, along: Axis) -> Mask | None:
    if any({form.row, along} <= store.axes for store in section.stores):
        return None
    lives: list[Scalar] = []
    needs: list[Scalar] = []
    for term, value in dict.fromkeys(_candidates(section, form, along)):
        outside = _Outside(form, along, term, value)
        proofs = [outside.is_unchanged(fold) for fold in section.reductions]
        if all(proofs):
            needs += _needs(filter(None, proofs))
            if term.dtype == torch.bool:
                lives.append(apply("bit_not", term) if value.value else term)
            else:
                lives.append(apply("ne", term, value))
    if not lives:
        return None
    for risky in (each for each in _what_may_raise(section) if along in each.axes):
        if find(Reduction, [risky]):
            return None
        needs.append(apply("eq", risky, risky))  # Its check computes it in every column.
    return Mask(along, reduce(partial(apply, "bit_and"), lives), tuple(dict.fromkeys(needs)))


def _what_may_raise(section: Section) -> Iterator[Scalar]:
    """Loaded indices, the divisors of integers, and probabilities."""
    yield from map(index_value, find(Checked, section.stores))
    yield from filter(is_check, find(Apply, section.stores))


def _candidates(section: Section, form: Chain, along: Axis) -> Iterator[tuple[Scalar, Const]]:
    """Conditions with each of their two values, and added masks with -inf or the lowest number."""
    users = [each for each in section.scalars if isinstance(each, Apply)]
    uses = ((user.op, arg) for user in users if user.dtype != torch.bool for arg in user.args)
    for op, term in dict.fromkeys(uses):
        if term.axes.intersection(form.reduced) != {along} or find(Reduction, [term]):
            continue
        match term:
            case Scalar(dtype=torch.bool):
                yield from ((term, const(value, term.dtype)) for value in (False, True))
            case (Load() as load) | Apply("cast", (Load() as load,)) if op == "add":
                is_float = load.dtype.is_floating_point and term.dtype.is_floating_point
                if is_float and stride_along(load.offset, along):
                    fills = -math.inf, torch.finfo(load.dtype).min
                    yield from ((term, const(fill, term.dtype)) for fill in fills)
            case Apply("mul", (_, Const() as fill)) if op == "add" and _is_lowest(fill):
                yield term, fill


def _needs(parts: Iterable[_Known[Fact]]) -> tuple[Scalar, ...]:
    return tuple(need for each in parts for need in each.needs)


class _Outside:
    """What is known of each term in the columns where `term` has `value`."""

    def __init__(self, form: Chain, along: Axis, term: Scalar, value: Const) -> None:
        self._form = form
        self._along = along
        self._assumed = term, value
        self.value = cache(self._value)
        self.bound = cache(self._bound)

    def is_unchanged(self, fold: Reduction) -> _Known[None] | None:
        """Whether a fold along those columns, or down them, can leave them out."""
        is_down = self._form.row in fold.over and self._along in fold.kept
        if not (is_down or self._along in fold.over):
            return _Known(None)
        if (element := self.value(fold.values[0])) is None:
            return None
        [identity] = identity_of(fold)
        if fold.op == "min" and _is_lowest(element.fact):
            return None
        if is_down or fold.op in ("sum", "dot", "prod") or element.fact is identity:
            return self._if_equal(element, identity)
        return self._if_equal(_Known(combined(fold, fold, element.fact), element.needs), fold)

    def _if_equal(self, known: _Known[Scalar], wanted: Scalar) -> _Known[None] | None:
        if isinstance(known.fact, Const) and isinstance(wanted, Const):
            return _Known(None, known.needs) if known.fact.value == wanted.value else None
        if not wanted.axes.isdisjoint(self._form.reduced):
            return None
        return _Known(None, (*known.needs, apply("eq", known.fact, wanted)))

    def _value(self, term: Scalar) -> _Known[Scalar] | None:
        """Its one value for a row in all of those columns, if it has one."""
        if term is self._assumed[0]:
            return _Known(self._assumed[1])
        if term.axes.isdisjoint(self._form.reduced):
            return _Known(term)
        if not isinstance(term, Apply) or self._along not in term.axes:
            return None
        parts = [*map(self.value, term.args)]
        if term.op == "where":
            return self._chosen(*parts)
        if all(parts):
            known = [*filter(None, parts)]
            if term.op in _ENDS_A_MASK and any(_is_lowest(each.fact) for each in known):
                return None
            facts, first = [each.fact for each in known], _SEES_SIGN.get(term.op, len(known))
            signed = (each for each in facts[first:] if each not in term.args)
            nonzero = (apply("ne", x, const(0, x.dtype)) for x in signed)
            return _Known(_rebuilt(term, facts), (*_needs(known), *nonzero))
        for own, part, other in zip(term.args, parts, reversed(term.args), strict=True):
            if part and self._along in own.axes and (whole := self._decided(term, part, other)):
                return whole
        return None

    def _chosen(
        self, pick: _Known[Scalar] | None, a: _Known[Scalar] | None, b: _Known[Scalar] | None
    ) -> _Known[Scalar] | None:
        if a and b and a.fact is b.fact:
            return _Known(a.fact, _needs([a, b]))
        if pick and a and b and not isinstance(pick.fact, Const):
            return _Known(apply("where", pick.fact, a.fact, b.fact), _needs([pick, a, b]))
        for side, truth in ((a, True), (b, False)):
            if pick and side and (proof := self._if_equal(pick, const(truth, torch.bool))):
                return _Known(side.fact, proof.needs + side.needs)
        return None

    def _decided(self, term: Apply, part: _Known[Scalar], other: Scalar) -> _Known[Scalar] | None:
        """Zero times a finite number, or a moderate one added to the lowest."""
        op, is_first = term.op, other is not term.args[0]
        if op == "div" and is_first and term.dtype.is_floating_point:
            op, other = "mul", apply("div", const(1, other.dtype), other)
        op = "add" if op == "sub" and is_first else op
        if op not in ("mul", "add") or (size := self.bound(other)) is None:
            return None
        if op == "mul":
            proof = self._if_equal(part, const(0, term.dtype))
            return _Known(const(0, term.dtype), proof.needs + size.needs) if proof else None
        is_exact = _is_lowest(part.fact) and size.fact <= _ABSORBED
        return _Known(part.fact, part.needs + size.needs) if is_exact else None

    def _bound(self, term: Scalar) -> _Known[float] | None:
        """A bound on its magnitude, if it is finite."""
        if not term.dtype.is_floating_point:
            whole = 1 if term.dtype == torch.bool else 2.0 ** (8 * term.dtype.itemsize)
            return _Known(min(whole, _LONGEST) if isinstance(term, IndexValue) else whole)
        size = self._checked(term) or self._derived(term)
        return size if size and size.fact <= torch.finfo(term.dtype).max / 2 else None

    def _checked(self, term: Scalar) -> _Known[float] | None:
        """For what has one value in a row, and for operands: a check of those is cheap."""
        if isinstance(term, Const):
            return _Known(abs(term.value))
        is_square = {self._form.row, self._along} <= term.axes
        is_operand = not is_square and not find(Reduction, [term]) and find(Load, [term])
        if not (is_operand or term.axes.isdisjoint(self._form.reduced)):
            return None
        wide, most = (
            cast(term, math_dtype(term.dtype)),
            min(_MODERATE, torch.finfo(term.dtype).max / 2),
        )
        return _Known(most, (apply("le", apply("abs", wide), const(most, wide.dtype)),))

    def _derived(self, term: Scalar) -> _Known[float] | None:
        args = term.values if isinstance(term, Reduction) else getattr(term, "args", ())
        parts = [*filter(None, map(self.bound, args))]
        if not parts or len(parts) < len(args):
            return None
        sizes = [each.fact for each in parts]
        match term:
            case Reduction("sum" | "dot"):
                length = volume(term.over)
                size = 2 * sizes[0] * (length if isinstance(length, int) else _LONGEST)
            case Apply("add" | "sub"):
                size = 2 * sum(sizes)
            case Apply("mul" | "fma" | "multiply_add"):
                size = 2 * (sizes[0] * sizes[1] + sum(sizes[2:]))
            case Apply("div", (_, Const(value=divisor))) if divisor:
                size = 2 * sizes[0] / abs(divisor)
            case Apply(op) if op in _WITHIN_ONE or op in _SAME_SIZE:
                size = 1 if op in _WITHIN_ONE else max(sizes)
            case _:
                return None
        return _Known(size, _needs(parts))


def _is_lowest(term: Scalar) -> bool:
    limit = -(_LOWEST**2) if term.dtype == torch.float64 else _LOWEST
    return isinstance(term, Const) and term.value <= limit


def _rebuilt(term: Apply, args: list[Scalar]) -> Scalar:
    """Constants are folded, for masks such as `(1 - keep) * lowest`."""
    match term.op, args:
        case op, [Const(value=a), Const(value=b)] if op in _FOLDED and {a, b} & {0, 1}:
            return const(_FOLDED[op](a, b), term.dtype)
        case "round_clean_bf16", [Const() as only]:
            return cast(only, term.dtype)
    return term.rebuild(args)
