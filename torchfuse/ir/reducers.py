"""Every way to fold many values into one, declared once for all targets."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from torchfuse.ir.dtypes import Number, extreme, math_dtype
from torchfuse.ir.scalar import Apply, Prefix, Reduction, Scalar, apply, cast, const

#: A partial result: one term for each field. An element is a state too, as are a fold's `values`.
State = tuple[Scalar, ...]
#: The names of a state's fields, where it has several.
FIELDS = ("first", "second", "third")


@dataclass(frozen=True)
class Reducer:
    #: For each field, its value in an empty fold, given its dtype.
    identity: tuple[Callable[[torch.dtype], Number], ...]
    #: The earlier elements are on the left.
    combine: Callable[[State, State], State]
    #: From the last state to what the program sees.
    finish: Callable[[State], State] = lambda state: state


def identity_of(fold: Reduction | Prefix) -> State:
    fields = zip(REDUCERS[fold.op].identity, fold.values, strict=True)
    return tuple(const(start(value.dtype), value.dtype) for start, value in fields)


def state_of(fold: Reduction | Prefix) -> State:
    """Terms for the fields of its last state."""
    if len(fold.values) == 1:
        return (fold,)
    fields = zip(FIELDS, fold.values, strict=False)
    return tuple(Apply(name, (fold,), value.dtype) for name, value in fields)


def combined(fold: Reduction, total: Scalar, element: Scalar) -> Scalar:
    """One step of a fold whose state has one field."""
    return REDUCERS[fold.op].combine((total,), (element,))[0]


def for_partials(op: str) -> str:
    """The reducer that joins partial results of `op`. Those of a dot are no products."""
    return "sum" if op == "dot" else op


def joined(op: str, old: Scalar, new: Scalar) -> Scalar:
    """One step of a scatter, rounded to the dtype of its memory. `op` is a reducer, or "last"."""
    if op == "last":
        return new
    wide = math_dtype(old.dtype)
    return cast(REDUCERS[op].combine((cast(old, wide),), (cast(new, wide),))[0], old.dtype)


def _zero(_: torch.dtype) -> int:
    return 0


def _one(_: torch.dtype) -> int:
    return 1


_lowest, _highest = partial(extreme, highest=False), partial(extreme, highest=True)


def _by(op: str, identity: Callable[[torch.dtype], Number]) -> Reducer:
    return Reducer((identity,), lambda a, b: (apply(op, a[0], b[0]),))


def _equals(x: Scalar, number: Number) -> Scalar:
    return apply("eq", x, const(number, x.dtype))


def _where(pick: Scalar, chosen: State, other: State) -> State:
    return tuple(apply("where", pick, a, b) for a, b in zip(chosen, other, strict=True))


def _nan_unless_finite(witness: Scalar, x: Scalar) -> Scalar:
    return apply("fma", witness, const(0, x.dtype), x)


def _combine_products(a: State, b: State) -> State:
    match b:
        case [Apply("mul", (x, y), dtype)] if dtype.is_floating_point:
            return (apply("multiply_add", x, y, a[0]),)
        case [Apply("pair_products", words, dtype)]:
            return (Apply("add_pair_products", (*words, a[0]), dtype),)
    return (apply("add", a[0], b[0]),)


def beats(x: Scalar, y: Scalar, largest: bool) -> Scalar:
    """A NaN beats every number."""
    ahead = apply("lt", y, x) if largest else apply("lt", x, y)
    if not x.dtype.is_floating_point:
        return ahead
    return apply("bit_or", ahead, apply("bit_and", apply("ne", x, x), apply("eq", y, y)))


def _combine_positions(largest: bool, a: State, b: State) -> State:
    """Of (value, position). A tie goes to the lower position."""
    wins, at_least_ties = beats(b[0], a[0], largest), apply("bit_not", beats(a[0], b[0], largest))
    return _where(apply("where", apply("lt", b[1], a[1]), at_least_ties, wins), b, a)


def _combine_variances(a: State, b: State) -> State:
    """Chan's merge of (mean, sum of squared deviations, count). An element is (x, 0, 1)."""
    count, gap = apply("add", a[2], b[2]), apply("sub", b[0], a[0])
    divisor = apply("where", _equals(count, 0), const(1, count.dtype), count)
    share = apply(
        "where", _equals(b[2], 1), apply("reciprocal", count), apply("div", b[2], divisor)
    )
    shift = apply("mul", gap, share)
    # Squaring the gap alone could overflow, and the count of an empty side would then make a NaN.
    squares = apply("fma", shift, apply("mul", gap, a[2]), apply("add", a[1], b[1]))
    return apply("add", a[0], shift), _nan_unless_finite(gap, squares), count


def _combine_exponentials(a: State, b: State) -> State:
    """Of (maximum, sum of exp(x - maximum)). An element is (x, 1).

    A NaN or +inf makes the sum NaN, as it does in two sweeps. While the maximum is -inf the sum
    stays finite, so that later elements can erase it.
    """
    rises, top = apply("lt", a[0], b[0]), apply("maximum", a[0], b[0])
    low, high = _where(rises, a, b), _where(rises, b, a)
    base = apply("where", _equals(top, -math.inf), const(0, top.dtype), top)
    scale = apply("exp_nonpositive", apply("sub", low[0], base))
    return top, _nan_unless_finite(base, apply("fma", low[1], scale, high[1]))


def _finish_exponentials(state: State) -> State:
    """In two sweeps, a row that is all -inf subtracts -inf from itself."""
    top, total = state
    return top, apply("where", _equals(top, -math.inf), const(math.nan, top.dtype), total)


REDUCERS = {
    "sum": _by("add", _zero),
    # The sum of a matrix product. Eager does not round its elements, so we need not either.
    "dot": Reducer((_zero,), _combine_products),
    "prod": _by("mul", _one),
    "max": _by("maximum", _lowest),
    # A cheaper maximum that may pass over a NaN, for where the NaN reaches the result anyway.
    "peak": _by("larger", _lowest),
    "min": _by("minimum", _highest),
    # Of equal elements, such as 0.0 and -0.0, these keep the later one, as `cummax` does.
    "last_max": Reducer((_lowest,), lambda a, b: (apply("maximum", b[0], a[0]),)),
    "last_min": Reducer((_highest,), lambda a, b: (apply("minimum", b[0], a[0]),)),
    "and": _by("bit_and", lambda _: -1),
    "or": _by("bit_or", _zero),
    # These do the work of two sweeps in one: see kernel/pairing.py.
    "argmax": Reducer((_lowest, _highest), partial(_combine_positions, True)),
    "argmin": Reducer((_highest, _highest), partial(_combine_positions, False)),
    "variance": Reducer((_zero, _zero, _zero), _combine_variances),
    "softmax": Reducer((_lowest, _zero), _combine_exponentials, _finish_exponentials),
}
